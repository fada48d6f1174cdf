"""What a person watching the run sees."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TextIO

# The metrics on a step's line, with their labels and formats.
_SHOWN = {
    "reward": "reward {:.3f}",
    "loss": "loss {:+.4f}",
    "kl": "kl {:.4f}",
    "entropy": "entropy {:.3f}",
    "grad_norm": "grad {:.3g}",
    "completion_length": "length {:.1f}",
    "seconds": "{:.1f} s",
    "eval_reward": "eval reward {:.3f}",
}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a row or a completion cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str, file: TextIO | None = None) -> None:
    """A closed pipe must not end a run: Ctrl-C ends `tee` just when there is a checkpoint to save."""
    file = file or sys.stdout
    try:
        print(printable(text), file=file, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def step_line(step: int, steps: int, metrics: Mapping[str, float | None]) -> str:
    parts = [form.format(metrics[name]) for name, form in _SHOWN.items() if metrics.get(name) is not None]
    return "  ".join([f"step {step:>{len(str(steps))}}/{steps}", *parts])
