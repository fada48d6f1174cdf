"""A step's line, in `metrics.jsonl` and on the console, and the notes that go with it."""

import math
import textwrap
from typing import Any

from minirl.report.console import say, step_line
from minirl.report.run_folder import RunFolder

Metrics = dict[str, Any]


class Reporter:
    def __init__(self, folder: RunFolder, steps: int, speaks: bool) -> None:
        """Only one rank `speaks`."""
        self.folder, self.speaks, self._steps = folder, speaks, steps
        self.notes: list[str] = []  # they wait for the step's line

    def log_step(self, metrics: Metrics) -> None:
        notes, self.notes = self.notes, []
        if not self.speaks or len(metrics) == 1:  # step 0, with no evaluation
            return
        self.folder.log_metrics(metrics)
        if metrics["step"] == self._steps:
            self.folder.flush()
        say(step_line(metrics["step"], self._steps, metrics))
        for name, whose in (("grad_norm", "The"), ("critic_grad_norm", "The critic's")):
            if not math.isfinite(metrics.get(name) or 0):
                notes.append(f"{whose} gradient was not finite, so all ranks skipped an update.")
        if metrics.get("grad_norm") == 0 and metrics.get("flat_fraction", 1) < 1:
            notes.append("Nothing to learn from: the gradient is 0. Does loss.truncated drop every episode?")
        for note in notes:
            say(textwrap.indent(note, "  "))
