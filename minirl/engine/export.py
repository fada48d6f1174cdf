"""The policy as a Hugging Face folder: from its shards at the end of a run, or from a checkpoint.

Either way the host holds one file's worth of tensors at a time.
"""

import math
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from minirl.data.tokenizer import Tokenizer
from minirl.engine.checkpoint_files import CheckpointFolder, Manifest
from minirl.engine.ranks import Ranks
from minirl.engine.sharded import local
from minirl.engine.tensor_files import read_into
from minirl.errors import UserError
from minirl.model.architecture import Architecture
from minirl.model.folder import Description, FolderWriter
from minirl.model.transformer import on_meta
from minirl.progress import progress

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed after torch 2.11


@torch.no_grad()
def export(module: nn.Module, folder: Path, description: Description, ranks: Ranks) -> None:
    progress.enter("export")
    parameters = dict(module.named_parameters())
    writer = FolderWriter(folder, parameters, description)
    with ranks.together():  # the others wait for the disk here, and not inside NCCL
        if ranks.is_first:
            writer.begin()
    for file, names in writer.files.items():
        tensors = {}
        for name in names:
            whole = _gather(parameters[name], description.dtype)
            if ranks.is_first:
                tensors[name] = whole.cpu()
            progress.tick(whole)
        with ranks.together():
            if ranks.is_first:
                writer.write(file, tensors)
    with ranks.together():
        if ranks.is_first:
            writer.finish()


def _gather(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """As FSDP2 does it. `DTensor.full_tensor` takes another route, which gloo cannot serve for a GPU."""
    group, shard = cast(DTensor, parameter).device_mesh.get_group("shard"), local(parameter).to(dtype)
    if group.size() == 1:
        return shard
    rows = math.ceil(len(parameter) / group.size())
    padded, whole = (shard.new_zeros(count, *shard.shape[1:]) for count in (rows, rows * group.size()))
    padded[: len(shard)] = shard
    _all_gather(whole, padded, group)
    return whole[: len(parameter)]


def export_checkpoint(run_dir: Path, step: int | str, output: Path | None, dtype_name: str) -> Path:
    """In one process, on the CPU. A checkpoint holds its own config and tokenizer, so nothing else is read."""
    folder = CheckpointFolder(run_dir / "checkpoints")
    if not (steps := folder.steps()):
        raise UserError(f"There is no checkpoint in {folder.path}.")
    chosen = {"last": steps, "best": folder.best_first()}[step] if isinstance(step, str) else [step]
    if not chosen or chosen[0] not in steps:
        wanted = "that was evaluated" if step == "best" else f"of step {step}"
        raise UserError(f"{folder.path} has no checkpoint {wanted}. Its steps are {sorted(steps)}.")
    checkpoint, output = folder.of(chosen[0]), output or run_dir / f"model-step-{chosen[0]}"
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} already exists. Give another --output.")

    manifest = Manifest.read(checkpoint)
    manifest.verify(checkpoint, manifest.files)
    dtype = getattr(torch, manifest.export_dtype if dtype_name == "auto" else dtype_name)
    shapes = dict(on_meta(Architecture.read(checkpoint / "config.json")).named_parameters())
    writer = FolderWriter(output.resolve(), shapes, Description(checkpoint, {}, Tokenizer(checkpoint).end_ids, dtype))
    writer.begin()
    for file, names in writer.files.items():
        tensors = {name: torch.empty(shapes[name].shape, dtype=dtype) for name in names}
        read_into({f"policy/weight/{name}": tensor for name, tensor in tensors.items()}, checkpoint)
        writer.write(file, tensors)
    writer.finish()
    return output
