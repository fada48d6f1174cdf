"""The run folder: whose it is, and its `config.toml`, `metrics.jsonl` and logs of samples. Rank 0 writes it.

A folder belongs to one set of settings. `model/` is there exactly when the run has finished the
`run.steps` that `config.toml` names.
"""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from minirl.checkpoint.files import CheckpointFolder
from minirl.checkpoint.stored_settings import (
    CONFIG_FILE,
    changes,
    for_checkpoints,
    forbidden_changes,
    has_steps,
    is_a_runs,
    read_stored,
    write_stored,
)
from minirl.config import Config
from minirl.utils.console import say
from minirl.utils.errors import UserError
from minirl.utils.files import disk_errors, flush_to_disk, unused_name

_METRICS = "metrics.jsonl"
_SAMPLES = "samples.jsonl"
_EVAL_SAMPLES = "eval_samples.jsonl"
# A run replaces or cuts these, so it keeps out of any other folder that has one.
_MAIN_NAMES = (CONFIG_FILE, "model", "checkpoints", _METRICS, _SAMPLES, _EVAL_SAMPLES)
_OTHER_FILES = ("schedule.txt", "curves.png", "trace.json", "trace.partial", "wandb-id")
_STARTS = ("model.path", "lora.path")  # a branch may refuse other weights at these
# JSON allows these inside a string, but many readers take them for the end of a line.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")
_STEP = re.compile(rb'\{"step": (\d+)')


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.checkpoints = CheckpointFolder(path / "checkpoints")
        self.curves = path / "curves.png"
        self.trace = path / "trace.json"
        self.settings_copy = ""  # for each checkpoint to hold, once the run has begun
        # Logs are written by a thread: while a checkpoint floods the disk, a small write can wait for seconds.
        self._writer = ThreadPoolExecutor(1)
        self._last_write = self._writer.submit(lambda: None)

    def check(self, config: Config) -> Config | None:
        """Refuse a folder that is not this run's. Return the settings of the run in it, if there is one."""
        with self._access():
            found = [name for name in _MAIN_NAMES if os.path.lexists(self.path / name)]
            found += [self.adapter.name] if config.lora.is_on and os.path.lexists(self.adapter) else []
            found += [name for name in _OTHER_FILES if os.path.isfile(self.path / name)]
            if found and not is_a_runs(self.path):
                raise UserError(
                    f"run.dir {self.path} already holds {found[0]}, which is not a minirl run's. "
                    "Give another --run.dir."
                )
        if not (stored := read_stored(self.path)):
            return None
        if forbidden := forbidden_changes(stored, config):
            lines = "".join(f"  {line}\n" for line in forbidden.values())
            has_other_adapters = any(name.startswith("lora.") for name in forbidden)
            may_be_another_model = bool(changes(stored, config).keys() & _STARTS)
            can_branch = not (has_other_adapters or may_be_another_model) and stored.method.head == config.method.head
            what = "these settings, if its models' files are as they were"  # those are read only later
            raise UserError(
                f"run.dir {self.path} holds a run with other settings, which a resume cannot change:\n{lines}"
                "To resume it, use its settings. To start a new run, give another --run.dir."
                + (self.branch_advice(config, what) if can_branch else "")
            )
        return stored

    def branch_advice(self, config: Config, what: str, *flags: str) -> str:
        """Return a line on how to go on from the newest checkpoint with `what` a resume refuses, if there is one."""
        if not (steps := self.checkpoints.steps()):
            return ""
        words = shlex.join(["--run.resume-from", str(self.checkpoints.of(steps[0])), *flags])
        length = "epochs" if config.run.epochs else "steps"
        longer = f" and a higher --run.{length}" if os.path.exists(self.model) else ""
        return f"\nTo go on from step {steps[0]} with {what}, give another --run.dir{longer}, and: {words}"

    def begin(
        self,
        config: Config,
        choices: dict[str, Any],
        fingerprints: dict[str, str],
        schedule: str,
        step: int,
        finished_at: int | None,
        was_evaluated: bool = False,
    ) -> None:
        """Make the folder that of a run which has done `step` steps, but has yet to log the last one's metrics.

        `finished_at` is the step of the `model/` that is there, if the run had finished and now goes on. Unless the
        last step `was_evaluated` before it was saved, it may be evaluated again.
        """
        checkpoints = self.checkpoints.path
        with self._access():
            starts_again = step == 0 and has_steps(self.path)
            if starts_again and checkpoints.is_dir() and not os.listdir(checkpoints):
                raise UserError(
                    f"The run in {self.path} has taken steps, but {checkpoints} is empty. "
                    f"If it is on another disk, mount that. To start again from step 0, delete {self.path / _METRICS}."
                )
            if finished_at is not None:
                moved = self.model.rename(unused_name(self.path / f"model-step-{finished_at}"))
                say(f"The model of step {finished_at} is now in {moved}")
            if config.lora.is_on and os.path.lexists(self.adapter):
                moved = self.adapter.rename(unused_name(self.path / f"adapter-step-{finished_at or step}"))
                say(f"The earlier adapter is now in {moved}")
            if starts_again:
                say("warning: the earlier run in this folder has no checkpoint to resume, so its steps are done again.")
            write_stored(self.path, config, choices, fingerprints)
            self.settings_copy = for_checkpoints(config, choices, fingerprints)
            (self.path / "schedule.txt").write_text(schedule)
            self._rewind(_METRICS, step - 1)
            self._rewind(_SAMPLES, step)
            if (self.path / _EVAL_SAMPLES).exists():
                self._rewind(_EVAL_SAMPLES, step if was_evaluated else step - 1)

    def log_eval_samples(self, samples: Iterable[Mapping[str, Any]]) -> None:
        self._append(_EVAL_SAMPLES, samples)

    def log_samples(self, samples: Iterable[Mapping[str, Any]]) -> None:
        self._append(_SAMPLES, samples)

    def log_metrics(self, metrics: Mapping[str, Any]) -> None:
        self._append(_METRICS, [metrics])

    def last_metrics(self) -> dict[str, Any]:
        lines = (self.path / _METRICS).read_bytes().splitlines()
        return json.loads(lines[-1]) if lines else {}

    def flush(self) -> None:
        """Wait until all that has been logged is on the disk."""
        self._last_write.result()
        with self._access():
            for name in (_METRICS, _SAMPLES, _EVAL_SAMPLES):
                if (self.path / name).exists():
                    flush_to_disk(self.path / name)

    def close(self) -> None:
        """Wait for the last write, whether or not it works."""
        wait([self._last_write])

    def _append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        lines = list(map(json_line, records))
        earlier = self._last_write

        def write() -> None:
            earlier.result()  # after one failure nothing more is written, so a log has no gap
            with self._access(), (self.path / name).open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(lines)

        if earlier.done():
            earlier.result()
        self._last_write = self._writer.submit(write)

    def _rewind(self, name: str, step: int) -> None:
        """Cut a log off at its first line that is torn, or from after `step`."""
        with (self.path / name).open("a+b") as file:
            file.seek(0)
            end = 0
            for line in file:
                if not line.endswith(b"\n") or ((match := _STEP.match(line)) and int(match[1]) > step):
                    break
                end += len(line)
            file.truncate(end)

    def _access(self) -> contextlib.AbstractContextManager[None]:
        return disk_errors(f"Cannot use run.dir {self.path}")


def json_line(record: Mapping[str, Any]) -> str:
    """Return a record as one line of strict JSON."""
    try:
        text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:  # JSON has no NaN or infinity, so they become null. They are rare, and slow to look for
        text = json.dumps(json.loads(json.dumps(record), parse_constant=lambda name: None), ensure_ascii=False)
    return _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"
