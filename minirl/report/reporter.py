"""A step's line, in `metrics.jsonl` and on the console, with notes on any sign that the run is going wrong."""

import contextlib
import importlib.util
import math
import statistics
import textwrap
from collections import deque
from collections.abc import Iterator
from typing import Any

from minirl.checkpoint.run_folder import RunFolder
from minirl.config import Config, LossConfig
from minirl.report.loggers import Logger
from minirl.report.plot import plot
from minirl.report.samples import Sample
from minirl.report.step_line import step_lines
from minirl.utils.console import say
from minirl.utils.phases import computing, phase

Metrics = dict[str, Any]
_HEALTH_STEPS = 5  # a sign has to hold for the mean of so many
_COLLAPSED_ENTROPY = 0.1  # of the highest so far
_MAX_LOGPROB_GAP = 0.05  # in nats. Rounding to bf16 gives less


class Reporter:
    def __init__(self, folder: RunFolder, config: Config, speaks: bool) -> None:
        """Only one rank `speaks`. On the others, the reporter logs nothing."""
        self.folder = folder
        self.speaks = speaks
        self.notes: list[str] = []  # they wait for the step's line
        self.tables: dict[str, list[Sample]] = {}  # for the loggers, with the step's metrics
        self.gradient_norms: list[float] = []  # of the steps that updated the policy
        self._config = config
        self._health = Health(is_int8=config.rollout.weights == "int8")
        self._loggers: list[Logger] = []
        self._first_step = 0

    @contextlib.contextmanager
    def logging(self, first_step: int) -> Iterator[None]:
        """Inside, the metrics also go to `run.loggers`."""
        self._first_step = first_step
        with contextlib.ExitStack() as stack:
            if self.speaks:
                for name in dict.fromkeys(self._config.run.loggers):
                    self._loggers.append(Logger(name, self._config, first_step))
                    stack.callback(self._loggers[-1].close)
            yield

    def draw_curves(self) -> None:
        if self._config.run.steps and importlib.util.find_spec("matplotlib"):
            try:
                with phase("drawing", probe=computing()):
                    plot([self.folder.path], self.folder.curves)
            except Exception as error:  # a picture is not worth a run's exit code
                say(f"warning: the curves could not be drawn: {error}")

    def log_step(self, metrics: Metrics) -> None:
        notes, self.notes = self.notes, []
        tables, self.tables = self.tables, {}
        if not self.speaks or len(metrics) == 1:  # step 0, with no evaluation
            return
        if metrics.get("grad_norm") is not None:
            self.gradient_norms.append(metrics["grad_norm"])
        self.folder.log_metrics(metrics)
        for logger in self._loggers:
            logger.log(metrics, tables)
        step, steps = metrics["step"], self._config.run.steps
        if step == steps:
            self.folder.flush()
        line, *details = step_lines(metrics, steps)
        say(f"{line}  (from the checkpoint)" if 0 < step == self._first_step else line)
        notes += gradient_notes(metrics, self._config.loss)
        for note in details + notes + self._health.warnings(metrics):
            say(textwrap.indent(note, "  "))


def gradient_notes(metrics: Metrics, config: LossConfig) -> Iterator[str]:
    """Yield a note for a gradient that is not finite, or that is 0 although some group's rewards differ."""
    for name, whose in (("grad_norm", "The"), ("critic_grad_norm", "The critic's")):
        if not math.isfinite(metrics.get(name) or 0):
            yield f"{whose} gradient was not finite, so all ranks skipped an update."
    if metrics.get("grad_norm") == 0 and metrics.get("flat_fraction", 1) < 1:
        cause = "Have the weights diverged? If so, go back to a checkpoint with run.resume_from and a lower optim.lr."
        if config.has_custom_surrogate:
            cause = f"Does {config.surrogate} have a gradient for `logprobs`?"
        if config.truncated == "drop" and metrics["truncated_fraction"]:
            cause = f"Does loss.truncated drop every episode? {cause}"
        yield f"Nothing to learn from: the gradient is 0. {cause}"


class Health:
    """This follows the metrics for signs that last, and names the setting to change for each."""

    def __init__(self, is_int8: bool = False) -> None:
        self._is_int8 = is_int8
        self._recent: deque[Metrics] = deque(maxlen=_HEALTH_STEPS)
        self._highest_entropy = 0.0
        self._told: set[str] = set()

    def warnings(self, metrics: Metrics) -> list[str]:
        """Take in a step's metrics, and return a warning for each sign that has not had one yet."""
        if "entropy" not in metrics:
            return []
        self._recent.append(metrics)
        self._highest_entropy = max(self._highest_entropy, metrics["entropy"])
        if len(self._recent) < _HEALTH_STEPS:
            return []
        signs = {name: text for name, text in self._signs() if name not in self._told}
        self._told |= signs.keys()
        return [f"warning: over the last {_HEALTH_STEPS} steps, {text}" for text in signs.values()]

    def _mean(self, name: str) -> float:
        return statistics.fmean(metrics.get(name) or 0 for metrics in self._recent)

    def _signs(self) -> Iterator[tuple[str, str]]:
        if (flat := self._mean("flat_fraction")) > 0.5:
            remedy = "If the task is not yet learned, raise rollout.group_size or rollout.extra_rounds"
            yield "flat", f"{flat:.0%} of the groups had equal rewards, and taught nothing. {remedy}."
        if (cut := self._mean("truncated_fraction")) > 0.5:
            remedy = "Raise rollout.max_new_tokens"
            if self._mean("turns"):
                remedy += " or environment.max_turns"
            yield "cut", f"{cut:.0%} of the completions were cut off. {remedy}, or set reward.overlong_penalty."
        if (entropy := self._mean("entropy")) < _COLLAPSED_ENTROPY * self._highest_entropy:
            remedy = "If the task is not yet learned, lower optim.lr, or set loss.entropy_coef or loss.kl_coef"
            yield "entropy", f"entropy was {entropy:.3f}, down from {self._highest_entropy:.3f}. {remedy}."
        if (gap := self._mean("logprob_gap")) > _MAX_LOGPROB_GAP:
            remedy = 'Try system.dtype = "float16", which rounds less'
            if self._mean("staleness"):
                remedy = "Lower rollout.max_staleness or optim.lr"
            if self._is_int8:
                remedy = 'A resume can set rollout.weights = "exact"' + (
                    f". {remedy}" if self._mean("staleness") else ""
                )
            yield "drift", f"the sampler's log-probabilities were {gap:.3f} from the trainer's. {remedy}."
