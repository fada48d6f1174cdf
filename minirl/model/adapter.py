"""A LoRA adapter in PEFT's format. What PEFT can express and `lora.py` cannot is refused by name.

A LoRA run's checkpoint is read as one too, since it has the same config beside its own kind of tensor file.
"""

import math
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from minirl.config import LoraTarget
from minirl.model.architecture import Architecture
from minirl.model.checkpoint_tensors import CHECKPOINT_INDEX
from minirl.model.families import FAMILIES, OUR_NAMES, UNTRAINED, renamed
from minirl.model.lora import LoraSpec, adaptable_linears
from minirl.model.transformer import on_meta
from minirl.model.weight_files import VALUE_HEAD_FILES, StoredTensor, first_existing, first_rows, tensors_in
from minirl.utils.errors import UserError
from minirl.utils.files import read_json, write_json

ADAPTER_CONFIG = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
NOTES_FILE = "minirl.json"  # what PEFT's config has no key for
VERL_FOLDER = "lora_adapter"  # verl's merger puts the adapter there, beside the base
# All that is fetched from the hub. The weights are last, so a cached copy that has them is whole.
ADAPTER_FILES = (ADAPTER_CONFIG, NOTES_FILE, *VALUE_HEAD_FILES, *WEIGHT_FILES)
PEFT_PREFIX = "base_model.model."
MERGE_ADVICE = (
    "Merge it with PEFT's merge_and_unload, save the tokenizer beside it, and give that folder as the model. "
    "If it was lora.path, give --lora.path '' too."
)
# These keys are read below, or say no more than the tensors do, or mattered only to the run that trained them.
_HARMLESS_KEYS = (
    *("r", "lora_alpha", "use_rslora", "base_model_name_or_path", "revision", "task_type", "auto_mapping"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("lora_dropout", "inference_mode", "peft_version", "megatron_core", "qalora_group_size", "runtime_config"),
    *("eva_config", "ensure_weight_tying"),
)
# Any other key has to be empty or false, or have one of these values. Other values of `init_lora_weights`, such as
# PiSSA's, change the base's weights too.
_SUPPORTED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_TENSOR = re.compile(
    rf"(model\.layers\.\d+\.\w+(?:\.shared_expert)?\.({'|'.join(get_args(LoraTarget))}))\.lora_[AB]\.weight"
)
_HEAD = re.compile(r"(score|v_head)\.(weight|bias)")


@dataclass(frozen=True)
class Adapter:
    folder: Path
    spec: LoraSpec
    tensors: dict[str, StoredTensor]
    """Each A and B, and any scalar head, under our parameters' names."""
    base: str
    """The path of the model that it was trained on, or its NAME[@REVISION] on the hub. It may be empty."""
    base_fingerprint: int | None
    """That model's `Weights.base_fingerprint`, if minirl wrote the adapter."""
    earlier_adapters: tuple[int, ...]
    """The fingerprints of those that it was trained from or on top of, if minirl wrote it."""

    @classmethod
    def read(cls, folder: Path) -> "Adapter":
        config = _read_config(folder / ADAPTER_CONFIG)
        tensors = _read_tensors(folder)
        adapted = {match[1]: match[2] for name in tensors if (match := _TENSOR.fullmatch(name))}
        rank, alpha = config["r"], config["lora_alpha"]
        for module in adapted:
            a, b = (tensors.get(f"{module}.lora_{side}.weight") for side in "AB")
            if not a or not b or a.shape[:-1] != [rank] or b.shape[1:] != [rank]:
                raise UserError(
                    f"{folder}: {module} needs a lora_A and a lora_B of rank {rank}, as {ADAPTER_CONFIG} says."
                )
        if not adapted:
            raise UserError(f"The adapter in {folder} has no lora_A or lora_B tensors.")
        if config.get("use_rslora"):  # its scale is alpha / sqrt(rank)
            alpha *= math.sqrt(rank)
        targets = in_order(adapted.values())
        base = "@".join(filter(None, [config.get("base_model_name_or_path"), config.get("revision")]))
        notes = read_json(folder / NOTES_FILE) if (folder / NOTES_FILE).exists() else {}
        spec, earlier = LoraSpec(rank, float(alpha), targets), tuple(notes.get("earlier_adapters", ()))
        return cls(folder, spec, tensors, base, notes.get("base_fingerprint"), earlier)

    def factors(self, name: str) -> tuple[StoredTensor, StoredTensor] | None:
        """Return the A and the B for a weight of the base, if it has an adapter."""
        module = name.removesuffix(".weight")
        a, b = (self.tensors.get(f"{module}.lora_{side}.weight") for side in "AB")
        return (a, b) if a and b else None

    def merge(self, weight: Tensor, name: str, rows: slice) -> Tensor:
        """Return these rows of a weight with scale B A added, in fp32, or as they are if it has no adapter."""
        if not (factors := self.factors(name)):
            return weight
        a, b = factors
        return torch.addmm(weight.float(), b.read(rows).float(), a.read(slice(None)).float(), alpha=self.spec.scale)

    def how_to_name_base(self) -> str:
        if (self.folder / CHECKPOINT_INDEX).exists():  # whose files have checksums
            return (
                "Merge the checkpoint with `minirl export RUN_DIR --base FOLDER`, where FOLDER has a copy of the base."
            )
        return f"Put the base model's path in {self.folder / ADAPTER_CONFIG}, as base_model_name_or_path."

    def read_all(self) -> dict[str, Tensor]:
        return {name: stored.read(slice(None)) for name, stored in self.tensors.items()}

    def start_of(self, name: str) -> StoredTensor | None:
        """Return what a parameter of ours starts from, if this adapter has it."""
        return self.tensors.get(name) or self.tensors.get(name.replace("score.", "v_head."))

    def fingerprint(self, under: int = 0) -> int:
        """Return a hash of its scale and each tensor's first row, which goes on from the hash of what is `under` it."""
        tensors = [self.tensors[name] for name in sorted(self.tensors)]
        return zlib.crc32(repr(self.spec.scale).encode() + first_rows(tensors), under)

    def check_fits(self, shapes: Mapping[str, list[int]], model: str) -> None:
        """Refuse an adapter that was made for another architecture than that of the `model`, which has these shapes."""
        for name, stored in self.tensors.items():
            if match := _TENSOR.fullmatch(name):
                outputs, inputs = shapes.get(f"{match[1]}.weight", (0, 0))
                fits = stored.shape[1] == inputs if ".lora_A." in name else stored.shape[0] == outputs
            else:
                fits = stored.shape in ([1], [1, *shapes["model.norm.weight"]])
            if not fits:
                raise UserError(
                    f"The adapter in {self.folder} does not fit {model}, which has no place for {stored.name} of the "
                    f"shape {stored.shape}. Its base model is {self.base or 'not named'}."
                )


@dataclass(frozen=True)
class AdapterDescription:
    """All of a trained adapter but its tensors. The first fields are as in `Adapter`."""

    spec: LoraSpec
    base: str
    base_fingerprint: int | None
    earlier_adapters: tuple[int, ...]
    scalar: bool
    is_stacked: bool = False
    """Whether the base itself holds an adapter, as it may for a checkpoint."""

    def write(self, folder: Path, export_dtype: str, model_config: Architecture) -> None:
        spec, (name, _, revision) = self.spec, self.base.partition("@")
        if Path(self.base).is_absolute():  # a folder's name may have an @
            name, revision = self.base, ""
        config = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if self.scalar else "CAUSAL_LM",
            "base_model_name_or_path": name,
            "revision": revision or None,
            "r": spec.rank,
            "lora_alpha": int(spec.alpha) if spec.alpha.is_integer() else spec.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": _target_modules(spec.targets, model_config),
            "modules_to_save": ["score"] if self.scalar else None,
            "inference_mode": True,
        }
        write_json(folder / ADAPTER_CONFIG, config)
        notes = {"base_fingerprint": self.base_fingerprint, "earlier_adapters": self.earlier_adapters}
        write_json(folder / NOTES_FILE, notes | {"is_stacked": self.is_stacked, "export_dtype": export_dtype})


def _target_modules(targets: tuple[str, ...], model_config: Architecture) -> Sequence[str]:
    """Return the targets for PEFT: in full if their bare names would also match in experts or in a vision tower."""
    module_names = FAMILIES[model_config.model_type].module_names
    if not model_config.route_format and renamed("model.layers.", module_names) == "model.layers.":
        return targets
    linears = adaptable_linears(on_meta(model_config))
    return [renamed(name, module_names) for name in linears if name.rpartition(".")[2] in targets]


def in_order(targets: Iterable[str]) -> tuple[str, ...]:
    """Return each of these targets once, in a block's order."""
    return tuple(sorted(set(targets), key=get_args(LoraTarget).index))


def _read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    for key in ("peft_type", "target_parameters", *config):  # PEFT sets further keys for adapters on experts
        value = config.get(key)
        if value and key not in _HARMLESS_KEYS and value not in _SUPPORTED_VALUES.get(key, ()):
            raise UserError(f"{path}: {key} = {value!r:.80} is not supported. {MERGE_ADVICE}")
    if type(config.get("r")) is not int or config["r"] < 1:
        raise UserError(f"{path}: r is {config.get('r')!r:.80}, but must be a positive whole number.")
    if type(config.get("lora_alpha")) not in (int, float) or not 0 < config["lora_alpha"] < math.inf:
        raise UserError(f"{path}: lora_alpha is {config.get('lora_alpha')!r:.80}, but must be a positive number.")
    for key in ("base_model_name_or_path", "revision"):
        if not isinstance(config.get(key) or "", str):
            raise UserError(f"{path}: {key} is {config[key]!r:.80}, but must be text.")
    return config


def _read_tensors(folder: Path) -> dict[str, StoredTensor]:
    if not (file := first_existing(folder, (*WEIGHT_FILES, CHECKPOINT_INDEX))):
        raise UserError(f"{folder} has an {ADAPTER_CONFIG}, but no {' or '.join(WEIGHT_FILES)}.")
    tensors = {}
    for path in filter(None, [file, first_existing(folder, VALUE_HEAD_FILES)]):
        for stored in tensors_in(path):
            name = renamed(stored.name.removeprefix(PEFT_PREFIX), OUR_NAMES)
            name = name.replace(".default.", ".")  # verl leaves the adapter's name in
            # A target such as q_proj also matches in a vision tower. Training on text leaves its B at 0.
            if UNTRAINED.match(name) and (".lora_A." in name or not stored.read(slice(None)).any()):
                continue
            if not (_TENSOR.fullmatch(name) or _HEAD.fullmatch(name)) or not stored.is_float:
                raise UserError(
                    f"{path} holds {stored.name}, but only adapters of the blocks' linear layers and a scalar head are "
                    "supported: no modules_to_save, and no embedding, output head, router, experts' gate or routed "
                    f"expert in target_modules. {MERGE_ADVICE}"
                )
            tensors[name] = stored
    return tensors
