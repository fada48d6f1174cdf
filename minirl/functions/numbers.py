"""Numbers as people and models write them: $1,234.00, -\\frac{1}{2}, 50%, 18 cm^2. They are compared exactly."""

import re
from fractions import Fraction
from typing import NamedTuple

_DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3}){1,30}(?![0-9])|[0-9]{1,99})"
_DECIMAL = rf"(?:{_DIGITS}(?:\.[0-9]{{1,99}})?|\.[0-9]{{1,99}})(?:[eE][-+]?[0-9]{{1,2}})?(?![0-9])"
_SCALES = {None: 1, "thousand": 10**3, "million": 10**6, "billion": 10**9}
NUMBER = re.compile(
    rf"(?:(?<![\w)])(?P<minus>-)|(?<![0-9A-Za-z_]))(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>{_DECIMAL}))?"
    r"(?: +(?P<scale>thousand|million|billion)\b)?(?P<percent> ?%)?"
)
_RESPELLINGS = [  # in this order, and each leaves the value as it is
    (r"[\u2212\u2013]", "-"),
    (r"\{,\}|,\\!", ","),
    (r"(?<=[0-9])(?:\\,|[\u00a0\u202f\u2009])(?=[0-9]{3})", ","),
    (r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]{0,200})\}", r" \1 "),
    (r"(?<=[0-9])([cmk]m|[km]g|ml|mph|st|nd|rd|th)\b", r" \1"),
    (r"\b([cmk]?m|in|ft|yd|units) ?(?:\^\{?[23]\}?|[²³])", r"\1"),
    (r"\\[dt]?frac\s*(?:\{\s*(-?[0-9.,]{1,99})\s*\}|([0-9]))\s*(?:\{\s*([0-9.,]{1,99})\s*\}|([0-9]))", r" \1\2/\3\4 "),
    (r"(?<![\w)])- (?=[0-9.,]{1,99}/)", "-"),
    (r"\\%| ?percent\b", "%"),
    (r"\\?[$€£¥]|\*\*|\\[()\[\]]|\\left|\\right|\^\{?\\circ\}?|°", ""),
    (r"\\[,;! ]|~|\.\.\.", " "),
]
# A lone letter is more likely a variable than a unit, but for a few.
_WORD = r"(?!(?:not|minus|negative|sqrt|log|pi|squared)\b)[^\W\d_][\w'\u2019]++"
_UNIT = rf"(?:{_WORD}|[mgshLCFa]\b)"
_SENTENCE = re.compile(rf"[\s*`(]*+(?:{_WORD}[\s:,]++)*+#(?:\s++{_UNIT}(?:/{_UNIT})?)*+[\s.*`)。]*+")
_NAME_OR_WORKING = re.compile(r"[\w\s]+|(?:[-+*/^()0-9.\s\u00d7\u00f7]|,[0-9]{3}|\\times|\\cdot|\\div)+")


class Number(NamedTuple):
    value: Fraction
    percent: bool

    def equals(self, other: "Number") -> bool:
        """50% is both 50 and 0.5, since a question often asks for "the percentage"."""
        if self.percent == other.percent:
            return self.value == other.value
        percent, plain = (self, other) if self.percent else (other, self)
        return plain.value in (percent.value, percent.value / 100)


def respell(text: str) -> str:
    """So that `NUMBER` finds its numbers whole."""
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text


def value_of(match: re.Match[str]) -> Number | None:
    top, bottom = (Fraction((match[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    size = (-1 if match["minus"] else 1) * _SCALES[match["scale"]]
    return Number(size * top / bottom, bool(match["percent"])) if bottom else None


def as_number(answer: str) -> Number | None:
    """One number, with nothing around it but words. Before an `=` may stand its name, or its working."""
    *workings, text = respell(answer).split("=")
    text = re.sub(r"^\s*-\s+", "-", text)
    if "#" in text or len(numbers := list(NUMBER.finditer(text))) != 1:
        return None
    is_listing = any(re.search(r"\b(?:or|and)\b", part) for part in workings[1:])
    is_plain = all(map(_NAME_OR_WORKING.fullmatch, workings)) and _SENTENCE.fullmatch(NUMBER.sub("#", text))
    return value_of(numbers[0]) if is_plain and not is_listing else None
