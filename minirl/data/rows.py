"""Rows from JSON Lines files. Each remembers where it came from, for the sake of error messages."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minirl.errors import UserError
from minirl.files import read_text


@dataclass(frozen=True)
class Row:
    columns: dict[str, Any]
    place: str

    def has(self, column: str) -> bool:
        """Tables fill a column that a row lacks with null."""
        return self.columns.get(column) is not None

    def text(self, column: str) -> str:
        """Empty if the row lacks it."""
        if not isinstance(value := self.columns[column] if self.has(column) else "", str):
            raise self.error(f'"{column}" is {value!r:.60}, but must be text.')
        return value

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


def read_files(files: Sequence[str]) -> list[Row]:
    rows: list[Row] = []
    for file in files:
        if not (found := list(read_rows(Path(file)))):
            raise UserError(f"{file} has no rows.")
        rows += found
    return rows


def hold_out(rows: list[Row], fraction: float, seed: int) -> tuple[list[Row], list[Row]]:
    """The rows to train on, and the others. Any fraction above 0 holds out at least one."""
    count = max(1, round(fraction * len(rows))) if fraction else 0
    if count >= len(rows):
        raise UserError(f"data.eval_fraction = {fraction} leaves none of the {len(rows)} rows to train on.")
    held = set(np.random.default_rng([seed, 0, 2]).choice(len(rows), count, replace=False).tolist())
    return [row for n, row in enumerate(rows) if n not in held], [rows[n] for n in sorted(held)]


@functools.lru_cache(maxsize=2)  # a step can span the end of a pass
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
