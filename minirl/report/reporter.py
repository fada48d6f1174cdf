"""A step's line, in `metrics.jsonl` and on the console, and the notes that go with it."""

import contextlib
import importlib.util
import math
import textwrap
from collections.abc import Iterator
from typing import Any

from minirl.config import Config
from minirl.progress import computing, progress
from minirl.report.console import say, step_line
from minirl.report.health import Health
from minirl.report.loggers import Logger
from minirl.report.plot import plot
from minirl.report.run_folder import RunFolder

Metrics = dict[str, Any]


class Reporter:
    def __init__(self, folder: RunFolder, config: Config, speaks: bool) -> None:
        """Only one rank `speaks`."""
        self.folder, self.speaks, self._config, self._steps = folder, speaks, config, config.run.steps
        self.notes: list[str] = []  # they wait for the step's line
        self._health, self._loggers = Health(), list[Logger]()

    @contextlib.contextmanager
    def logging(self, first_step: int) -> Iterator[None]:
        """Inside, the metrics also go to `run.loggers`."""
        with contextlib.ExitStack() as stack:
            for name in dict.fromkeys(self._config.run.loggers) if self.speaks else ():
                self._loggers.append(stack.enter_context(contextlib.closing(Logger(name, self._config, first_step))))
            yield

    def draw_curves(self) -> None:
        if self.speaks and self._steps and importlib.util.find_spec("matplotlib"):
            try:
                with progress.shown_by(computing()):
                    plot([self.folder.path], self.folder.curves)
            except Exception as error:  # a picture is not worth a run's exit code
                say(f"warning: the curves could not be drawn: {error}")

    def log_step(self, metrics: Metrics) -> None:
        notes, self.notes = self.notes, []
        if not self.speaks or len(metrics) == 1:  # step 0, with no evaluation
            return
        self.folder.log_metrics(metrics)
        for logger in self._loggers:
            logger.log(metrics)
        if metrics["step"] == self._steps:
            self.folder.flush()
        say(step_line(metrics["step"], self._steps, metrics))
        for name, whose in (("grad_norm", "The"), ("critic_grad_norm", "The critic's")):
            if not math.isfinite(metrics.get(name) or 0):
                notes.append(f"{whose} gradient was not finite, so all ranks skipped an update.")
        if metrics.get("grad_norm") == 0 and metrics.get("flat_fraction", 1) < 1:
            notes.append("Nothing to learn from: the gradient is 0. Does loss.truncated drop every episode?")
        for note in notes + self._health.warnings(metrics):
            say(textwrap.indent(note, "  "))
