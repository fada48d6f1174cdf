"""Failures that the user can mend. They print as one message, with no traceback."""

import difflib
import importlib
import signal
from collections.abc import Iterable, Mapping
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


class UserError(Exception):
    """Says what was wrong, where, and what to change."""


class SharedError(UserError):
    """A `UserError` that every rank raises at the same point, so that one can speak for all."""


class Stopped(Exception):
    """One of `STOP_SIGNALS` asked the run to save and stop. The argument is its number."""


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    """A line for each name whose values differ."""
    return "\n".join(
        f"  {name}: {first[name]} and {second.get(name)}" for name in first if first[name] != second.get(name)
    )


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence for someone who typed `word`: the nearest known name, or else all of them."""
    known = list(known)
    if nearest := difflib.get_close_matches(word, known, n=1, cutoff=0.7):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(known) or '(none)'}."


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{purpose} needs {error.name}, which is not installed. It comes with the extra {extra}: "
            f"in a clone, pip install '.[{extra}]', or anywhere, pip install {module.partition('.')[0]}."
        ) from None
