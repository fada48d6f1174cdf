"""AdamW over the fp32 shards, with clipping, and a skip that all ranks agree on."""

import math

import torch
from torch import Tensor, nn

from minirl.config import OptimConfig
from minirl.engine.ranks import Ranks
from minirl.engine.sharded import local
from minirl.errors import SharedError

_MOST_SKIPS_IN_A_ROW = 3
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, module: nn.Module, config: OptimConfig, ranks: Ranks, shards: int) -> None:
        self._config, self._ranks, self._shards = config, ranks, shards
        self._parameters = dict(module.named_parameters())
        groups = [
            {"params": [p for p in self._parameters.values() if p.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in self._parameters.values() if p.ndim == 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, fused=True)
        # Made now, not in the first update: a checkpoint loads into it, and step 1 needs the memory that step 2 does.
        for parameter in self._parameters.values():
            self._adam.state[parameter] = {name: torch.zeros_like(parameter) for name in _MOMENTS}
        self.set_counters({"updates": 0, "skipped": 0, "skipped_in_a_row": 0})

    def tensors(self) -> dict[str, Tensor]:
        """The weights and Adam's moments, not copied. With `counters`, they are all the state of training."""
        return {
            f"policy/{kind}/{name}": (parameter if kind == "weight" else self._adam.state[parameter][kind]).detach()
            for name, parameter in self._parameters.items()
            for kind in ("weight", *_MOMENTS)
        }

    def counters(self) -> dict[str, int]:
        return dict(self._counters)

    def set_counters(self, counters: dict[str, int]) -> None:
        self._counters = dict(counters)
        for state in self._adam.state.values():
            state["step"] = torch.full((), counters["updates"], dtype=torch.float32, device=self._ranks.device)

    @torch.no_grad()
    def step(self) -> dict[str, float]:
        """Apply and free the gradients, unless any rank's are not finite."""
        gradients = [local(p.grad) for p in self._parameters.values() if p.grad is not None]
        # By rows first: one fp32 sum over millions of values is inexact, and differently so for each sharding.
        row_norms = torch.cat([torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients])
        squares = self._ranks.gather(row_norms.double().square().sum().item())
        norm = math.sqrt(sum(squares[: self._shards]))  # the other ranks hold replicas
        counters = self._counters
        if math.isfinite(sum(squares)):
            if 0 < self._config.max_grad_norm < norm:
                torch._foreach_mul_(gradients, self._config.max_grad_norm / norm)
            self._adam.step()
            counters.update(updates=counters["updates"] + 1, skipped_in_a_row=0)
        elif counters["skipped_in_a_row"] + 1 < _MOST_SKIPS_IN_A_ROW:
            counters.update(skipped=counters["skipped"] + 1, skipped_in_a_row=counters["skipped_in_a_row"] + 1)
        else:
            raise SharedError(
                f"The gradient was not finite in {_MOST_SKIPS_IN_A_ROW} updates in a row. "
                "Lower optim.lr, and check the starting weights for NaN."
            )
        self._adam.zero_grad()
        return {"grad_norm": norm, "lr": self._config.lr, "skipped_updates": counters["skipped"]}
