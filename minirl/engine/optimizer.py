"""From gradients to new weights: the rate, clipping, fp16's loss scale, and skips.

Every decision follows from the gradient's norm over all ranks, so all of them take the same.
"""

import math
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from minirl.config import OptimConfig, Place
from minirl.engine.adam import EIGHT_BIT_KINDS, FLOAT_KINDS, Adam
from minirl.engine.rounded_gather import shard_of
from minirl.engine.sharded import ShardedModel
from minirl.utils.errors import FP16_HINT, Diverged
from minirl.utils.phases import phase
from minirl.utils.private_torch import foreach_mul_, local, sharded_like

_MAX_SKIPS_IN_A_ROW = 3
_COUNTERS = {"updates": 0, "skipped": 0, "skipped_in_a_row": 0, "loss_scale": 2**16}  # as a run starts
_DOUBLE_SCALE_EVERY, _MAX_SCALE = 200, 2**24


def learning_rate(config: OptimConfig, done: int, steps: int) -> float:
    """Return the rate for the step that follows `done` others, out of `steps`, by transformers' schedules."""
    warmup = math.ceil(config.warmup_steps * steps if config.warmup_steps < 1 else config.warmup_steps)
    if done < warmup:
        return config.lr * done / warmup
    progress = (done - warmup) / (steps - warmup)
    factors = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * factors[config.schedule]


class Optimizer:
    def __init__(self, model: ShardedModel, config: OptimConfig, steps: range, place: Place = "card") -> None:
        """The model learns in these `steps` of the run, and Adam's moments stay in `place`."""
        self.active_steps, self._config = steps, config
        self.role, self._ranks, self._num_shards = model.role, model.ranks, model.num_shards
        self.prefix = "" if model.role == "policy" else f"{model.role}_"  # of its metrics and counters
        self.may_change = threading.Event()  # clear while a checkpoint reads the state
        self.may_change.set()
        self._parameters, self._place = model.trainable_parameters(), place
        self._is_fp16 = model.config.dtype == torch.float16
        self._adam = Adam(self._weights(), config, place, model.ranks.device)
        self._counters = dict(_COUNTERS)

    def tensors(self) -> dict[str, Tensor]:
        """Return the weights and Adam's moments, not copied. With `counters`, they are all that a checkpoint needs."""
        weights = {f"{self.role}/weight/{name}": parameter.detach() for name, parameter in self._parameters.items()}
        return weights | self._moments()

    def tensors_on_host(self) -> dict[str, Tensor]:
        return self._moments() if self._place == "host" else {}

    def convert_moments(self, saved: Mapping[str, Any]) -> None:
        """Fill in the moments that a checkpoint has with the other `optim.state`. Its tensors give rows by slices."""
        with phase("loading", total=len(self._parameters)) as loading:
            for name, parameter in self._parameters.items():
                keys = {kind: f"{self.role}/{kind}/{name}" for kind in (*FLOAT_KINDS, *EIGHT_BIT_KINDS)}
                moments = {kind: saved[key] for kind, key in keys.items() if key in saved}
                if moments.keys() != self._adam.state[name].keys():
                    self._adam.convert(name, moments, shard_of(parameter, name).first_row)
                loading.tick()

    def counters(self) -> dict[str, int]:
        return {self.prefix + name: count for name, count in self._counters.items()}

    def set_counters(self, counters: dict[str, int]) -> None:
        self._counters = {name: counters[self.prefix + name] for name in _COUNTERS}

    def metrics(self, step: int) -> dict[str, float]:
        metrics = {"lr": self._rate(step), "skipped_updates": self._counters["skipped"]}
        if self._is_fp16:
            metrics["loss_scale"] = self.loss_scale
        return {self.prefix + name: value for name, value in metrics.items()}

    @property
    def updates_attempted(self) -> int:
        """The updates so far, with those that were skipped."""
        return self._counters["updates"] + self._counters["skipped"]

    @property
    def loss_scale(self) -> int:
        """The factor on the loss, so that small gradients do not vanish in fp16."""
        return self._counters["loss_scale"] if self._is_fp16 else 1

    def lower_loss_scale(self) -> bool:
        """Halve the loss scale, or return False if it is 1 already."""
        if self.loss_scale == 1:
            return False
        self._counters["loss_scale"] //= 2
        return True

    def gradient_norm(self) -> float:
        """Return the gradient's norm over all ranks, without the loss scale. It may not be finite."""
        # By rows first: one fp32 sum over millions of values is inexact, and differently so for each sharding.
        row_norms = torch.cat([torch.linalg.vector_norm(grad, dim=-1).flatten() for grad in self._gradients().values()])
        squares = self._ranks.all_gather(row_norms.double().square().sum().item())
        if not math.isfinite(total := sum(squares)):
            return total
        return math.sqrt(sum(squares[: self._num_shards])) / self.loss_scale  # the other ranks hold replicas

    def step(self, step: int, norm: float) -> None:
        """Apply the gradients, which have this `norm`, unless it is not finite. Then free them."""
        self.may_change.wait()
        counters, gradients = self._counters, self._gradients()
        if math.isfinite(norm):
            clip = self._config.max_grad_norm / norm if 0 < self._config.max_grad_norm < norm else 1
            if clip / self.loss_scale != 1:
                foreach_mul_(list(gradients.values()), clip / self.loss_scale)
            counters.update(updates=counters["updates"] + 1, skipped_in_a_row=0)
            self._adam.update(self._weights(), gradients, self._rate(step), counters["updates"])
            if self._is_fp16 and counters["updates"] % _DOUBLE_SCALE_EVERY == 0:
                counters["loss_scale"] = min(2 * self.loss_scale, _MAX_SCALE)
        elif counters["skipped_in_a_row"] + 1 < _MAX_SKIPS_IN_A_ROW:
            counters.update(skipped=counters["skipped"] + 1, skipped_in_a_row=counters["skipped_in_a_row"] + 1)
        else:
            hint = FP16_HINT if self._is_fp16 else ""
            # A critic that has diverged spoils the advantages, and the policy's update comes first.
            rate = "critic.lr" if self.role == "critic" else "optim.lr, or critic.lr if the run has a critic"
            raise Diverged(
                f"The {self.role}'s gradient was not finite in {_MAX_SKIPS_IN_A_ROW} updates in a row. "
                f"Lower {rate}, and check the starting weights for NaN.{hint}"
            )
        for parameter in self._parameters.values():
            parameter.grad = None

    def _rate(self, step: int) -> float:
        return learning_rate(self._config, step - self.active_steps.start, len(self.active_steps))

    def _weights(self) -> dict[str, Tensor]:
        return {name: local(parameter) for name, parameter in self._parameters.items()}

    def _gradients(self) -> dict[str, Tensor]:
        return {name: local(p.grad) for name, p in self._parameters.items() if p.grad is not None}

    def _moments(self) -> dict[str, Tensor]:
        return {
            f"{self.role}/{kind}/{name}": sharded_like(self._parameters[name], rows)
            for name, stored in self._adam.state.items()
            for kind, rows in stored.items()
        }
