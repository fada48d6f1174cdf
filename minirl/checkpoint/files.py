"""Checkpoints as folders: which there are, whether one is whole, and which to keep.

A checkpoint is written under another name and renamed last, and is renamed again before it is
deleted. So a folder called `step-N` was whole once, and its manifest's checksums say if it still is.
"""

import contextlib
import json
import math
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from minirl.checkpoint.origin import SETTINGS_FILE
from minirl.model.adapter import ADAPTER_CONFIG, NOTES_FILE
from minirl.model.description import description_files
from minirl.model.layout import NAMES_FILE
from minirl.model.weight_files import UNTRAINED_FILE
from minirl.utils.errors import UserError
from minirl.utils.files import disk_errors, flush_to_disk, unused_name
from minirl.watchdog.progress import progress

FORMAT = 2
_MANIFEST_FILE = "manifest.json"
STATE_FILE = "state.pt"
ROUTE_FILES = "routes-*.safetensors"
FORMAT_1_ROLLOUTS_FILE = "carried.json"
_OUR_FILES = (
    *(_MANIFEST_FILE, "manifest.partial", STATE_FILE, SETTINGS_FILE, FORMAT_1_ROLLOUTS_FILE),
    *(".metadata", ".metadata.tmp", ADAPTER_CONFIG, NOTES_FILE, NAMES_FILE, UNTRAINED_FILE),
)
_READ_BYTES = 2**26
# The first of these metrics that a run has ranks its checkpoints. The sign makes higher better.
_MERIT_SIGNS = {"eval_reward": 1, "eval_teacher_kl": -1, "eval_loss": -1}


class Damaged(UserError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Provenance:
    """What gave a checkpoint's KL and rewards, but is not in it. `fingerprints.py` works it out and checks it."""

    frozen: dict[str, int]
    """A fingerprint of each model that the run reads again from its path, by the name of that setting."""
    reward_hash: str
    """A hash of the code and the settings that gave the rewards. It is empty if that is not known."""
    reward_version: int
    """How often that hash has changed in the run. Only evaluations of one version can be compared."""


@dataclass(frozen=True)
class Manifest(Provenance):
    """A checkpoint's `manifest.json`, which also holds the format and a checksum of its own."""

    metrics: dict[str, Any]
    """The step's line in `metrics.jsonl`. It ranks the checkpoint, and a resume logs it again."""
    counters: dict[str, int]
    """The optimizers' counts of updates and skips, and their loss scales."""
    export_dtype: str
    files: dict[str, list[int]]
    """Each other file's size and CRC-32."""
    dithered: bool = True
    """Whether the policy that the run sampled had its 16-bit weights rounded with dither, or else to the nearest."""
    prompts_hash: int | None = None
    """Format 1 knew its training rows by this alone. Later formats have fingerprints instead."""

    @property
    def step(self) -> int:
        return self.metrics["step"]

    @classmethod
    def read(cls, checkpoint: Path) -> "Manifest":
        """Raise `Damaged` if the file is missing or wrong, and a plain `UserError` if the disk cannot give it."""
        path = checkpoint / _MANIFEST_FILE
        with _reading(path):
            stored = path.read_bytes()
        try:
            content = dict(json.loads(stored))
        except (ValueError, TypeError):
            raise Damaged(f"{path} is not a JSON object.") from None
        version = content.pop("format", None)
        if isinstance(version, int) and version > FORMAT:
            raise UserError(f"{checkpoint} has format {version}, and this minirl reads {FORMAT}. Upgrade minirl.")
        if content.pop("crc32", None) != _crc(content):
            raise Damaged(f"{path} does not match its checksum.")
        if version == 1:
            content = _from_format_1(content)
        return cls(**content)

    def write(self, checkpoint: Path) -> None:
        content = asdict(self)
        draft = (checkpoint / _MANIFEST_FILE).with_suffix(".partial")
        draft.write_text(json.dumps({"format": FORMAT, "crc32": _crc(content), **content}))
        flush_to_disk(draft)
        draft.replace(checkpoint / _MANIFEST_FILE)

    def verify(self, checkpoint: Path, names: Iterable[str]) -> None:
        """Raise `Damaged` if any of these files is not as it was written."""
        for name in names:
            with _reading(checkpoint / name):
                found = checksum(checkpoint / name)
            if found != self.files[name]:
                raise Damaged(f"{checkpoint / name} does not match its checksum.")

    def is_sound(self, later_counters: Mapping[str, int]) -> bool:
        """Return whether these weights have given a finite gradient, as they have if an update has followed."""
        updates = {name: count for name, count in later_counters.items() if name in ("updates", "critic_updates")}
        return all(count == 0 or self.counters[name] < count for name, count in updates.items())


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate a manifest of format 1. Its run did not record which code gave its rewards, and did not dither."""
    return content | {"reward_hash": "", "reward_version": 0, "dithered": False}


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Tell a file that is missing from one that cannot be reached now, as behind a link to an unmounted disk."""
    with disk_errors(f"Cannot read {path}"):
        try:
            yield
        except FileNotFoundError:
            if path.is_symlink() or not path.parent.exists():
                raise
            raise Damaged(f"{path} is missing.") from None


def merit(metrics: Mapping[str, Any]) -> float:
    """Return a step's evaluation as a number that is higher for a better model, or -inf if it has none."""
    # An evaluation in which every episode failed reads 0, which would beat all negative rewards.
    if metrics.get("eval_reward") == 0 and metrics.get("eval_reward_failures"):
        return -sys.float_info.max
    name = next((name for name in _MERIT_SIGNS if metrics.get(name) is not None), None)
    return _MERIT_SIGNS[name] * metrics[name] if name and math.isfinite(metrics[name]) else -math.inf


def _crc(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def checksum(path: Path) -> list[int]:
    """Return a file's size and CRC-32."""
    size = crc = 0
    with path.open("rb") as file:
        while piece := file.read(_READ_BYTES):
            size += len(piece)
            crc = zlib.crc32(piece, crc)
            progress.tick_save()
    return [size, crc]


class CheckpointFolder:
    """A run's `checkpoints/`, which has a folder for each step that was saved."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def of(self, step: int) -> Path:
        return self.path / f"step-{step:06}"

    def draft(self, step: int) -> Path:
        return self.of(step).with_suffix(".partial")

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, newest first."""
        matches = (re.fullmatch(r"step-(\d{6,})", name) for name in self._names())
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def manifests(self) -> dict[int, Manifest]:
        """Return the manifests that are whole, by step, newest first."""
        found = {}
        for step in self.steps():
            with contextlib.suppress(Damaged):
                found[step] = Manifest.read(self.of(step))
        return found

    def best_first(self) -> list[int]:
        """Return the steps that were evaluated under the latest rewards, best first and the newer of equals first."""
        return next(iter(self._rankings()), [])

    def _rankings(self) -> list[list[int]]:
        """Rank the evaluated steps under each version of the rewards, from the latest version to the first."""
        merits: dict[int, dict[int, float]] = {}
        for step, manifest in self.manifests().items():
            if (value := merit(manifest.metrics)) > -math.inf:
                merits.setdefault(manifest.reward_version, {})[step] = value
        return [sorted(by_step, key=by_step.__getitem__, reverse=True) for by_step in merits.values()]

    def _names(self) -> list[str]:
        """List the folder. One that cannot be listed, or a link that leads nowhere, is an error and not empty."""
        with disk_errors(f"Cannot list the checkpoints in {self.path}"):
            try:
                return os.listdir(self.path)
            except (FileNotFoundError, NotADirectoryError):
                if os.path.lexists(self.path):
                    raise
                return []

    def commit(self, step: int) -> None:
        flush_to_disk(self.draft(step))
        self.draft(step).rename(self.of(step))
        flush_to_disk(self.path)

    def prune(self, keep_last: int, keep_best: int, counters: Mapping[str, int] | None = None) -> None:
        """Delete all but the newest and the best. Given the present `counters`, also keep the newest sound one."""
        steps = self.steps()
        kept = set(steps[:keep_last]) | {step for ranking in self._rankings() for step in ranking[:keep_best]}
        if counters is not None:
            sound = [step for step, manifest in self.manifests().items() if manifest.is_sound(counters)]
            kept |= set(sound[:1])
        for step in steps:
            if step not in kept and not self.of(step).is_symlink():  # only a user makes a link
                self.of(step).rename(self.draft(step))
        self.remove_drafts()

    def remove_drafts(self) -> None:
        """Delete minirl's files from each draft. If a user has put others there, the folder stays, renamed."""
        for draft in (self.path / name for name in self._names() if re.fullmatch(r"step-\d{6,}\.partial", name)):
            ours = {draft / name for name in (*_OUR_FILES, *description_files(draft))}
            ours |= {*draft.glob("*.distcp"), *draft.glob(ROUTE_FILES)}
            subfolders = {parent for file in ours for parent in file.parents if draft in parent.parents}
            for file in ours:  # one by one, since a large file can take seconds
                file.unlink(missing_ok=True)
                progress.tick_save()
            for subfolder in sorted(subfolders, reverse=True):
                if not any(subfolder.iterdir()):
                    subfolder.rmdir()
            if any(draft.iterdir()):
                draft.rename(unused_name(draft.with_suffix(".other-files")))
            else:
                draft.rmdir()

    def set_aside(self, step: int, reason: str) -> Path:
        """Keep a checkpoint for inspection, under a name that ends with the reason and that no run reads."""
        return self.of(step).rename(unused_name(self.of(step).with_suffix(f".{reason}")))
