"""The policy's shards as a Hugging Face folder. The host holds one file's worth of tensors at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from minirl.engine.ranks import Ranks
from minirl.engine.rounded_gather import shard_of
from minirl.model.description import Description
from minirl.model.folder import FolderWriter
from minirl.model.rounding import ShardRounder
from minirl.utils.phases import phase

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed after torch 2.11


@torch.no_grad()
def export(module: nn.Module, folder: Path, description: Description, ranks: Ranks) -> None:
    with phase("export") as exporting:
        parameters = dict(module.named_parameters())
        writer = FolderWriter(folder, parameters, description)
        ranks.on_rank0(writer.begin)  # the others wait for the disk here, and not inside NCCL
        for file, names in writer.files.items():
            tensors = {}
            for name in names:
                whole = _gather(parameters[name], name, description.dtype)
                if ranks.is_rank0:
                    tensors[name] = whole.cpu()
                exporting.tick(whole)
            ranks.on_rank0(writer.write, file, tensors)
        ranks.on_rank0(writer.finish)


@torch.no_grad()
def gather_to_rank0(parameters: Mapping[str, Tensor], ranks: Ranks) -> dict[str, Tensor]:
    """Return the parameters whole, in fp32 and on the host of rank 0. The other ranks get nothing."""
    tensors = {}
    with phase("export") as exporting:
        ranks.barrier()
        for name, parameter in parameters.items():
            whole = _gather(parameter, name, torch.float32)
            if ranks.is_rank0:
                tensors[name] = whole.cpu()
            exporting.tick(whole)
    return tensors


def _gather(parameter: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    """Gather a weight as FSDP2 does. `DTensor.full_tensor` takes another route, which gloo cannot serve for a GPU."""
    group = cast(DTensor, parameter).device_mesh.get_group("shard")
    shard = ShardRounder([shard_of(parameter, name)], dtype)()[name]
    if group.size() == 1:
        return shard
    whole = shard.new_empty(len(shard) * group.size(), *shard.shape[1:])
    _all_gather(whole, shard, group)
    return whole[: len(parameter)]
