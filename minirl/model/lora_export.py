"""What a LoRA run gives: its adapter in PEFT's format, and the model with that adapter merged in."""

import contextlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from minirl.model.adapter import PEFT_PREFIX, Adapter, in_order
from minirl.model.description import Description
from minirl.model.folder import FolderWriter, write_model
from minirl.model.location import Location
from minirl.model.lora import LoraSpec, is_adapter
from minirl.model.sources import Source
from minirl.model.transformer import on_meta
from minirl.utils.errors import UserError


def export_lora(
    run_dir: Path, tensors: Mapping[str, Tensor], base: Source, description: Description, device: torch.device
) -> None:
    """Write a run's `adapter/`, and then its `model/`, for which the base is read from its source again."""
    folder = run_dir / "adapter"
    under = write_adapter(folder, tensors, description, base)
    try:
        merged = replace(base, location=under.with_adapter(Adapter.read(folder)), adapter=None)
        write_merged(run_dir / "model", merged, description, device)
    except UserError as error:
        raise UserError(
            f"The adapter is in {folder}, but it could not be merged. {error}\n"
            f"To finish with a copy of its base in FOLDER: minirl export {shlex.quote(str(run_dir))} --base FOLDER"
        ) from None


def write_adapter(folder: Path, tensors: Mapping[str, Tensor], description: Description, base: Source) -> Location:
    """Write the trained tensors in fp32, and return the model that they go on.

    PEFT wants a plain model there. So if the `base` holds adapters and is still at hand, this one takes them in.
    """
    about, under = description.adapter, base.location
    assert about
    if under.adapters:
        with contextlib.suppress(UserError):
            weights = replace(base, adapter=None).weights(show_progress=False)
            if weights.base_fingerprint() == about.base_fingerprint:
                plain_fingerprint = weights.base_fingerprint(adapters=0)
                spec, tensors = _joined(under.adapters, about.spec, tensors)
                about = replace(about, spec=spec, base=under.path, base_fingerprint=plain_fingerprint)
                under = replace(under, adapters=())
    write_adapter_files(folder, tensors, replace(description, adapter=about))
    return under


def write_adapter_files(folder: Path, tensors: Mapping[str, Tensor], description: Description) -> None:
    named = {PEFT_PREFIX + name: tensor.float().contiguous() for name, tensor in tensors.items()}
    writer = FolderWriter(folder, named, description)
    [file] = writer.files
    writer.begin()
    writer.write(file, named)
    writer.finish()


def write_merged(folder: Path, source: Source, description: Description, device: torch.device) -> None:
    """Write a model that holds adapters as a plain one. Each sum is made in fp32, and rounded once, with dither."""
    weights = source.weights(show_progress=False)
    parameters = dict(on_meta(weights.model_config).named_parameters())
    write_model(folder, parameters, weights.read, replace(description, adapter=None), device)


def _joined(
    earlier: Sequence[Adapter], spec: LoraSpec, tensors: Mapping[str, Tensor]
) -> tuple[LoraSpec, dict[str, Tensor]]:
    """Return one adapter that equals the sum of all: the A's stacked, and the B's side by side with their scales."""
    parts = [(each.spec, {name: x.read(slice(None)) for name, x in each.tensors.items()}) for each in earlier]
    parts.append((spec, dict(tensors)))
    rank = sum(part_spec.rank for part_spec, _ in parts)
    joined = {name: tensor for name, tensor in tensors.items() if not is_adapter(name)}  # a scalar head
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
