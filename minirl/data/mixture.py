"""The rows of several sources, numbered end to end, and the order in which a run goes through them."""

import bisect
import copy
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from minirl.config import DataConfig
from minirl.data.rows import Row
from minirl.data.tables import Table, open_tables


class Rows:
    """Some or all of the sources' rows. It holds their numbers alone, and reads a row when it is asked for."""

    def __init__(self, sources: Sequence[Sequence[Table]], renames: Sequence[str] = ()) -> None:
        """`renames` are the entries of `data.columns`."""
        self._renames = _columns_by_name(renames)
        self._tables = [table for source in sources for table in source]
        self._table_starts = [0, *itertools.accumulate(map(len, self._tables))]
        self._source_ends = np.cumsum([sum(map(len, source)) for source in sources], dtype=np.int64)
        self.numbers = np.arange(self._table_starts[-1])

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Row]:
        return map(self.read, self.numbers.tolist())

    def read(self, number: int) -> Row:
        table = bisect.bisect(self._table_starts, number) - 1
        row = self._tables[table][int(number) - self._table_starts[table]]
        columns = {name.strip(): value for name, value in row.columns.items()}
        original = Row(columns, row.place)
        present = {name.lower() for name in columns}  # another source may have the column under the new name already
        renamed = {}
        for new, candidates in self._renames.items():
            if found := [old for old in candidates if {old.lower(), old.lower().split(".")[0]} & present]:
                renamed[new] = original.get(next(filter(original.has, found), found[0]))
        return Row(columns | renamed, row.place, bisect.bisect(self._source_ends, number))

    def only(self, numbers: np.ndarray) -> "Rows":
        rows = copy.copy(self)
        rows.numbers = numbers
        return rows

    def by_source(self) -> list[np.ndarray]:
        return np.split(self.numbers, self.numbers.searchsorted(self._source_ends[:-1]))

    def spread(self, count: int) -> np.ndarray:
        """The numbers of about `count` rows, at even distances, and some from every source."""
        sources = self.by_source()
        each = -(-count // len(sources))
        return np.concatenate([own[np.linspace(0, len(own) - 1, min(each, len(own)), dtype=int)] for own in sources])

    def order(self, weights: Sequence[float], seed: int, epoch: int) -> np.ndarray:
        """One pass. With `weights` each source has its share of it, and goes on from where the pass before ended."""
        numbers, generator = self.numbers, np.random.default_rng([seed, epoch])
        if weights:
            shares = len(self) * np.array(weights) / sum(weights)
            chance = generator.uniform(1e-6, 1 - 1e-6)  # to round without bias
            ends, firsts = ((x + chance).astype(int) for x in (shares.cumsum(), epoch * shares))
            parts = []
            for source, (own, count) in enumerate(zip(self.by_source(), np.diff(ends, prepend=0), strict=True)):
                places = firsts[source] + np.arange(count)
                parts.append(np.random.default_rng([seed, source, 3]).permutation(own)[places % max(len(own), 1)])
            numbers = np.concatenate(parts)
        return numbers[generator.permutation(len(numbers))]


def _columns_by_name(entries: Sequence[str]) -> dict[str, list[str]]:
    """Return the columns that NAME=COLUMN entries give for each name. A row takes the first of them that it has."""
    columns: dict[str, list[str]] = {}
    for entry in entries:
        name, _, column = entry.partition("=")
        columns.setdefault(name.strip(), []).append(column.strip())
    return columns


def open_rows(sources: Sequence[str], config: DataConfig, default_split: str = "train") -> Rows:
    return Rows([open_tables(source, default_split) for source in sources], config.columns)


def open_train_and_eval(config: DataConfig) -> tuple[Rows, Rows]:
    """Return the rows of `data.train` and of `data.eval`, once `data.columns` is known to fit them."""
    rows, given = open_rows(config.train, config), open_rows(config.eval, config, default_split="test")
    for new, candidates in _columns_by_name(config.columns).items():
        looked_at = (each.read(number) for each in (rows, given) for number in each.spread(1000))
        if not any(row.has(old) for row in looked_at for old in candidates):
            named = " and ".join(f'"{old}"' for old in candidates)
            raise (rows or given).read(0).lacks(f"data.columns names {named}, and no row was found to have it", new)
    return rows, given
