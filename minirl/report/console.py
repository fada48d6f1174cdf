"""What a person watching the run sees."""

import re
from collections.abc import Mapping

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


def say(text: str) -> None:
    print(printable(text), flush=True)


def step_line(step: int, steps: int, metrics: Mapping[str, float | None]) -> str:
    parts = [form.format(metrics[name]) for name, form in _SHOWN.items() if metrics.get(name) is not None]
    return "  ".join([f"step {step:>{len(str(steps))}}/{steps}", *parts])
