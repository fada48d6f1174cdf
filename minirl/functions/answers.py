r"""Finds the final answers in a text.

An answer is marked by `\boxed{}`, `<answer>` tags, `####` or `Answer:`. Failing that, it follows "the answer is", or it
is the last number. Every answer that a text gives is returned, so that a policy gains nothing by listing guesses.
"""

import re
from collections.abc import Iterator

from minirl.functions.notation import plain_text
from minirl.functions.numbers import LONGEST_ANSWER, NUMBER, as_number, value_of
from minirl.functions.words import is_prose, is_qualified

_BRACES = re.compile(r"\\(?:boxed|fbox)\s*\{|\\[{}]|[{}]")
_PLACEHOLDER = re.compile(r"(?:[\s?_.{}<>\[\]]|\\[_a-z]*(?:dots|square|underline)|\\_|your|final|answer|here)*", re.I)
_ANSWER_LABEL = re.compile(r"(?:^|(?<=[.!] ))[ \t#*>_]{0,9}(?:(?:the )?final )?answer[*_ ]{0,3}[:\uff1a]", re.I | re.M)
_ANSWER_IS = re.compile(r"\banswer is\b(?:\.\.\.|:)?|答案[是为][:\uff1a]?", re.I)
_END_OF_STATEMENT = re.compile(r"(?<!\.[a-z])(?<!\.)[.。](?:\s|$)|\n|,? (?:because|since|which)\b")
_MATH_SPAN = re.compile(r"\$\$?([^$]+)\$\$?|\\[(\[](.+?)\\[)\]]", re.S)

_OPERAND = r"(?:[0-9)}]|\b[a-z])"
_FORMULA_BEFORE = re.compile(
    rf"(?:[\^{{√/+\u00d7÷<≤≥≠±]|(?:[!<>]|\\not)=|(?<![-=>a-z])>|{_OPERAND} ?\*|\S ?-|[a-z]\(|[0-9]:(?! )|[0-9] x"
    r"|\\(?!approx|[Rr]ightarrow|implies|therefore)[a-z]+) ?\(?\Z"
)
_FORMULA_AFTER = re.compile(
    r"[A-Za-z_}]|\)?[\^²³]| ?(?:[π√+±½¼¾]|\\(?!end)[a-z]|[-*/] ?[a-z]\b|[b-fi-knp-rt-z]\b)|\([a-z]|, ?[a-z\\]+[)\]]"
)
# What may stand between two guesses. With only a comma, the second has to end its sentence.
_OR = r",? \(?(?:or,? (?:maybe|perhaps|possibly)|maybe|perhaps|possibly) | \(?or "
_CHOICE = re.compile(rf"(?: \w+)?(?:{_OR})|[.?] (?:Or|Maybe|Perhaps)\b[a-z ,']*|[,;|&]?")
_COMMA = re.compile(r"(?P<unit> (?!and\b)\w+)?(?:[,;|&]|,? and|, or|) +")
_GUESS_AFTER_BOX = re.compile(rf" ?(?:{_OR}|, or |[.?] Or (?:maybe |perhaps )?)(\S+?)[.,)]*(?:\s*$|\n|(?<=\.) )")
_GUESS_BEFORE_BOX = re.compile(rf"(?:^|\n|\b(?:is|be|[Ee]ither) |: )(\S+)(?:{_OR}) ?$")


def opens_reasoning(prompt_text: str) -> bool:
    """Return whether the prompt ends with `<think>`, as DeepSeek-R1's template does."""
    return prompt_text.rstrip().endswith("<think>")


def after_reasoning(completion: str, prompt_text: str) -> str:
    """Return what follows `</think>`. That is nothing if the reasoning never ends."""
    _, closed, rest = completion.rpartition("</think>")
    is_open = "<think>" in rest or (opens_reasoning(prompt_text) and not closed)
    return "" if is_open else rest


def final_answers(text: str, *, cut_off: bool, numeric: bool) -> list[str]:
    """Return the answers that a completion gives. In one that was cut off, only marked answers count.

    `numeric` says that a number is asked for, so that a sentence or an equation stands for its last number.
    """
    labelled = [_statement(part)[0] for part in _ANSWER_LABEL.split(text)[1:]]
    if marked := _enclosed(text):
        after_marks = re.split(r"\\boxed|</answer>|####", text)[-1]
        others = [*labelled, *_guesses_beside_box(text), *(answer for answer, _ in _stated(after_marks))]
        answers = [*marked, *filter(as_number, others)]
    elif (last := _last_label(text, cut_off=cut_off, numeric=numeric)) is not None:
        answers = [*filter(_is_bare, labelled), last]
    else:
        answers = [] if cut_off else _unmarked(text, numeric)
    return list(dict.fromkeys(answers))


def reference_answers(reference: str) -> list[str]:
    """Return the answers in a reference, which is a bare answer or a whole solution. All of them have to be given."""
    if marked := _enclosed(reference):
        last_line = next((line for line in reversed(reference.splitlines()) if marked[-1] in line), "")
        return list(dict.fromkeys([*_boxed(last_line), marked[-1]]))
    if last := _last_label(reference, cut_off=False, numeric=True):
        return [last]
    is_solution = is_prose(reference[-LONGEST_ANSWER:]) and not as_number(reference)
    last = _unmarked(reference, numeric=True)[-1] if is_solution else ""
    return [last or reference]


def _enclosed(text: str) -> list[str]:
    """Return what stands in boxes, in tags and after `####`."""
    return [*_boxed(text), *_tagged(text), *_after_hashes(text)]


def _boxed(text: str) -> Iterator[str]:
    for start, end in _boxes(text):
        content = text[start : min(end, start + LONGEST_ANSWER + 1)]
        is_box_around_box = re.fullmatch(r"\s*\\boxed\{[^{}]*\}\s*", content)
        if not (is_box_around_box or _is_blank(content)):
            yield content
    yield from re.findall(r"\\boxed ([0-9A-Za-z]+)\$", text)


def _boxes(text: str) -> Iterator[tuple[int, int]]:
    """Yield where the content of each box starts and ends."""
    opened: list[int | None] = []  # for each open brace, where its box starts
    for brace in _BRACES.finditer(text):
        if brace[0] == "}":
            if opened and (start := opened.pop()) is not None:
                yield start, brace.start()
        elif brace[0] not in (r"\{", r"\}"):
            opened.append(None if brace[0] == "{" else brace.end())


def _guesses_beside_box(text: str) -> list[str]:
    r"""Return the 17 of "\boxed{18} or 17" and of "17 or \boxed{18}", for the last box."""
    if not (boxes := list(_boxes(text))):
        return []
    start, end = boxes[-1]
    before = plain_text(text[max(0, start - 80) : start].rpartition("\\")[0])
    after = plain_text(text[end + 1 : end + 80])
    return [guess[1] for guess in (_GUESS_BEFORE_BOX.search(before), _GUESS_AFTER_BOX.match(after)) if guess]


def _tagged(text: str) -> Iterator[str]:
    for part in text.split("<answer>")[1:]:
        inner, closed, _ = part.partition("</answer>")
        if closed and not _is_blank(inner) and not _enclosed(inner):
            yield inner


def _after_hashes(text: str) -> Iterator[str]:
    """Yield what follows `####`. In Markdown that also starts a heading, so before the last line it takes a number."""
    lines = [line for line in text.splitlines() if line.strip()]
    for number, line in enumerate(lines, 1):
        is_last = number == len(lines)
        for rest in re.split("#{4,}", line)[1:]:
            rest = rest.partition("</answer>")[0] if rest.strip() or is_last else lines[number]
            is_number = as_number(rest) and NUMBER.match(plain_text(rest).strip())
            if "\\boxed" not in rest and (is_last or is_number):
                yield rest


def _is_blank(answer: str) -> bool:
    """Return whether this is a gap to fill in, as a question or an instruction shows it."""
    return len(answer) <= LONGEST_ANSWER and bool(_PLACEHOLDER.fullmatch(plain_text(answer)))


def _last_label(text: str, *, cut_off: bool, numeric: bool) -> str | None:
    """Return what follows the last `Answer:`. Return None if there is no such label, or it only opens the working."""
    *earlier, part = _ANSWER_LABEL.split(text)
    if not earlier:
        return None
    answer, rest = _statement(part)
    if _is_taken_back(rest):
        return ""
    if _is_bare(answer):
        return answer
    goes_on = cut_off or re.search("[0-9]", rest)
    if goes_on or _is_blank(answer):
        return None
    if as_number(answer) or not is_prose(answer):
        return answer
    return _unmarked(answer, numeric)[-1]


def _is_bare(statement: str) -> bool:
    """Return whether a statement can only be an answer, and not the first step towards one."""
    is_calculation = "=" in re.sub(r"^\W*[a-z] ?=", "", statement)
    return not (is_prose(statement) or is_calculation or statement.endswith(":") or _is_blank(statement))


def _stated(text: str) -> Iterator[tuple[str, str]]:
    """Yield the statement that follows each "answer is", and the text from there to the next."""
    return map(_statement, _ANSWER_IS.split(text)[1:])


def _statement(text: str) -> tuple[str, str]:
    """Split a text after its first formula on lines of its own, or else after its first sentence or line."""
    text = re.sub(r"^[*_]*\s+", "", text)
    if text.startswith(("$$", "\\[")) and (formula := _MATH_SPAN.match(text[:LONGEST_ANSWER])):
        return formula[0], text[formula.end() :]
    end = _END_OF_STATEMENT.search(text, 0, LONGEST_ANSWER + 1)
    if not end:
        return text[: LONGEST_ANSWER + 1].strip(), ""
    return text[: end.start()].strip(), text[end.start() :]


def _is_taken_back(rest: str) -> bool:
    """Return whether the text after a statement goes on with another guess."""
    return bool(re.match(r"\W*(?:or|maybe|perhaps)\b", rest[:40], re.I))


def _unmarked(text: str, numeric: bool) -> list[str]:
    """Return the numbers and choices that follow "the answer is", and then the last answer."""
    stated = list(_stated(text))
    definite = [answer for answer, _ in stated if as_number(answer) or re.fullmatch(r"\W*[A-J]\W*", answer)]
    if stated:
        answer, rest = stated[-1]
        if _is_taken_back(rest):
            return [""]
        is_explained = re.match(r",? (?:because|since|which)\b", rest)
        if is_explained or not numeric or not re.search("[0-9]", rest):
            text = answer
    return [*definite, _last_value(text, numeric)]


def _last_value(text: str, numeric: bool) -> str:
    """Return the last number or formula of a text, or else the text. Return nothing if the words around it hedge."""
    end = text[-LONGEST_ANSWER:].partition(" ")[2] if len(text) > LONGEST_ANSWER else text
    formula = _last_formula(end)
    plain = plain_text(end)
    numbers = list(NUMBER.finditer(plain))
    if not numbers or (not numeric and (formula or not is_prose(end))):
        return formula or text
    last = numbers[-1]
    before, after = plain[: last.start()], plain[last.end() :]
    if is_qualified(before, after):
        return ""
    if _FORMULA_BEFORE.search(before[-20:]) or _FORMULA_AFTER.match(after) or _ends_in_a_list(plain, numbers):
        return formula or text
    is_result = before.rstrip().endswith(("=", r"\approx"))
    return formula if formula and re.search("[0-9]", formula) and not is_result else last[0]


def _last_formula(text: str) -> str | None:
    """Return the last formula between LaTeX's delimiters, if no number follows it and it is not one of several."""
    if not (spans := list(_MATH_SPAN.finditer(text))):
        return None
    last = spans[-1]
    before, after = text[: last.start()], text[last.end() :]
    is_listed = len(spans) > 1 and re.fullmatch(r"\W*(?:and|or\b.*)?\W*", text[spans[-2].end() : last.start()])
    if is_listed or is_qualified(before, after) or re.search("[0-9]", after) or as_number(last[0]):
        return None
    return last[0]


def _ends_in_a_list(text: str, numbers: list[re.Match[str]]) -> bool:
    """Return whether the last number closes a list of others: in a line, as a range, or in sentences that are alike."""
    unnumbered = re.sub(r"(?m)^ ?[0-9]+[.)] ", "", text)
    sentences = [part.strip(" .?") for part in re.split(r"\n|[.?] ", unnumbered) if part.strip()][-2:]
    forms = [NUMBER.sub("\0", sentence) for sentence in sentences]
    if len(set(sentences)) == 2 and forms[0] == forms[1] and forms[0].count("\0") == 1:
        return True
    *earlier, last = numbers
    after = re.match(r"(?P<unit> \w+)?\s*(?P<end>[.!\n)\]]|$)?", text[last.end() :])
    assert after
    for count, before in enumerate(reversed(earlier)):
        gap = text[before.end() : last.start()]
        if name := re.search(r"\b[a-z] ?= ?\Z", text[: before.start()]):  # as in x = 17 or x = 18
            gap = gap.removesuffix(name[0])
        comma = _COMMA.fullmatch(gap)
        is_listed = comma and comma["unit"] in (None, after["unit"]) and (count or after["end"] is not None)
        is_range = gap == " to " and not text[: before.start()].endswith("from ")
        if not (is_listed or is_range or _CHOICE.fullmatch(gap)):
            return False
        if value_of(before) != value_of(last):
            return True
        last = before
    return False
