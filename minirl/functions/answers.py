"""Finding the final answer in a text, and comparing it with a reference.

Plain numbers are compared exactly. Anything else is compared as text, and then by math-verify, if that is installed.
A text that gives several answers has none, or a policy would learn to list its guesses.
"""

import importlib
import importlib.util
import re
from collections.abc import Iterator

from minirl.functions.numbers import NUMBER, as_number, respell, value_of

_LONGEST = 1000  # characters in an answer, and in the end of a text that is searched for an unmarked one
_BRACES = re.compile(r"\\boxed\s*\{|\\[{}]|[{}]")
_FORMULA = re.compile(r"(?>\\(?!text)[a-z]+|[-+*/^!(){}0-9.]|(?<![0-9]) | (?![0-9]))+")  # of numbers, and no list
_INSIDE_A_FORMULA = re.compile(r"(?:\^\{?|[a-z}]\{|√|sqrt\()-?#|#(?:\^|\\[a-z]|[A-Za-zπ√])")
# What may stand between two guesses. With only a comma, the second has to end its sentence.
_CHOICE = re.compile(r"(?: \w+)? (?:or|or maybe|or perhaps) |, or (?:maybe|perhaps) |,? (?:maybe|perhaps) |[,;|&]?")
_COMMA = re.compile(r"(?P<unit> (?!and\b)\w+)?(?:[,;|&]|,? and|, or|) +")


def after_reasoning(text: str) -> str:
    """Empty if the reasoning never ends."""
    rest = text.rpartition("</think>")[2]
    return "" if "<think>" in rest else rest


def is_right(completion: str, reference: str) -> bool:
    text, wanted = after_reasoning(completion), reference_answers(reference)
    answers = list(dict.fromkeys(_marked(text))) or [_unmarked(text)]
    if not all(any(_same(answer, each) for each in wanted) for answer in answers):
        return False
    return len(wanted) == 1 or all(any(_same(answer, each) for answer in answers) for each in wanted)


def reference_answers(reference: str) -> list[str]:
    """A reference may be a bare answer, or a whole solution. That may end with several, which all have to be given."""
    if marked := list(_marked(reference)):
        last_line = next((line for line in reversed(reference.splitlines()) if marked[-1] in line), "")
        return list(dict.fromkeys([*_boxed(last_line), marked[-1]]))
    is_prose = len(re.findall(r"(?<![\\\w])[^\W\d_]{2,}", reference)) >= 3 and "\\" not in reference
    return [_unmarked(reference) if is_prose else reference]


def has_math_verify() -> bool:
    return importlib.util.find_spec("math_verify") is not None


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
            is_number = len(rest) <= _LONGEST and NUMBER.match(respell(rest).strip()) and as_number(rest)
            if "\\boxed" not in rest and (number == len(lines) or is_number):
                yield rest


def _boxed(text: str) -> Iterator[str]:
    opened: list[int | None] = []  # for each open brace, where its box starts
    for brace in _BRACES.finditer(text):
        if brace[0] == "}":
            if opened and (start := opened.pop()) is not None and text[start : brace.start()].strip():
                yield text[start : min(brace.start(), start + _LONGEST + 1)]
        elif brace[0].startswith(("{", "\\boxed")):
            opened.append(None if brace[0] == "{" else brace.end())


def _unmarked(text: str) -> str:
    """The last number, or the formula that it is part of, or else the text itself."""
    end = text[-_LONGEST:].partition(" ")[2] if len(text) > _LONGEST else text
    if not (numbers := list(NUMBER.finditer(plain := respell(end)))):
        return text
    last = numbers[-1]
    if _INSIDE_A_FORMULA.search(f"{plain[: last.start()][-8:]}#{plain[last.end() :][:2]}"):
        formulas = re.findall(r"\$([^$]+)\$|\\[(\[](.+?)\\[)\]]", end)
        return "".join(formulas[-1]) if formulas else text
    return "" if _ends_in_a_list(plain, numbers) else last[0]


def _ends_in_a_list(text: str, numbers: list[re.Match[str]]) -> bool:
    """Of different numbers: within a line, as a range, or on lines that are otherwise alike."""
    lines = [re.sub(r"^\s*[0-9]+[.)] ", "", line).strip() for line in text.splitlines() if line.strip()][-2:]
    forms = [NUMBER.sub("\0", line) for line in lines]
    if len(set(lines)) == 2 and forms[0] == forms[1] and forms[0].count("\0") == 1:
        return True
    *earlier, last = numbers
    after = re.match(r"(?P<unit> \w+)?\s*(?P<end>[.!\n]|$)?", text[last.end() :])
    assert after
    for count, before in enumerate(reversed(earlier)):
        gap, first, second = text[before.end() : last.start()], value_of(before), value_of(last)
        comma = _COMMA.fullmatch(gap)
        listed = comma and comma["unit"] in (None, after["unit"]) and (count or after["end"] is not None)
        if not (listed or _CHOICE.fullmatch(gap) or (gap == "-" and first and second and first < second)):
            return False
        if first != second:
            return True
        last = before
    return False


def _same(answer: str, wanted: str) -> bool:
    if max(len(answer), len(wanted)) > _LONGEST:
        return False
    ours, theirs = as_number(answer), as_number(wanted)
    if ours and theirs:
        return ours.equals(theirs)
    said, right = _squeezed(answer), _squeezed(wanted)
    if said == right or any(re.fullmatch(r"[^\W\d_]*|.*[ap]\.?m", text) for text in (said, right)):  # or no formula
        return bool(said) and said.casefold() == right.casefold()
    if not has_math_verify() or (theirs and not _FORMULA.fullmatch(answer.strip())):
        return False
    math_verify = importlib.import_module("math_verify")
    parsed = (math_verify.parse(f"\\boxed{{{text.strip().strip('$')}}}") for text in (wanted, answer))
    return math_verify.verify(*parsed, float_rounding=30, numeric_precision=100)


def _squeezed(answer: str) -> str:
    return "".join(respell(answer).replace("dfrac", "frac").replace("tfrac", "frac").split()).rstrip(".")
