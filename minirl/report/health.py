"""Signs that a run is going wrong, each with the setting to change."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

_STEPS = 5  # a sign has to hold for the mean of so many
_COLLAPSE = 0.1  # of the highest entropy so far
_DRIFT = 0.05  # in nats. Rounding to bf16 gives less


def gradient_notes(metrics: Mapping[str, Any]) -> Iterator[str]:
    for name, whose in (("grad_norm", "The"), ("critic_grad_norm", "The critic's")):
        if not math.isfinite(metrics.get(name) or 0):
            yield f"{whose} gradient was not finite, so all ranks skipped an update."
    if metrics.get("grad_norm") == 0 and metrics.get("flat_fraction", 1) < 1:
        yield "Nothing to learn from: the gradient is 0. Does loss.truncated drop every episode?"


class Health:
    def __init__(self) -> None:
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_STEPS)
        self._highest_entropy, self._told = 0.0, set[str]()

    def warnings(self, metrics: Mapping[str, Any]) -> list[str]:
        """Each is given once."""
        if "entropy" not in metrics:
            return []
        self._recent.append(metrics)
        self._highest_entropy = max(self._highest_entropy, metrics["entropy"])
        signs = dict(self._signs()) if len(self._recent) == _STEPS else {}
        new = [f"warning: over the last {_STEPS} steps, {signs[name]}" for name in signs if name not in self._told]
        self._told |= signs.keys()
        return new

    def _mean(self, name: str) -> float:
        return statistics.fmean(metrics.get(name) or 0 for metrics in self._recent)

    def _signs(self) -> Iterator[tuple[str, str]]:
        if (flat := self._mean("flat_fraction")) > 0.5:
            remedy = "If the task is not yet learned, raise rollout.group_size or rollout.extra_rounds"
            yield "flat", f"{flat:.0%} of the groups had equal rewards, and taught nothing. {remedy}."
        if (cut := self._mean("truncated_fraction")) > 0.5:
            remedy = "Raise rollout.max_new_tokens" + " or environment.max_turns" * bool(self._mean("turns"))
            yield "cut", f"{cut:.0%} of the completions were cut off. {remedy}, or set reward.overlong_penalty."
        if (entropy := self._mean("entropy")) < _COLLAPSE * self._highest_entropy:
            remedy = "If the task is not yet learned, lower optim.lr, or set loss.entropy_coef or loss.kl_coef"
            yield "entropy", f"entropy was {entropy:.3f}, down from {self._highest_entropy:.3f}. {remedy}."
        if (gap := self._mean("logprob_gap")) > _DRIFT:
            remedy = 'Try system.dtype = "float16", which rounds less'
            if self._mean("staleness"):
                remedy = "Lower rollout.max_staleness or optim.lr"
            yield "drift", f"the sampler's log-probabilities were {gap:.3f} from the trainer's. {remedy}."
