"""Finding the final answer in a text, and comparing it with a reference.

Plain numbers are compared exactly, as fractions. Anything else is compared as text, and then by math-verify, if that
is installed. A text that gives several answers has none, or a policy would learn to list its guesses.
"""

import importlib
import importlib.util
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

_DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3}){1,30}(?![0-9])|[0-9]{1,99})"
_DECIMAL = rf"(?:{_DIGITS}(?:\.[0-9]{{1,99}})?|\.[0-9]{{1,99}})(?:[eE][-+]?[0-9]{{1,2}})?(?![0-9])"
_NUMBER = re.compile(
    rf"(?:(?<![\w)])(?P<minus>-)|(?<![0-9A-Za-z_]))(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>{_DECIMAL}))?(?P<percent> ?%)?"
)
_RESPELLINGS = [  # in this order, and each leaves the value as it is
    (r"[\u2212\u2013]", "-"),
    (r"\{,\}|,\\!", ","),
    (r"(?<=[0-9])(?:\\,|[\u00a0\u202f\u2009])(?=[0-9]{3})", ","),
    (r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]{0,200})\}", r" \1 "),
    (r"\\[dt]?frac\s*(?:\{\s*(-?[0-9.,]{1,99})\s*\}|([0-9]))\s*(?:\{\s*([0-9.,]{1,99})\s*\}|([0-9]))", r" \1\2/\3\4 "),
    (r"(?<![\w)])- (?=[0-9.,]{1,99}/)", "-"),
    (r"\\%| ?percent\b", "%"),
    (r"\\?[$€£¥]|\*\*|\\[()\[\]]|\\left|\\right|\^\{?\\circ\}?|°", ""),
    (r"\\[,;! ]|~", " "),
]
_UNIT = r"(?:[^\W\d_]|[\s.,:;!'\"/()*_`。-])*"
_WORDS_AROUND = re.compile(rf"(?:{_UNIT}[\s:(*`])?#(?:[\s.,)*`。]{_UNIT}|[^\W\d_]{{2}}{_UNIT})?")
_LISTING = re.compile(r"(?:[\s,;|&]|\band\b)*|[^.=\n]*\b(?:or|maybe|perhaps|possibly)\b[^.=]*", re.IGNORECASE)
_FORMULA = re.compile(r"(?>\\[a-z]+|[-+*/^!(){}0-9.]|(?<![0-9]) | (?![0-9]))+")  # of numbers alone, and no list
_MARKS = re.compile(r"\\boxed\s*\{|\\[{}]|[{}]")
_LONGEST = 1000  # characters in an answer


class _Number(NamedTuple):
    value: Fraction
    percent: bool

    def equals(self, other: "_Number") -> bool:
        """50% is both 50 and 0.5, since a question often asks for "the percentage"."""
        if self.percent == other.percent:
            return self.value == other.value
        percent, plain = (self, other) if self.percent else (other, self)
        return plain.value in (percent.value, percent.value / 100)


def after_reasoning(text: str) -> str:
    """Empty if the reasoning never ends."""
    rest = text.rpartition("</think>")[2]
    return "" if "<think>" in rest else rest


def is_right(completion: str, reference: str) -> bool:
    wanted, answers = reference_answer(reference), _final_answers(after_reasoning(completion))
    return bool(answers) and all(_same(answer, wanted) for answer in answers)


def reference_answer(reference: str) -> str:
    """A reference may be a bare answer, or a whole solution."""
    if marked := list(_marked(reference)):
        return marked[-1]
    is_prose = len(re.findall(r"(?<![\\\w])[^\W\d_]{2,}", reference)) >= 3 and "\\" not in reference
    return (is_prose and _last_number(reference)) or reference


def is_plain_number(answer: str) -> bool:
    return _as_number(answer) is not None


def has_math_verify() -> bool:
    return importlib.util.find_spec("math_verify") is not None


def _final_answers(text: str) -> list[str]:
    """All that are marked as such, or else the last number, or else the text itself."""
    if marked := list(dict.fromkeys(_marked(text))):
        return marked
    return [(re.search(r"[\\^]", text) is None and _last_number(text)) or _last_formula(text)]


def _marked(text: str) -> Iterator[str]:
    yield from _boxed(text)
    for part in text.split("<answer>")[1:]:
        inner, closed, _ = part.partition("</answer>")
        if closed and not any(_boxed(inner)):
            yield inner
    lines = [line for line in text.splitlines() if line.strip()]
    for number, line in enumerate(lines, 1):
        for rest in re.split("#{4,}", line)[1:]:  # in Markdown it also starts a heading
            rest = rest.partition("</answer>")[0] if rest.strip() or number == len(lines) else lines[number]
            if "\\boxed" not in rest and (number == len(lines) or _NUMBER.fullmatch(_respell(rest).strip(" ."))):
                yield rest


def _boxed(text: str) -> Iterator[str]:
    opened: list[int | None] = []  # for each open brace, where its box starts
    for mark in _MARKS.finditer(text):
        if mark[0] == "}":
            if opened and (start := opened.pop()) is not None and text[start : mark.start()].strip():
                yield text[start : min(mark.start(), start + _LONGEST + 1)]
        elif mark[0].startswith(("{", "\\boxed")):
            opened.append(None if mark[0] == "{" else mark.end())


def _last_formula(text: str) -> str:
    """In LaTeX the last number may be part of something larger, such as a root or a power."""
    plain = _respell(text[-_LONGEST:])
    if (last := _last_match(plain)) and not re.search(r"(?:\^\{?|[a-z}]\{)-?$", plain[: last.start()]):
        return _last_number(text) or text if plain[last.end() :][:1] not in ("^", "\\") else text
    formulas = re.findall(r"\$([^$]+)\$|\\[(\[](.+?)\\[)\]]", text[-_LONGEST:])
    return "".join(formulas[-1]) if formulas else text


def _last_match(text: str) -> re.Match[str] | None:
    return next(reversed(list(_NUMBER.finditer(text))), None)


def _last_number(text: str) -> str:
    """Empty if there is none, or if it closes a list of guesses."""
    text = _respell(text)
    *earlier, last = [None, *_NUMBER.finditer(text)]
    if not last:
        return ""
    for before in reversed(earlier):
        if not before or not _LISTING.fullmatch(text[before.end() : last.start()][-_LONGEST:]):
            break
        if _value(before) != _value(last):
            return ""
        last = before
    return last[0]


def _respell(text: str) -> str:
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text


def _value(match: re.Match[str]) -> _Number | None:
    top, bottom = (Fraction((match[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    return _Number((-top if match["minus"] else top) / bottom, bool(match["percent"])) if bottom else None


def _as_number(answer: str) -> _Number | None:
    """One number, with nothing around it but words, or before it a working that ends in `=`."""
    text = _respell(answer).strip()
    if len(text) > _LONGEST or "#" in text:
        return None
    if not re.search(r",|\b(?:or|and)\b", (parts := text.rpartition("="))[0].replace(",000", "")) or not parts[1]:
        text = parts[2].strip()
    if len(numbers := list(_NUMBER.finditer(text))) != 1:
        return None
    return _value(numbers[0]) if _WORDS_AROUND.fullmatch(_NUMBER.sub("#", text)) else None


def _same(answer: str, wanted: str) -> bool:
    if len(answer) > _LONGEST:
        return False
    ours, theirs = _as_number(answer), _as_number(wanted)
    if ours and theirs:
        return ours.equals(theirs)
    if _squeezed(answer) == _squeezed(wanted):
        return bool(_squeezed(answer))
    if not has_math_verify() or (theirs and not re.fullmatch(_FORMULA, answer.strip())):
        return False  # against a number, only a formula is worth its trouble, and never words or a list
    math_verify = importlib.import_module("math_verify")
    return math_verify.verify(*(math_verify.parse(f"\\boxed{{{x.strip().strip('$')}}}") for x in (wanted, answer)))


def _squeezed(answer: str) -> str:
    return "".join(_respell(answer).replace("dfrac", "frac").replace("tfrac", "frac").split()).rstrip(".")
