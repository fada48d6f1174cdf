"""What a LoRA run gives: its adapter in PEFT's format, and the model with that adapter merged in."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from minirl.model.adapter import Adapter, in_order
from minirl.model.description import Description
from minirl.model.folder import FolderWriter, write_model
from minirl.model.location import MERGED_KEY
from minirl.model.lora import LoraSpec, is_adapter
from minirl.model.sources import Source
from minirl.model.transformer import on_meta
from minirl.utils.errors import UserError

_Part = tuple[LoraSpec, Mapping[str, Tensor]]


class LoraExport:
    """PEFT wants a plain model under an adapter. So any adapters in the base become part of the exported one."""

    def __init__(self, base: Source, description: Description) -> None:
        """This reads those adapters now, so that writing the new one later needs none of the base's files."""
        assert description.adapter
        self._earlier: list[_Part] = [(adapter.spec, adapter.read_all()) for adapter in base.location.adapters]
        self._plain = replace(base, location=replace(base.location, adapters=()), start_adapter=None)
        self._description, self._about = description, description.adapter
        if self._earlier:
            fingerprint = replace(base, start_adapter=None).weights(show_progress=False).base_fingerprint(depth=0)
            self._about = replace(self._about, base=base.location.path, base_fingerprint=fingerprint, is_stacked=False)

    def write_adapter(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        spec = self._about.spec
        if self._earlier:
            spec, tensors = _joined([*self._earlier, (spec, tensors)])
        write_adapter(folder, tensors, replace(self._description, adapter=replace(self._about, spec=spec)))

    def write_both(self, run_dir: Path, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        """Write a run's `adapter/`, and then its `model/`, for which the base is read from its source again."""
        folder = run_dir / "adapter"
        self.write_adapter(folder, tensors)
        try:
            merged = replace(self._plain, location=self._plain.location.with_adapter(Adapter.read(folder)))
            write_merged(run_dir / "model", merged, self._description, device)
        except UserError as error:
            raise UserError(
                f"The adapter is in {folder}, but it could not be merged. {error}\n{how_to_merge(run_dir)}"
            ) from None


def how_to_merge(run_dir: Path) -> str:
    return f"To finish with a copy of its base in FOLDER: minirl export {shlex.quote(str(run_dir))} --base FOLDER"


def write_adapter(folder: Path, tensors: Mapping[str, Tensor], description: Description) -> None:
    """Write these tensors in fp32, as the adapter of the description."""
    in_fp32 = {name: tensor.float().contiguous() for name, tensor in tensors.items()}
    writer = FolderWriter(folder, in_fp32, description)
    [file] = writer.files
    writer.begin()
    writer.write(file, in_fp32)
    writer.finish()


def write_merged(folder: Path, source: Source, description: Description, device: torch.device) -> None:
    """Write a model that holds adapters as a plain one. Each sum is made in fp32, and rounded once, with dither."""
    weights = source.weights(show_progress=False)
    parameters = dict(on_meta(weights.model_config).named_parameters())
    changes = description.config_changes | {MERGED_KEY: source.location.merged_adapters()}
    description = replace(description, config_changes=changes, layout=weights.read_layout(), adapter=None)
    write_model(folder, parameters, weights.read, description, device)


def _joined(parts: Sequence[_Part]) -> _Part:
    """Return one adapter that equals the sum of all: the A's stacked, and the B's side by side with their scales."""
    rank = sum(part_spec.rank for part_spec, _ in parts)
    joined = {name: tensor for name, tensor in parts[-1][1].items() if not is_adapter(name)}  # a scalar head
    first = 0
    for part_spec, part in parts:
        own = slice(first, first + part_spec.rank)
        for name in filter(is_adapter, part):
            if ".lora_A." in name:
                joined.setdefault(name, torch.zeros(rank, part[name].shape[1]))[own] = part[name]
            else:
                joined.setdefault(name, torch.zeros(len(part[name]), rank))[:, own] = (
                    part_spec.scale * part[name].float()
                )
        first = own.stop
    targets = in_order(target for part_spec, _ in parts for target in part_spec.targets)
    return LoraSpec(rank, alpha=float(rank), targets=targets), joined
