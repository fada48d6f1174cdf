"""What a person watching the run sees."""

import contextlib
import os
import re
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TextIO

from tqdm import tqdm

# The metrics on a step's line, with their labels and formats.
_SHOWN = {
    "reward": "reward {:.3f}",
    "loss": "loss {:+.4f}",
    "accuracy": "accuracy {:.3f}",
    "value_loss": "value loss {:.4f}",
    "kl": "kl {:.4f}",
    "teacher_kl": "teacher kl {:.4f}",
    "entropy": "entropy {:.3f}",
    "grad_norm": "grad {:.3g}",
    "completion_length": "length {:.1f}",
    "seconds": "{:.1f} s",
    "eval_reward": "eval reward {:.3f}",
    "eval_teacher_kl": "eval teacher kl {:.4f}",
    "eval_loss": "eval loss {:.4f}",
    "eval_accuracy": "eval accuracy {:.3f}",
}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
tqdm.set_lock(threading.RLock())  # its own is for several processes, and starts one to clean up after it
_printer = ThreadPoolExecutor(1)
_last_line: deque[Future[None]] = deque(maxlen=1)


def printable(text: str) -> str:
    """Spell out control characters, so that a row or a completion cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str, file: TextIO | None = None) -> None:
    """A console never holds up a run, or its save. While nobody reads it, as after Ctrl-S, lines queue for it."""
    keeping_up = all(line.done() for line in _last_line)
    _last_line.append(_printer.submit(_print, printable(text), file or sys.stdout))
    with contextlib.suppress(TimeoutError):
        _last_line[0].result(timeout=2 * keeping_up)


def _print(text: str, file: TextIO) -> None:
    try:
        with tqdm.external_write_mode(file):  # above any progress bars
            print(text, file=file, flush=True)
    except OSError:  # Ctrl-C ends `tee` just when there is a checkpoint to save
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def step_line(step: int, steps: int, metrics: Mapping[str, float | None]) -> str:
    parts = [form.format(metrics[name]) for name, form in _SHOWN.items() if metrics.get(name) is not None]
    return "  ".join([f"step {step:>{len(str(steps))}}/{steps}", *parts])
