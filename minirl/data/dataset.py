"""The rows of all sources, the order in which a run goes through them, and what they become: prompts, or examples.

A row is rendered and tokenised when it is drawn. A sample is read at the start, to find mistakes early and to size the
plan. Of a small data set, that is every row.
"""

import bisect
import copy
import functools
import itertools
import math
import statistics
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from minirl.config import DataConfig
from minirl.data.columns import ColumnNames
from minirl.data.rows import Row
from minirl.data.tables import Table, open_tables
from minirl.data.text_tables import check_columns
from minirl.data.tokenizer import Tokenizer
from minirl.data.unseen import filled_columns, refuse_media
from minirl.utils.errors import UserError

READ_WHOLE_UP_TO = 10_000  # rows
SAMPLE_ROWS = 1000  # that are read at the start, of a larger data set
_ROWS_AT_A_TIME = 512
_CHARACTERS_AT_A_TIME = 2**22
_HEADROOM = 2  # times the longest row that was read, in a data set of which only a sample was
_MAX_DROPPED_SHARE = 0.01
_COLUMNS_IN_A_NOTE = 8


class Rows:
    """Some or all of the sources' rows, numbered end to end. It holds only their numbers, and reads a row on demand."""

    def __init__(self, sources: Sequence[Sequence[Table]], renames: Sequence[str] = ()) -> None:
        """`renames` are the entries of `data.columns`."""
        self._names = ColumnNames(renames)
        self._tables = [table for source in sources for table in source]
        self._table_starts = [0, *itertools.accumulate(map(len, self._tables))]
        self._source_ends = np.cumsum([sum(map(len, source)) for source in sources], dtype=np.int64)
        self.numbers = np.arange(self._table_starts[-1])

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Row]:
        return map(self.read, self.numbers.tolist())

    def batches(self, size: int) -> Iterator[list[Row]]:
        """Yield the rows in lists of `size`, or of fewer where they are long, so that a list takes little memory."""
        batch: list[Row] = []
        characters = 0
        for row in self:
            batch.append(row)
            characters += len(str(row.columns))
            if len(batch) == size or characters >= _CHARACTERS_AT_A_TIME:
                yield batch
                batch, characters = [], 0
        if batch:
            yield batch

    def read(self, number: int) -> Row:
        """Return a row, with the columns that `data.columns` gives it."""
        return self._names.apply(self.read_original(number))

    def read_original(self, number: int) -> Row:
        """Return a row with only the columns that its source has."""
        table = bisect.bisect(self._table_starts, number) - 1
        row = self._tables[table][int(number) - self._table_starts[table]]
        check_columns(len(row.columns), row.place)
        columns = {name.strip(): value for name, value in row.columns.items()}
        source = bisect.bisect(self._source_ends, number)
        return Row(columns, row.place, source, int(number - (self._source_ends[source - 1] if source else 0)))

    def only(self, numbers: np.ndarray) -> "Rows":
        rows = copy.copy(self)
        rows.numbers = numbers
        return rows

    def by_source(self) -> list[np.ndarray]:
        return np.split(self.numbers, self.numbers.searchsorted(self._source_ends[:-1]))

    def spread(self, count: int) -> np.ndarray:
        """Return the numbers of about `count` rows, at even distances, and some from every source."""
        sources = self.by_source()
        per_source = math.ceil(count / len(sources))
        picks = [rows[np.linspace(0, len(rows) - 1, min(per_source, len(rows)), dtype=int)] for rows in sources]
        return np.concatenate(picks)

    def order(self, weights: Sequence[float], seed: int, epoch: int, shuffle: bool = True) -> np.ndarray:
        """Return an epoch's row numbers. With `weights` each source has its share, and goes on where it left off."""
        generator = np.random.default_rng([seed, epoch])
        numbers = self.numbers
        if weights:
            shares = len(self) * np.array(weights) / sum(weights)
            dither = generator.uniform(1e-6, 1 - 1e-6)  # to round without bias
            counts = np.diff((shares.cumsum() + dither).astype(int), prepend=0)
            starts = (epoch * shares + dither).astype(int)
            parts = []
            for source, rows in enumerate(self.by_source()):
                positions = (starts[source] + np.arange(counts[source])) % max(len(rows), 1)
                in_order = np.random.default_rng([seed, source, 3]).permutation(rows) if shuffle else rows
                parts.append(in_order[positions])
            numbers = np.concatenate(parts)
            if not shuffle:  # the sources take turns, each spread evenly over the epoch
                places = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
                return numbers[places.argsort(kind="stable")]
        return numbers[generator.permutation(len(numbers))] if shuffle else numbers


def open_rows(sources: Sequence[str], config: DataConfig, default_split: str = "train") -> Rows:
    renamed = ColumnNames(config.columns).columns
    return Rows([open_tables(source, default_split, renamed) for source in sources], config.columns)


def open_train_and_eval(config: DataConfig) -> tuple[Rows, Rows]:
    """Return the rows of `data.train` and of `data.eval`, once `data.columns` is known to fit them."""
    train = open_rows(config.train, config)
    held_out = open_rows(config.eval, config, default_split="test")
    ColumnNames(config.columns).check(
        lambda: (rows.read_original(number) for rows in (train, held_out) if rows for number in rows.spread(1000))
    )
    return train, held_out


class _Item(Protocol):
    """What a row becomes: a `Prompt` or an `Example`."""

    @property
    def row(self) -> Row: ...
    @property
    def sequences(self) -> Sequence[np.ndarray]: ...
    @property
    def identity(self) -> object:
        """What may not change on a resume. That is not its ids, because some chat templates write today's date."""


Item = TypeVar("Item", bound=_Item)


class PreparedRow(NamedTuple, Generic[Item]):
    item: Item | None
    """It is None if the row is dropped."""
    note: str = ""
    """What was done to the row, with {} for how many it was done to."""
    too_long: bool = False


class Tally:
    """Counts the rows under each note, and remembers the first of them."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}

    def add(self, row: Row, note: str) -> None:
        if note:
            self._counts[note] += 1
            self._firsts.setdefault(note, row.place)

    def notes(self) -> list[str]:
        return [f"{note.format(count)}, first at {self._firsts[note]}" for note, count in sorted(self._counts.items())]


class Dataset(Generic[Item]):
    """Rows, and the sample of them that was prepared at the start. A subclass says how a row becomes tokens."""

    noun: str
    limit_name: str
    """The field of `DataConfig` that limits the tokens of a sequence."""

    def __init__(
        self, rows: Rows, tokenizer: Tokenizer, config: DataConfig, held_out: bool = False, limit_is_set: bool = True
    ) -> None:
        """Read the sample. Rows that are `held_out` are all used at once, so their sample is all of them."""
        self.tokenizer, self.config = tokenizer, config
        held_out_by = "data.eval" if config.eval else "data.eval_fraction"
        self.setting = held_out_by if held_out else "data.train"
        self.is_whole = held_out or len(rows) <= READ_WHOLE_UP_TO
        self.given_rows = rows
        self._limit_is_set = limit_is_set
        self._weights = () if held_out else config.weights

        self.rows_read = rows if self.is_whole else rows.only(rows.spread(SAMPLE_ROWS))
        self.too_long: list[str] = []  # the places of the rows that were read, and dropped for their length
        self._sample_by_number: dict[int, Item] = {}
        tally = Tally()
        numbers = self.rows_read.numbers.tolist()
        for number, (row, prepared) in zip(numbers, self.prepare_all(self.rows_read), strict=True):
            tally.add(row, prepared.note)
            if prepared.item:
                self._sample_by_number[number] = prepared.item
            if prepared.too_long:
                self.too_long.append(row.place)
        self.sample = list(self._sample_by_number.values())
        self.column_notes = [] if held_out else self._column_notes()
        self.notes = tally.notes() + self.column_notes

        self.rows = rows.only(np.array(list(self._sample_by_number), int)) if self.is_whole else rows
        order = functools.partial(self.rows.order, self._weights, shuffle=config.shuffle)
        self._order = functools.lru_cache(maxsize=2)(order)
        if limit_is_set or self.sample or not self.too_long:  # or else the caller has more to say
            self._refuse_if_empty(rows)

    @property
    def limit(self) -> int:
        return getattr(self.config, self.limit_name)

    def prepare(self, rows: list[Row]) -> list[PreparedRow[Item]]:
        raise NotImplementedError

    def unseen_columns(self, row: Row) -> list[str]:
        """Return the filled columns of a row that the model does not see."""
        return []

    def _column_notes(self) -> list[str]:
        """Return a note that names the unseen columns, if there are any. Of rows with the same columns, one is read."""
        rows = {tuple(filled_columns(item.row)): item.row for item in reversed(self.sample)}
        names = list(dict.fromkeys(name for row in rows.values() for name in self.unseen_columns(row)))
        if len(names) > _COLUMNS_IN_A_NOTE:
            names[_COLUMNS_IN_A_NOTE:] = [f"and {len(names) - _COLUMNS_IN_A_NOTE} more"]
        return [f"columns that the model does not see: {', '.join(names)}"] if names else []

    def prepare_all(self, rows: Rows) -> Iterator[tuple[Row, PreparedRow[Item]]]:
        for batch in rows.batches(_ROWS_AT_A_TIME):
            for row in batch:
                refuse_media(row)
            for row, prepared in zip(batch, self.prepare(batch), strict=True):
                if prepared.item:
                    largest_id = max(ids.max() for ids in prepared.item.sequences)
                    if largest_id >= (size := self.tokenizer.model_vocab_size):
                        raise row.error(f"it has the token id {largest_id}, but the model's vocab_size is {size}.")
                yield row, prepared

    def __len__(self) -> int:
        """Return the number of rows. In a large data set, that includes those that will be dropped."""
        return len(self.rows)

    @property
    def longest(self) -> int:
        """The most tokens that any sequence can have, whether or not it was read at the start."""
        return self.longest_read if self.is_whole else self.limit

    @property
    def longest_read(self) -> int:
        return max((len(ids) for item in self.sample for ids in item.sequences), default=0)

    @property
    def median_read(self) -> int:
        return statistics.median_low(max(map(len, item.sequences)) for item in self.sample)

    def _dropped_as_too_long(self) -> PreparedRow[Item]:
        limit = f"data.{self.limit_name} = {self.limit}" if self._limit_is_set else f"{self.limit} tokens"
        return PreparedRow(None, "dropped {} longer than " + limit, too_long=True)

    def hash(self) -> int:
        texts = (ascii(item.identity).encode() for item in self.sample)
        return functools.reduce(lambda crc, text: zlib.crc32(text, crc), texts, len(self))

    def _items(self, numbers: Sequence[int]) -> list[Item | None]:
        """Return what these rows become, or None for one that is dropped. Those of the sample are ready."""
        unread = [number for number in numbers if number not in self._sample_by_number]
        prepared_rows = self.prepare_all(self.rows.only(np.array(unread, int)))
        items = {number: prepared.item for number, (_, prepared) in zip(unread, prepared_rows, strict=True)}
        return [self._sample_by_number.get(number) or items[number] for number in numbers]

    def _refuse_if_empty(self, rows: Rows) -> None:
        notes = "; ".join(self.notes) or "all are held out"
        remedy = " Shorten them, or raise the limit." if self.too_long else ""
        if rows and not self.sample:
            raise UserError(f"No row of {self.setting} is left: {notes}.{remedy}")
        for source, weight, numbers in zip(self.config.train, self._weights, self.rows.by_source(), strict=False):
            if weight and not len(numbers):
                raise UserError(f"No row of {source} is left for its share in data.weights: {notes}.")


def fit_limit_to_rows(datasets: list[Dataset[Any]], setting: str, reason: str, spare: int = 0) -> None:
    """Where the user has set no limit, lower it from the most that fits, for this `reason`, to what the rows need.

    It leaves `spare` tokens more. Raises `UserError` if a row of `data.eval` did not fit, or over 1% of the others.
    """
    ceiling = datasets[0].limit
    explicit = [data for data in datasets if data.setting == "data.eval"]
    others = [data for data in datasets if data not in explicit]
    for group, share in (explicit, 0.0), (others, _MAX_DROPPED_SHARE):
        too_long = [place for data in group for place in data.too_long]
        rows_read = sum(len(data.rows_read) for data in group)
        none_fits = any(data.too_long and not data.sample for data in group)
        if len(too_long) > share * rows_read or none_fits:
            flag = f"--{setting.replace('_', '-')} {ceiling}"
            remedy = f"Shorten or remove those rows, or give {flag} to go on without what is longer"
            if none_fits:  # without them no row would be left
                remedy = "Shorten those rows"
            raise UserError(
                f"{len(too_long)} of the {rows_read} rows read from {group[0].setting} are longer than {ceiling} "
                f"tokens, first at {too_long[0]}. {reason} {remedy}."
            )
    needed = max(data.longest_read * (1 if data.is_whole else _HEADROOM) for data in datasets)
    limit: dict[str, Any] = {datasets[0].limit_name: min(needed + spare, ceiling)}
    for data in datasets:
        data.config = replace(data.config, **limit)
