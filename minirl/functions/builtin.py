"""The rewards that `reward.functions` knows by name. They have the same form as a user's own."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from minirl.base.text import as_text, from_json
from minirl.functions.answers import after_reasoning, has_math_verify, is_right, reference_answers
from minirl.functions.numbers import as_number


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


def doubts_about_math(answers: Mapping[str, Any]) -> Iterator[str]:
    """Given each row's answer, by its place."""
    texts = {place: reference_answers(answer)[-1] for place, answer in answers.items() if isinstance(answer, str)}
    symbolic = {place: text.strip() for place, text in texts.items() if not as_number(text[:1000])}
    if commas := [place for place, text in symbolic.items() if re.fullmatch(r"-?[0-9.]+,[0-9]+", text)]:
        yield (
            f"{commas[0]}: math reads the answer {symbolic[commas[0]]} as a list of two numbers, and {len(commas) - 1} "
            "more like it. If that comma is a decimal point, write it as one."
        )
    if symbolic and not has_math_verify():
        yield (
            f"{len(symbolic)} answers are not plain numbers, first at {next(iter(symbolic))}, and math compares them "
            "only as text. To compare them as mathematics, pip install math-verify."
        )


def _any_of(answer: Any, matches: Callable[[str], bool]) -> float | None:
    if answer is None:
        return None
    if isinstance(listed := from_json(answer), list) and listed and all(isinstance(each, str) for each in listed):
        answer = listed  # from a table's cell. [1, 2] stays text, since it may be an interval
    return float(any(matches(str(as_text(each))) for each in (answer if isinstance(answer, list) else [answer])))


BUILT_IN: dict[str, Callable[..., float | None]] = {
    "math": math,
    "exact": exact,
    "json": valid_json,
    "think_format": think_format,
    "length_penalty": length_penalty,
}
