"""AdamW over the fp32 shards, with clipping, and a skip that all ranks agree on."""

import math

import torch
from torch import nn

from minirl.config import OptimConfig
from minirl.engine.ranks import Ranks
from minirl.engine.sharded import local
from minirl.errors import SharedError

_MOST_SKIPS_IN_A_ROW = 3


class Optimizer:
    def __init__(self, module: nn.Module, config: OptimConfig, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        self._parameters = list(module.parameters())
        groups = [
            {"params": [p for p in self._parameters if p.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in self._parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, fused=True)
        self._skips_in_a_row = 0
        self.skipped = 0

    @torch.no_grad()
    def step(self) -> float:
        """Apply and free the gradients, unless any rank's are not finite. Gives their norm before clipping."""
        gradients = [local(p.grad) for p in self._parameters if p.grad is not None]
        # By rows first: one fp32 sum over millions of values is inexact, and differently so for each sharding.
        row_norms = torch.cat([torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients])
        norm = math.sqrt(sum(self._ranks.gather(row_norms.double().square().sum().item())))
        if math.isfinite(norm):
            if 0 < self._config.max_grad_norm < norm:
                torch._foreach_mul_(gradients, self._config.max_grad_norm / norm)
            self._adam.step()
            self._skips_in_a_row = 0
        else:
            self.skipped += 1
            self._skips_in_a_row += 1
        self._adam.zero_grad()
        if self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW:
            raise SharedError(
                f"The gradient was not finite in {_MOST_SKIPS_IN_A_ROW} updates in a row. "
                "Lower optim.lr, and check the starting weights for NaN."
            )
        return norm
