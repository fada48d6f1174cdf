"""The English around a number. Some words leave it as it is ("18 eggs"), and others make it another ("half of 18")."""

import re

_WORD = re.compile(r"[^\W\d_]+(?:['\u2019][a-z]+)?")
MEASURE = (
    "[cdmk]m|[km]g|m[lL]|mph|kph|ft|yd|mi|lbs?|oz|gal|hrs?|min|sec|sq|deg|rad|k?Hz|kWh?|kJ|mol|usd|USD|st|nd|rd|th"
)
_NOUN = re.compile(
    rf"{MEASURE}|[mgshlLCFJNVW]|in|[A-Za-z][a-z]{{2,}}s|[a-z]*(?:feet|foot|inch|meter|metre|mile|gram|men|people|fish)"
    "|children|teeth|mice|geese|sheep|deer|cattle|dice|fruit|candy|pence|yen|yuan|dollar|cent|degree|unit|hour|minute"
    "|left|total|each|[元个個人天米岁次本只件円]|小时|分钟|厘米|千克|美元"
)
_NUMERAL = (
    r"(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|(?:twen|thir|for|fif|six|seven"
    r"|eigh|nine)ty|hundred|thousand|\w+illion|milliard|googol\w*|bn|lakh|crore|dozen|gross|grand|myriad)(?:e?s|ths?)?"
    r"|half|halves|(?:third|fifth|eighth|ninth|twelfth|\w+tieth)s?|pi|tau|infinity"
)
_OPERATION = (
    "plus|minus|negative|negated|squared|cubed|factorial|doubled?|tripled?|quadrupled?|halved|twice|thrice|divided"
    "|multiplied|times itself|raised to|opposite|successor|predecessor|backwards|reversed|inverted|reciprocal|inverse"
    "|power|roots?|sqrt|log|ln|exp|sin|cos|tan|mod|modulo"
)
_BOUND = "than|least|most|over|under|above|below|beyond|exceeds?|exceeding|almost|near(?:ly)?|close to|between|except"
_DOUBT = r"not|no|never|cannot|\w+n['\u2019]t|n?or|n?either|maybe|perhaps|possibly|versus|wrong|incorrect"
_CHANGES = re.compile(rf"\b(?:{_NUMERAL}|{_OPERATION}|{_BOUND}|{_DOUBT}|but|if|less|up to|at best)\b", re.I)
_LEADS_UP = re.compile(
    r"answer|is|it['\u2019]s|equals|so|thus|therefore|exactly|about|approximately|total|rs|usd|答案[是为]", re.I
)

_CHANGED_BY_WHAT_PRECEDES = re.compile(
    rf"(?:\b(?:{_OPERATION}|{_BOUND}|not|never|cannot|\w+n['\u2019]t|nor|half|times|(?:any|every)thing but"
    r"|(?<!add )(?<!adds )(?<!sums )(?<!round )(?<!rounds )(?<!ed )(?<!ing )up to"
    rf"|(?:{_NUMERAL}) (?:or|and|to)|(?:{_NUMERAL}|{_OPERATION}|quarter|square|cube|multiple|factor|power)s? (?:of|by)"
    r"|(?:could|might|may)(?: also)? be)|% of|[大小多少]于|不是|至[少多])(?: be| equal| to){0,3} ?\(?\Z",
    re.I,
)
_CHANGED_BY_WHAT_FOLLOWS = re.compile(
    rf"[ -]?(?:{_NUMERAL}|{_OPERATION}|ish|at (?:least|most|best)|(?:times|point|over|below|to(?: the)?) (?:{_NUMERAL})"
    rf"|(?:more|less) than (?:{_NUMERAL})|to the \w* ?power"
    r"|(?:is|was|would be) (?:not|wrong|incorrect)|isn['\u2019]t)\b"
    rf"|(?: \w+)?[,.?]? \(?(?:or|maybe|perhaps|versus|and (?:a |an )?(?:{_NUMERAL}|quarter|up|more|change))\b"
    r"|[百千万萬亿億或]",
    re.I,
)


def is_unit(text: str) -> bool:
    """Return whether words after a number only say what it counts: "cm", "red apples", "miles per hour"."""
    text = re.sub(r"(?<=[a-z]) ?(?:\^\{?[23]\}?|[²³])", "", text)
    if not re.fullmatch(r"(?:[^\W\d_]|[ /.'\u2019-])+", text) or not text.strip()[:1].isalpha():
        return False
    words = _WORD.findall(text)
    has_variable = any(len(word) == 1 and word != "a" and not _NOUN.fullmatch(word) for word in words)
    is_more_than_a_unit = has_variable or "and" in words or changes_a_number(text)
    return any(map(_NOUN.fullmatch, words[:3])) and not is_more_than_a_unit


def is_lead_in(text: str) -> bool:
    """Return whether words before a number only lead up to it: "Total:", "She has", "The area is"."""
    if not re.fullmatch(r"(?:[^\W\d_]|[ :,'\u2019])+", text) or changes_a_number(text):
        return False
    words = _WORD.findall(text)
    if not words or text.rstrip().endswith(":") or _LEADS_UP.fullmatch(words[-1]) or words[-2:] == ["total", "of"]:
        return True
    is_verb = len(words[-1]) > 2 and words[-1] not in ("and", "times", "from", "after", "before", "past")
    return len(words) > 1 and is_verb


def changes_a_number(text: str) -> bool:
    """Return whether any word is a number, an operation, a bound or a doubt."""
    return bool(_CHANGES.search(text))


def is_qualified(before: str, after: str) -> bool:
    """Return whether the words next to a number in running text make it another, or leave it open."""
    return bool(_CHANGED_BY_WHAT_PRECEDES.search(before[-60:]) or _CHANGED_BY_WHAT_FOLLOWS.match(after))


def is_prose(text: str) -> bool:
    """Return whether a text has three words or more outside its formulas."""
    outside = re.sub(r"\$[^$]*[\\^_][^$]*\$|\\(?:text[a-z]*|mbox|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+", " ", text)
    return len(re.findall(r"(?<![^\s(])(?!(?:and|or|sin|cos|tan|log)\b)[^\W\d_]{2,}(?=[\s,.:]|$)", outside)) >= 3
