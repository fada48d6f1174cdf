"""The file that `minirl eval` or `minirl generate` writes, which survives a stop at any point.

Lines gather in the folder FILE.progress, and FILE itself appears only when it is whole. After each round the lines are
flushed, and then a record says how many rows and bytes are done. What lies beyond those bytes is cut at the next start.
"""

import contextlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from minirl.checkpoint.lease import lease
from minirl.checkpoint.run_folder import json_line
from minirl.utils.errors import UserError, differences
from minirl.utils.files import disk_errors, flush_to_disk, read_json, replace_file
from minirl.utils.phases import phase

Line = dict[str, Any]


@dataclass(frozen=True)
class Inputs:
    """All that decides the lines."""

    facts: dict[str, Any]
    """Settings, and hashes of models and code, by name. They are stored, so none may be a secret."""
    hash_rows: Callable[[range, int], int]
    """It carries a running hash on over the rows at these positions."""


@dataclass(frozen=True)
class Record:
    facts: dict[str, Any]
    rows_done: int = 0
    rows_hash: int = 0
    """Only the rows that are done are compared, so that a broken row further on can be mended."""
    size: int = 0
    """The bytes of the lines for those rows."""
    counts: dict[str, int] = field(default_factory=dict)
    final_size: int | None = None
    """The bytes of the finished file."""


class Output:
    """A file of lines that is written round by round, and gets its name only once it is whole."""

    def __init__(self, path: Path, inputs: Inputs) -> None:
        self.path, self._inputs = path, inputs
        self.folder = Path(f"{path}.progress")
        self.lines_so_far, self._record_file = self.folder / "lines.jsonl", self.folder / "record.json"
        self.record = Record(json.loads(json.dumps(inputs.facts)))
        self.is_finished = False

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other commands out, and take up any work that is there. If no row gets done, nothing is left."""
        if os.path.lexists(self.path) and not self._record_file.exists():
            raise self._exists()
        with contextlib.ExitStack() as stack:
            with self._writing():
                self.folder.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(lease(self.folder))
                except UserError:
                    raise UserError(f"Another command is writing {self.path}. Give another --output.") from None
                self._take_up()
            try:
                yield
            finally:
                if not self.record.rows_done:
                    shutil.rmtree(self.folder, ignore_errors=True)

    def _take_up(self) -> None:
        stored = self._stored_record()
        if os.path.lexists(self.path):
            if not stored or not self.path.is_file() or stored.final_size != self.path.stat().st_size:
                raise self._exists()
            self._refuse_other_inputs(stored, f"{self.path} already exists", "Give another --output, or remove it.")
            self.record, self.is_finished = stored, True
            return
        if stored and self.lines_so_far.exists():  # without the lines, it is of a finished file that has been removed
            remedy = f"To start anew, give another --output, or remove {self.folder}."
            if self.lines_so_far.stat().st_size < stored.size:
                raise UserError(f"{self.lines_so_far} has lost lines. {remedy}")
            if stored.size:
                self._refuse_other_inputs(stored, f"{self.path} was begun", f"To go on, put those back. {remedy}")
            if stored.size or not self._changes_since(stored):
                self.record = stored
        self._save(self.record)
        self.lines_so_far.touch()
        os.truncate(self.lines_so_far, self.record.size)

    def _stored_record(self) -> Record | None:
        try:
            return Record(**read_json(self._record_file)) if self._record_file.exists() else None
        except (TypeError, UserError):
            if os.path.lexists(self.path):  # removing the folder would not free the name
                raise self._exists() from None
            raise UserError(f"{self._record_file} is broken. Give another --output, or remove {self.folder}.") from None

    def _changes_since(self, stored: Record) -> str:
        """Return a line for each input that is not what it was."""
        facts = self.record.facts
        if lines := differences(dict.fromkeys(facts) | stored.facts, facts):
            return lines
        if self._inputs.hash_rows(range(stored.rows_done), 0) != stored.rows_hash:
            return f"  the first {stored.rows_done} rows have changed"
        return ""

    def _refuse_other_inputs(self, stored: Record, state: str, remedy: str) -> None:
        if lines := self._changes_since(stored):
            raise UserError(f"{state}, from other inputs. Then and now:\n{lines}\n{remedy}")

    def append(self, rows: range, lines: Iterable[Line], counts: Mapping[str, int]) -> None:
        """Add the lines for the next rows, and count those rows as done."""
        record = self.record
        totals = Counter(record.counts)
        totals.update(counts)
        with self._writing():
            size = _append_lines(self.lines_so_far, lines)
            rows_hash = self._inputs.hash_rows(rows, record.rows_hash)
            self._save(replace(record, rows_done=rows.stop, rows_hash=rows_hash, size=size, counts=dict(totals)))

    def read(self) -> Iterator[Line]:
        path = self.path if self.is_finished else self.lines_so_far
        with phase("report") as reading, disk_errors(f"Cannot read {path}"), path.open("rb") as file:
            for text in file:
                yield json.loads(text)
                reading.tick()

    def finish(self, lines: Iterable[Line] | None = None) -> None:
        """Put the file in its place, with the lines so far, or else with these."""
        with self._writing():
            whole = self.lines_so_far
            if lines is not None:
                whole = self.folder / "final.jsonl"
                whole.unlink(missing_ok=True)
                _append_lines(whole, lines)
            self._save(replace(self.record, final_size=whole.stat().st_size))
            if os.path.lexists(self.path):
                raise UserError(f"{self.path} has appeared meanwhile. Move it away, and give the same command again.")
            whole.rename(self.path)
            self.is_finished = True
            self.lines_so_far.unlink(missing_ok=True)

    def discard(self) -> None:
        """Give up the lines so far, so that they do not stand in the way of the next try."""
        self.record = Record(self.record.facts)

    def _save(self, record: Record) -> None:
        replace_file(self._record_file, json.dumps(asdict(record), indent=1))
        self.record = record

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return disk_errors(f"Cannot write {self.path}")

    def _exists(self) -> UserError:
        return UserError(f"{self.path} already exists. Give another --output.")


def _append_lines(path: Path, lines: Iterable[Line]) -> int:
    """Write the lines through to the disk, and return the file's size."""
    with phase("report") as writing, path.open("ab") as file:
        for line in lines:
            file.write(json_line(line).encode(errors="backslashreplace"))
            writing.tick()
    flush_to_disk(path)
    return path.stat().st_size
