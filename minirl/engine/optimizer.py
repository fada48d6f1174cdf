"""AdamW over the fp32 shards, with clipping, and a skip that all ranks agree on."""

import math
import threading

import torch
from torch import Tensor

from minirl.config import OptimConfig
from minirl.engine.sharded import ShardedModel, local
from minirl.errors import SharedError
from minirl.progress import progress

_MOST_SKIPS_IN_A_ROW = 3
_MOMENTS = ("exp_avg", "exp_avg_sq")
_COUNTERS = ("updates", "skipped", "skipped_in_a_row")


def learning_rate(config: OptimConfig, done: int, steps: int) -> float:
    """For the step that follows `done` others, out of `steps`. These are the schedules of transformers."""
    warmup = math.ceil(config.warmup_steps * steps if config.warmup_steps < 1 else config.warmup_steps)
    if done < warmup:
        return config.lr * done / warmup
    gone = (done - warmup) / (steps - warmup)
    return (
        config.lr * {"constant": 1, "linear": 1 - gone, "cosine": (1 + math.cos(math.pi * gone)) / 2}[config.schedule]
    )


class Optimizer:
    def __init__(self, model: ShardedModel, config: OptimConfig, steps: range) -> None:
        """For a model that learns in these `steps` of the run."""
        self._config, self._role, self._ranks, self._shards = config, model.role, model.ranks, model.shards
        self.steps, self.prefix = steps, "" if model.role == "policy" else f"{model.role}_"  # of metrics and counters
        self.may_change = threading.Event()  # clear while a checkpoint copies the state
        self.may_change.set()
        self._parameters = dict(model.module.named_parameters())
        groups = [
            {"params": [p for p in self._parameters.values() if p.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in self._parameters.values() if p.ndim == 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, fused=True)
        # Made now, not in the first update: a checkpoint loads into it, and step 1 needs the memory that step 2 does.
        for parameter in self._parameters.values():
            self._adam.state[parameter] = {name: torch.zeros_like(parameter) for name in _MOMENTS}
        self.set_counters({self.prefix + name: 0 for name in _COUNTERS})

    def tensors(self) -> dict[str, Tensor]:
        """The weights and Adam's moments, not copied. With `counters`, they are all the state of training."""
        return {
            f"{self._role}/{kind}/{name}": (
                parameter if kind == "weight" else self._adam.state[parameter][kind]
            ).detach()
            for name, parameter in self._parameters.items()
            for kind in ("weight", *_MOMENTS)
        }

    def counters(self) -> dict[str, int]:
        return {self.prefix + name: count for name, count in self._counters.items()}

    def set_counters(self, counters: dict[str, int]) -> None:
        self._counters = {name: counters[self.prefix + name] for name in _COUNTERS}
        for state in self._adam.state.values():
            state["step"] = torch.full((), self._counters["updates"], dtype=torch.float32, device=self._ranks.device)

    def metrics(self, step: int) -> dict[str, float]:
        return {f"{self.prefix}lr": self._rate(step), f"{self.prefix}skipped_updates": self._counters["skipped"]}

    def _rate(self, step: int) -> float:
        return learning_rate(self._config, step - self.steps.start, len(self.steps))

    @torch.no_grad()
    def step(self, step: int) -> float:
        """Apply and free the gradients, unless any rank's are not finite. Gives their norm before clipping."""
        self.may_change.wait()
        gradients = [local(p.grad) for p in self._parameters.values() if p.grad is not None]
        # By rows first: one fp32 sum over millions of values is inexact, and differently so for each sharding.
        row_norms = torch.cat([torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients])
        squares = self._ranks.gather(row_norms.double().square().sum().item())
        norm = math.sqrt(sum(squares[: self._shards]))  # the other ranks hold replicas
        counters = self._counters
        if math.isfinite(sum(squares)):
            if 0 < self._config.max_grad_norm < norm:
                torch._foreach_mul_(gradients, self._config.max_grad_norm / norm)
            for group in self._adam.param_groups:
                group["lr"] = self._rate(step)
            self._adam.step()
            counters.update(updates=counters["updates"] + 1, skipped_in_a_row=0)
        elif counters["skipped_in_a_row"] + 1 < _MOST_SKIPS_IN_A_ROW:
            counters.update(skipped=counters["skipped"] + 1, skipped_in_a_row=counters["skipped_in_a_row"] + 1)
        else:
            raise SharedError(
                f"The {self._role}'s gradient was not finite in {_MOST_SKIPS_IN_A_ROW} updates in a row. "
                f"Lower {'critic' if self._role == 'critic' else 'optim'}.lr, and check the starting weights for NaN."
            )
        self._adam.zero_grad()
        progress.state_is_whole = False
        return norm
