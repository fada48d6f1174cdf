"""The run folder: `config.toml`, `metrics.jsonl` and `samples.jsonl`."""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from minirl.config import Config
from minirl.errors import UserError
from minirl.recipe import to_toml

_HEADER = "# The settings of a minirl run. To repeat it, give this file as the recipe, with another --run.dir.\n"
_LOGS = ("metrics.jsonl", "samples.jsonl")
# JSON allows these inside a string, but many readers take them for the end of a line.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"

    def check_unused(self) -> None:
        """Refuses a folder with anything to lose. A run that ended before its first step left nothing."""
        with self._access():
            if (found := self._worth_keeping()) is not None:
                raise UserError(
                    f"run.dir {self.path} already holds {found}, which this run would overwrite. "
                    "Give another --run.dir, or move or delete that folder."
                )

    def create(self, config: Config) -> None:
        with self._access():
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / "config.toml").write_text(_HEADER + to_toml(config), encoding="utf-8")
            for name in _LOGS:
                (self.path / name).write_text("")

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        lines = [json.dumps(_finite(record), ensure_ascii=False).translate(_LINE_BREAKS) + "\n" for record in records]
        with (
            self._access(),
            (self.path / name).open("a", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.writelines(lines)

    @contextlib.contextmanager
    def _access(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot use run.dir {self.path}: {error.strerror}.") from None

    def _worth_keeping(self) -> str | None:
        if os.path.lexists(self.model):
            return "a finished run's model/"
        present = [name for name in ("config.toml", *_LOGS) if (self.path / name).exists()]
        texts = {name: (self.path / name).read_bytes() for name in present[:2]}
        if present and not texts.get("config.toml", b"").startswith(_HEADER.encode()):
            return present[0]
        return "the steps of another run" if b'"step": 1,' in texts.get("metrics.jsonl", b"") else None


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity. They are written as null."""
    if isinstance(value, Mapping):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
