"""The values of `reward.arguments` are where users put a judge's key, so they are kept out of all that others can read.

Where settings are listed, the values are left out. Text from a user's function, such as a traceback that quotes a URL,
has them struck out.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from minirl.base.text import digest, json_pairs, pairs

SETTING = "reward.arguments"
_HIDDEN = "***"
_LEAST_CHARACTERS = 6  # a shorter value is no key, and striking it would garble ordinary text


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings by dotted name, with only the names of the arguments. An entry with no name may be all key."""
    entries = tuple(f"{entry.partition('=')[0]}={_HIDDEN}" if "=" in entry else _HIDDEN for entry in settings[SETTING])
    return {**settings, SETTING: entries}


def comparable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings by dotted name, with a short hash for the arguments, so that ranks can show how theirs differ."""
    return {**settings, SETTING: f"values with the hash {digest(settings[SETTING])}"}


class Secrets:
    def __init__(self, entries: Iterable[str]) -> None:
        """`entries` are those of `reward.arguments`."""
        entries = list(entries)
        self.names = set(pairs(entries))
        texts = {*pairs(entries).values(), *_texts_in(json_pairs(entries))}
        spellings = {form for text in texts if len(text) >= _LEAST_CHARACTERS for form in _spellings(text)}
        longest_first = sorted(spellings, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first))) if spellings else None

    def strike(self, value: Any) -> Any:
        """Return a text, or lists and dicts of texts, with every secret replaced."""
        if not self._pattern:
            return value
        if isinstance(value, str):
            return self._pattern.sub(_HIDDEN, value)
        if isinstance(value, dict):
            return {self.strike(key): self.strike(inner) for key, inner in value.items()}
        return list(map(self.strike, value)) if isinstance(value, list) else value


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
        yield from re.findall(r"(?:\b(?:Bearer|Basic) |[?&][\w-]+=|://[^/:@]*:)([^\s&@]+)", value)  # in a header or URL
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(inner)


def _spellings(text: str) -> set[str]:
    """Return a text as it stands, and as it is escaped by Python, in JSON and in a URL."""
    raw = text.encode(errors="replace")
    return {text, repr(text)[1:-1], json.dumps(text)[1:-1], quote(raw), quote_plus(raw)}
