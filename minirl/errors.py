"""Failures that the user can mend. They print as one message, with no traceback."""

import difflib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class UserError(Exception):
    """Says what was wrong, where, and what to change."""


class SharedError(UserError):
    """A `UserError` that every rank raises at the same point, so that one can speak for all."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence for someone who typed `word`: the nearest known name, or else all of them."""
    known = list(known)
    if nearest := difflib.get_close_matches(word, known, n=1, cutoff=0.7):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(known) or '(none)'}."


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return content
