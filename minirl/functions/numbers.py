"""The numbers that `math` reads without math-verify: $1,234.00, 1/2, 50%, 2 million. They are compared exactly."""

import functools
import re
from fractions import Fraction
from typing import NamedTuple

from minirl.functions.notation import plain_text
from minirl.functions.words import MEASURE, changes_a_number, is_lead_in, is_unit

LONGEST_ANSWER = 1000  # in characters

_DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)"
_DECIMAL = rf"(?:{_DIGITS}(?:\.[0-9]+)?|(?<!\.)\.[0-9]+)(?:[eE][-+]?[0-9]{{1,3}})?(?![0-9])"
_SCALES = {None: 1, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
NUMBER = re.compile(
    rf"(?:(?<![0-9A-Za-z)}}])(?P<minus>-)|(?<![0-9A-Za-z_]))(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>{_DECIMAL}))?"
    rf"(?: (?P<scale>thousand|million|billion|trillion)\b)?(?P<percent> ?%)?"
    rf"(?:(?:{MEASURE})(?:\^\{{?[23]\}}?|[²³]|\b)|m[²³])?"
)
_NAME = re.compile(r"[^\W\d][\w ]*")
_WORKING = re.compile(r"(?:[-+*/^()0-9. %\u00d7\u00f7]|,[0-9]{3}|\\times|\\cdot|\\div)+")


class Number(NamedTuple):
    value: Fraction
    percent: bool

    def equals(self, other: "Number") -> bool:
        """Return whether they are the same. 50% is both 50 and 0.5, since a question may ask for "the percentage"."""
        if self.percent == other.percent:
            return self.value == other.value
        percent, plain = (self, other) if self.percent else (other, self)
        return plain.value in (percent.value, percent.value / 100)


def value_of(match: re.Match[str]) -> Number | None:
    """Return the value of a match of `NUMBER`, or None if it divides by zero."""
    top, bottom = (Fraction((match[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    size = (-1 if match["minus"] else 1) * _SCALES[match["scale"]]
    return Number(size * top / bottom, bool(match["percent"])) if bottom else None


@functools.lru_cache(maxsize=1024)
def as_number(answer: str) -> Number | None:
    """Return the one number that an answer states, or None. Its name or its working may stand before an `=`."""
    if len(answer) > LONGEST_ANSWER:
        return None
    *left_sides, right_side = (side.strip() for side in " ".join(plain_text(answer).split()).split("="))
    number = _lone_number(right_side)
    return number if number and all(_may_equal(side, number) for side in left_sides) else None


def _lone_number(text: str) -> Number | None:
    text = text.rstrip(" .。")
    if wrapped := re.fullmatch(r"\((.*)\)|\*(.*)\*|\"(.*)\"", text):
        text = wrapped[wrapped.lastindex or 0].strip()
    text = re.sub(r"^- ", "-", text.removeprefix("+"))
    if not (match := NUMBER.search(text)):
        return None
    before, after = text[: match.start()], text[match.end() :]
    if before and not is_lead_in(before):
        return None
    if after[:1].isascii() and after[:1].isalpha():  # as in 2m, which is a product
        return None
    is_singular = match[0] == "1" and re.fullmatch(r" [a-z]{3,}", after) and not changes_a_number(after)
    is_rate = after.startswith("/") and len(after) > 3 and is_unit(f"units{after}")
    return value_of(match) if not after or is_singular or is_rate or is_unit(after) else None


def _may_equal(left_side: str, number: Number) -> bool:
    if other := _lone_number(left_side):
        return other.equals(number)
    is_name = _NAME.fullmatch(left_side) and not changes_a_number(left_side)
    return bool(is_name or _WORKING.fullmatch(left_side))
