"""Checkpoints as folders: which there are, whether one is whole, and which to keep.

A checkpoint is written under another name and renamed last, and is renamed again before it is
deleted. So a folder called `step-N` was whole once, and its manifest's checksums say if it still is.
"""

import contextlib
import json
import math
import re
import shutil
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from minirl.base.errors import UserError
from minirl.base.files import flush_to_disk, read_json, unused_name
from minirl.base.progress import progress
from minirl.data.episode import Episode

FORMAT = 1
_MANIFEST, _CARRIED = "manifest.json", "carried.json"
_READ_BYTES = 2**26
_BETTER = {"eval_reward": 1, "eval_teacher_kl": -1, "eval_loss": -1}  # the first that a run has ranks its checkpoints


class Damaged(UserError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Manifest:
    metrics: dict[str, Any]
    """The step's line in `metrics.jsonl`. It also gives every seed, the place in the data and the KL weight."""
    counters: dict[str, int]
    """The optimizers'."""
    prompts_hash: int
    export_dtype: str
    files: dict[str, list[int]]
    """Each other file's size and CRC-32."""
    frozen: dict[str, int] = field(default_factory=dict)
    """A fingerprint of each model that the run reads again from its path, by the name of that setting."""

    @classmethod
    def read(cls, checkpoint: Path) -> "Manifest":
        try:
            content = read_json(checkpoint / _MANIFEST)
        except UserError as error:
            raise Damaged(str(error)) from None
        if isinstance(version := content.pop("format", None), int) and version > FORMAT:
            raise UserError(f"{checkpoint} has format {version}, and this minirl reads {FORMAT}. Upgrade minirl.")
        if content.pop("crc32", None) != _crc(content):
            raise Damaged(f"{checkpoint / _MANIFEST} does not match its checksum.")
        return cls(**content)

    def write(self, checkpoint: Path) -> None:
        content = asdict(self)
        draft = (checkpoint / _MANIFEST).with_suffix(".partial")
        draft.write_text(json.dumps({"format": FORMAT, "crc32": _crc(content), **content}))
        flush_to_disk(draft)
        draft.replace(checkpoint / _MANIFEST)

    def verify(self, checkpoint: Path, names: Iterable[str]) -> None:
        for name in names:
            try:
                found = checksum(checkpoint / name)
            except FileNotFoundError:
                raise Damaged(f"{checkpoint / name} is missing.") from None
            if found != self.files[name]:
                raise Damaged(f"{checkpoint / name} does not match its checksum.")


def write_carried(checkpoint: Path, episodes: Sequence[Episode]) -> None:
    if episodes:
        (checkpoint / _CARRIED).write_text(json.dumps([vars(episode) for episode in episodes]))


def read_carried(checkpoint: Path, manifest: Manifest) -> list[Episode]:
    stored = json.loads((checkpoint / _CARRIED).read_bytes()) if _CARRIED in manifest.files else []
    return [Episode(**fields) for fields in stored]


def _crc(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def checksum(path: Path) -> list[int]:
    size = crc = 0
    with path.open("rb") as file:
        while piece := file.read(_READ_BYTES):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
            progress.tick_save()
    return [size, crc]


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def of(self, step: int) -> Path:
        return self.path / f"step-{step:06}"

    def draft(self, step: int) -> Path:
        return self.of(step).with_suffix(".partial")

    def steps(self) -> list[int]:
        """Newest first."""
        matches = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.path.glob("step-*"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def best_first(self) -> list[int]:
        """The evaluated checkpoints, the newer of equals first."""
        scores = {}
        for step in self.steps():
            with contextlib.suppress(Damaged):
                metrics = Manifest.read(self.of(step)).metrics
                name = next((name for name in _BETTER if metrics.get(name) is not None), None)
                if name and not math.isnan(metrics[name]):
                    scores[step] = _BETTER[name] * metrics[name]
        return sorted(scores, key=lambda step: -scores[step])

    def commit(self, step: int) -> None:
        flush_to_disk(self.draft(step))
        self.draft(step).rename(self.of(step))
        flush_to_disk(self.path)

    def prune(self, keep_last: int, keep_best: int) -> None:
        steps = self.steps()
        for step in set(steps[keep_last:]) - set(self.best_first()[:keep_best] if keep_best else []):
            self.of(step).rename(self.draft(step))
        self.remove_drafts()

    def remove_drafts(self) -> None:
        for draft in self.path.glob("step-*.partial"):
            for file in draft.glob("*.distcp"):  # one by one, since a large file can take seconds
                file.unlink()
                progress.tick_save()
            shutil.rmtree(draft)

    def set_aside(self, step: int) -> Path:
        """Keep a damaged checkpoint for inspection, under a name that no run reads."""
        return self.of(step).rename(unused_name(self.of(step).with_suffix(".damaged")))
