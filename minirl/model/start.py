"""The values that a model's parameters start from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from minirl.model.adapter import Adapter
from minirl.model.lora import is_adapter, new_adapter_weight
from minirl.model.rounding import copy_rounded
from minirl.model.transformer import new_scalar_head
from minirl.model.weights import Weights


@dataclass(frozen=True)
class Start:
    weights: Weights | None
    """It is None in a trial, whose weights are random."""
    seed: int
    """It decides what the files lack: a scalar head, or new adapters."""
    adapter: Adapter | None = None
    """The adapter that LoRA goes on from."""

    def fill(self, rows: Tensor, name: str, shape: torch.Size, first_row: int = 0) -> None:
        """Fill some rows of the parameter `name`, whose whole `shape` is given. No other rows are read."""
        wanted = slice(first_row, first_row + len(rows))
        if self.adapter and (stored := self.adapter.start_of(name)):
            values = stored.read(wanted)
        elif is_adapter(name):
            values = new_adapter_weight(name, shape, self.seed)[wanted]
        elif self.weights is None:
            rows.normal_(float("norm" in name), 0.02)
            return
        elif name == "score.weight" and name not in self.weights:
            values = new_scalar_head(shape[1], self.seed)
        else:
            values = self.weights.read(name, wanted)
        copy_rounded(rows, values, name, first_row)
