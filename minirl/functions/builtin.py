"""The rewards that `reward.functions` knows by name. They have the same form as a user's own."""

import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any, NoReturn

from minirl.functions.answers import after_reasoning, is_right
from minirl.text import as_text, from_json


def math(completion: str, answer: Any) -> float | None:
    """1 if the final answer equals the reference, or one of a list of them."""
    return _any_of(answer, lambda reference: is_right(completion, reference))


def exact(completion: str, answer: Any) -> float | None:
    """1 if all that follows the reasoning is the reference, but for space around it."""

    def tidy(text: str) -> str:
        return unicodedata.normalize("NFC", text.strip())

    return _any_of(answer, lambda reference: tidy(after_reasoning(completion)) == tidy(reference))


def valid_json(completion: str, required_keys: Any = None) -> float:
    """1 if all that follows the reasoning is a JSON object or array, maybe in a code fence, and has these keys."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)  # Python reads NaN and Infinity, and JSON has neither

    text, keys = after_reasoning(completion).strip(), from_json(required_keys) or []
    if fenced := re.fullmatch(r"```(?:json)?(.*)```", text, re.DOTALL | re.IGNORECASE):
        text = fenced[1]
    try:
        value = json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return 0.0
    keys = keys if isinstance(keys, list) else [key.strip() for key in str(keys).split(",")]
    return float(all(key in value for key in keys) if isinstance(value, dict) else isinstance(value, list) and not keys)


def think_format(completion: str, prompt_text: str = "") -> float:
    """1 for reasoning in one pair of think tags, and then an answer. The chat template may have opened the pair."""
    text = "<think>" * prompt_text.rstrip().endswith("<think>") + completion.lstrip()
    reasoning, _, answer = text.removeprefix("<think>").partition("</think>")
    has_one_pair = text.startswith("<think>") and text.count("<think>") == text.count("</think>") == 1
    return float(has_one_pair and bool(reasoning.strip() and answer.strip()))


def length_penalty(completion: str, completion_ids: list[int], max_new_tokens: int) -> float:
    """From 0 down to -1 at the limit."""
    return -len(completion_ids) / max_new_tokens


def _any_of(answer: Any, matches: Callable[[str], bool]) -> float | None:
    if answer is None:
        return None
    return float(any(matches(str(as_text(each))) for each in (answer if isinstance(answer, list) else [answer])))


BUILT_IN: dict[str, Callable[..., float | None]] = {
    "math": math,
    "exact": exact,
    "json": valid_json,
    "think_format": think_format,
    "length_penalty": length_penalty,
}
