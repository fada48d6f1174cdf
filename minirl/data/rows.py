"""Rows from JSON Lines files. Each remembers where it came from, for the sake of error messages."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirl.errors import UserError
from minirl.files import read_text


@dataclass(frozen=True)
class Row:
    columns: dict[str, Any]
    place: str

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.place}: {problem}")


def read_rows(path: Path) -> Iterator[Row]:
    # Not `splitlines`, which also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        place, rule = f"{path}, line {number}", "JSON Lines has one whole {...} object on each line."
        try:
            columns = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise UserError(f"{place}: not valid JSON ({cause}). {rule}") from None
        if not isinstance(columns, dict):
            raise UserError(f"{place}: not a JSON object. {rule}")
        yield Row(columns, place)
