"""Failures that the user can mend. They print as one message, with no traceback."""

import contextlib
import difflib
import importlib
import importlib.util
import os
import re
import signal
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
FP16_HINT = (
    " The model's activations may also be too large for fp16."
    " If so, give --system.dtype bfloat16, or float32 on a GPU from before the A100."
)


class UserError(Exception):
    """Its message says what was wrong, where, and what to change."""


class SharedError(UserError):
    """A `UserError` that every rank raises at the same point, so that one can speak for all."""


class Diverged(SharedError):
    """A model's outputs or gradients are no longer finite, so its present state is not worth saving."""


class Stopped(Exception):
    """One of `STOP_SIGNALS` asked the run to save and stop. The argument is its number."""


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    """Return a line for each name whose values differ."""
    return "\n".join(
        f"  {name}: {first[name]} and {second.get(name)}" for name in first if first[name] != second.get(name)
    )


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence for someone who typed `word`, which names the nearest choice, or else all of them."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1, cutoff=0.7):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices) or '(none)'}."


def require_extra(package: str, extra: str, purpose: str) -> None:
    if not importlib.util.find_spec(package):
        raise UserError(
            f"{purpose} needs {package}, which is not installed: pip install {package}, "
            f"or in a clone, pip install '.[{extra}]'."
        )


def import_extra(module: str, extra: str, purpose: str) -> Any:
    require_extra(module.partition(".")[0], extra, purpose)
    return importlib.import_module(module)


@contextlib.contextmanager
def hub_errors(problem: str) -> Iterator[None]:
    """Raise any error inside as a `UserError` that opens with `problem`."""
    try:
        yield
    except Exception as error:  # its clients pass on the errors of several libraries, which share no base
        raise UserError(f"{problem} {without_tokens(error)}") from None


def without_tokens(error: Exception) -> str:
    """Return a client's error on one line, with access tokens struck out, since it may quote a header."""
    text = " ".join(str(error).split()) or type(error).__name__
    for secret in filter(None, (os.environ.get(name, "").strip() for name in ("HF_TOKEN", "WANDB_API_KEY"))):
        text = text.replace(secret, "***")
    return re.sub(r"\bhf_[A-Za-z0-9]{20,}|(?<=Bearer )\S+", "***", text)
