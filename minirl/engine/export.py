"""The sharded policy as a Hugging Face folder, which gets its name only once it is whole.

Tensors are gathered one at a time, and rank 0 holds one file's worth of them on the host.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import torch
from safetensors import SafetensorError
from torch import nn
from torch.distributed.tensor import DTensor

from minirl.engine.ranks import Ranks
from minirl.errors import UserError
from minirl.model.folder import divide_into_files, write_description, write_tensors


@torch.no_grad()
def export(module: nn.Module, folder: Path, source: Path, end_ids: list[int], dtype: torch.dtype, ranks: Ranks) -> None:
    @contextlib.contextmanager
    def writing() -> Iterator[None]:
        with ranks.together():  # the others wait here for the disk, and not inside NCCL
            try:
                yield
            except (OSError, SafetensorError) as error:
                raise UserError(f"Cannot write the model to {folder}: {error}.") from None

    parameters = dict(module.named_parameters())
    sizes = {name: parameter.numel() * dtype.itemsize for name, parameter in parameters.items()}
    draft = folder.with_name(f"{folder.name}.partial")
    with writing():
        if ranks.is_first:
            write_description(draft, source, sizes, dtype, end_ids)
    for file, names in divide_into_files(sizes).items():
        tensors = {}
        for name in names:
            whole = cast(DTensor, parameters[name].detach().to(dtype)).full_tensor()
            if ranks.is_first:
                tensors[name] = whole.cpu()
        with writing():
            if ranks.is_first:
                write_tensors(draft / file, tensors)
    with writing():
        if ranks.is_first:
            draft.rename(folder)
