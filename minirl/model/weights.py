"""A folder's tensors under our parameters' names, whichever trainer saved them.

`config.json` is often wrong about the head, so the tensors decide whether it is tied and whether it gives a score.
"""

import functools
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from minirl.model import expert_layout
from minirl.model.adapter import MERGE_ADVICE, Adapter
from minirl.model.architecture import Architecture
from minirl.model.families import OUR_NAMES, UNTRAINED, renamed
from minirl.model.layout import Layout, stored_names
from minirl.model.transformer import on_meta
from minirl.model.weight_files import StoredTensor, first_rows, has_weights, stored_tensors
from minirl.utils.errors import UserError

ScalarHead = Literal["sequence_classifier", "token_classifier", "value_head"]

_EMBEDDING, _LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
_SCALAR_HEADS = ("score.weight", "score.bias", "v_head.weight", "v_head.bias")
HEADS = (_LM_HEAD, *_SCALAR_HEADS)
_COMPARED_ELEMENTS = 2**24  # at a time


class Weights:
    """The tensors for one model, checked against the `stated` architecture, which is that of `config.json`.

    With `scalar`, the model gives one number. A head that the model does not use is left out. Any `adapters` are merged
    into a weight as it is read.
    """

    def __init__(
        self, folder: Path, stated: Architecture, scalar: bool = False, adapters: Sequence[Adapter] = ()
    ) -> None:
        self._folder, self._adapters = folder, adapters
        tensors = expert_layout.joined(_by_our_names(folder, adapters), stated)
        self._untrained = {name: tensors.pop(name) for name in list(tensors) if UNTRAINED.match(name)}
        self.scalar_head = _scalar_head(tensors, stated)
        if stated.tie_word_embeddings and _EMBEDDING not in tensors and _LM_HEAD in tensors:
            tensors[_EMBEDDING] = tensors.pop(_LM_HEAD)  # a shared matrix may be stored under either name
        if self.scalar_head == "value_head":
            tensors = {name.replace("v_head.", "score."): tensor for name, tensor in tensors.items()}

        if scalar or stated.scalar:
            has_bias = self.scalar_head in ("token_classifier", "value_head") and "score.bias" in tensors
            self.model_config = replace(stated, scalar=True, score_bias=has_bias)
        else:
            self.model_config = replace(stated, tie_word_embeddings=stated.tie_word_embeddings and _is_tied(tensors))
        expected = dict(parameter_shapes(self.model_config))
        if not stated.scalar and not self.scalar_head:
            expected.pop("score.weight", None)  # a language model gets a new one
        _check(folder, tensors, expected)
        self._tensors = {name: tensors[name] for name in expected}
        # Checkpoints hold fingerprints, so these must stay: what `config.json` states, and any scalar head.
        hashed = parameter_shapes(stated).keys() | (expected.keys() - {_LM_HEAD})
        self._hashed = {name: tensors[name] for name in sorted(hashed & tensors.keys())}
        for number, adapter in enumerate(adapters):
            self.check_is_base_of(adapter, number)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def fingerprint(self) -> int:
        """Return a hash of each tensor's first row, which any training changes."""
        return _fingerprint(self._hashed, self._adapters)

    def base_fingerprint(self, depth: int | None = None) -> int:
        """Return the fingerprint without the head, and with only the first `depth` adapters if that is given."""
        decoder = {name: stored for name, stored in self._hashed.items() if name not in HEADS}
        return _fingerprint(decoder, self._adapters[:depth])

    def check_is_base_of(self, adapter: Adapter, depth: int | None = None) -> None:
        """Refuse an adapter that cannot go on these weights, or that minirl is known to have trained on others."""
        adapter.check_fits(parameter_shapes(self.model_config), str(self._folder))
        if adapter.base_fingerprint not in (None, self.base_fingerprint(depth)):
            remedy = adapter.how_to_name_base() if adapter in self._adapters else "Use a copy of those."
            raise UserError(
                f"The adapter in {adapter.folder} was trained on {adapter.base}, and the weights in {self._folder} are "
                f"not the ones that it had there. {remedy}"
            )

    def read_layout(self) -> Layout:
        """Return what an export keeps of these files, so that it needs them no more."""
        untrained = {name: stored.read(slice(None)) for name, stored in self._untrained.items()}
        return Layout(stored_names(self._folder, _by_our_names(self._folder, adapters=())), untrained)

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """Return these rows of a tensor. No others are read from the disk."""
        weight = self._tensors[name].read(rows)
        for adapter in self._adapters:
            weight = adapter.merge(weight, name, rows)
        return weight


def _fingerprint(tensors: Mapping[str, StoredTensor], adapters: Sequence[Adapter]) -> int:
    fingerprint = zlib.crc32(first_rows(list(tensors.values())))
    for adapter in adapters:
        fingerprint = adapter.fingerprint(under=fingerprint)
    return fingerprint


def find_scalar_head(folder: Path, stated: Architecture, adapters: Sequence[Adapter] = ()) -> ScalarHead | None:
    """Return the kind of head that gives a score in the folder's weights or the adapters, if they have one."""
    return _scalar_head(_by_our_names(folder, adapters), stated)


def refuse_verl_shards(folder: Path, name: str) -> None:
    """Raise `UserError` for a checkpoint of verl's that has not been merged, and for the small files within one."""
    for place in (folder, folder.parent):
        if any(place.glob("model_world_size_*_rank_0.pt")) and not has_weights(folder):
            raise UserError(
                f"{name} is a checkpoint of verl's, in shards. Merge it, and give the new folder:\n"
                f"  python -m verl.model_merger merge --backend fsdp --local_dir {place} --target_dir FOLDER"
            )


def _by_our_names(folder: Path, adapters: Sequence[Adapter]) -> dict[str, StoredTensor]:
    tensors = {}
    for stored in stored_tensors(folder):
        name = stored.name
        if re.search(r"\.(lora_\w+|base_layer)\.", name):
            raise UserError(f"{stored.path} holds an adapter among the base's weights ({name}). {MERGE_ADVICE}")
        name = renamed(name, OUR_NAMES)
        if not name.endswith("rotary_emb.inv_freq"):  # older checkpoints store what can be worked out
            tensors[name] = stored
    for adapter in adapters:
        if head := {name: stored for name, stored in adapter.tensors.items() if name in HEADS}:
            tensors = {name: stored for name, stored in tensors.items() if name not in _SCALAR_HEADS} | head
    return tensors


def _scalar_head(tensors: dict[str, StoredTensor], stated: Architecture) -> ScalarHead | None:
    if "score.weight" not in tensors:
        return "value_head" if "v_head.weight" in tensors else None
    is_token_classifier = stated.score_bias if stated.scalar else "score.bias" in tensors
    return "token_classifier" if is_token_classifier else "sequence_classifier"


def _is_tied(tensors: dict[str, StoredTensor]) -> bool:
    """Return False if a head is stored that differs from the embedding. transformers then unties the two as well."""
    if _LM_HEAD not in tensors:
        return True
    head, embedding = tensors[_LM_HEAD], tensors[_EMBEDDING]
    if head.shape != embedding.shape or len(head.shape) != 2:
        return False
    step = _COMPARED_ELEMENTS // head.shape[1] + 1
    chunks = (slice(first, min(first + step, head.shape[0])) for first in range(0, head.shape[0], step))
    return all(torch.equal(head.read(rows).float(), embedding.read(rows).float()) for rows in chunks)


@functools.lru_cache(maxsize=16)  # a start asks several times for each model, and each builds all of its modules
def parameter_shapes(model_config: Architecture) -> Mapping[str, list[int]]:
    return {name: list(value.shape) for name, value in on_meta(model_config).named_parameters()}


def _check(folder: Path, tensors: dict[str, StoredTensor], expected: dict[str, list[int]]) -> None:
    for name, stored in tensors.items():
        if name not in expected:
            if name in HEADS:
                continue
            raise UserError(
                f"{stored.path} holds {stored.name}, which the model in config.json does not have. "
                "Give the config.json of these weights, or save them again without that tensor."
            )
        stored.check(expected[name])
    if missing := [name for name in expected if name not in tensors]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UserError(f"The weights in {folder} lack the tensor {missing[0]}{more}.")
