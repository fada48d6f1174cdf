"""Saves checkpoints in the background, and restores them. `__init__.py` lists what is in one.

A save begins at the end of a step. Weights and Adam's state do not change until the next update, so
they are copied to the host during the next step, and written while training goes on. Moments that
live on the host have no room for a copy. They are written from where they are, and the next update waits.
"""

import contextlib
import math
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from minirl.checkpoint import tensor_files
from minirl.checkpoint.files import CheckpointFolder, Damaged, Manifest, Provenance, checksum
from minirl.checkpoint.origin import SETTINGS_FILE
from minirl.checkpoint.route_files import with_routes, write_routes
from minirl.checkpoint.run_folder import RunFolder
from minirl.checkpoint.state import read_state, write_state
from minirl.config import Config
from minirl.engine.optimizer import Optimizer
from minirl.engine.ranks import Ranks
from minirl.model.description import Description
from minirl.utils.console import say
from minirl.utils.deadline import BackgroundThread
from minirl.utils.errors import SharedError, UserError
from minirl.utils.files import disk_errors, flush_to_disk
from minirl.utils.phases import phase
from minirl.watchdog.progress import progress

_State = TypeVar("_State")


def newest_whole(folder: CheckpointFolder, ranks: Ranks) -> Manifest | None:
    """Return the manifest of the newest checkpoint that is not damaged, and set any newer ones aside."""
    steps = []
    with ranks.together():
        if ranks.is_rank0:
            steps = folder.steps()
            folder.manifests()  # every save reads them all, so one that cannot be read must stop the run now
    damage: dict[int, str] = {}
    for step in ranks.all_gather(steps)[0]:
        manifest, problem = verified(folder.of(step), ranks)
        if manifest:
            ranks.on_rank0(_set_damaged_aside, folder, damage, step)
            return manifest
        damage[step] = problem
    if damage:
        raise SharedError(
            f"Every checkpoint is damaged. {' '.join(damage.values())} To start anew, give another --run.dir."
        )
    return None


def verified(checkpoint: Path, ranks: Ranks) -> tuple[Manifest | None, str]:
    """Return a checkpoint's manifest if it is whole, or else what is damaged. The ranks share its files to check."""
    problem = ""
    with ranks.together():
        try:
            manifest = Manifest.read(checkpoint)
            manifest.verify(checkpoint, list(manifest.files)[ranks.rank :: ranks.world_size])
        except Damaged as error:
            problem = str(error)
    problems = list(filter(None, ranks.all_gather(problem)))
    return (None, problems[0]) if problems else (manifest, "")


def _set_damaged_aside(folder: CheckpointFolder, damage: dict[int, str], whole_step: int) -> None:
    with disk_errors(f"Cannot change {folder.path}"):
        for step, problem in damage.items():
            say(f"warning: {problem} That damaged checkpoint is now {folder.set_aside(step, 'damaged').name}.")
            say(f"warning: falling back to the checkpoint of step {whole_step}.")


class Checkpoints:
    """Every rank has one of these, and all call its methods at the same points."""

    def __init__(
        self,
        config: Config,
        run_folder: RunFolder,
        optimizers: Sequence[Optimizer],
        description: Description,
        provenance: Provenance,
        ranks: Ranks,
    ) -> None:
        self._config = config
        self._run_folder = run_folder
        self._folder = run_folder.checkpoints
        self._optimizers = optimizers
        self._description = description
        self._provenance = provenance
        self._ranks = ranks
        self._saves = config.run.keep_checkpoints > 0 and not config.run.trial_steps
        self._saved_at = time.monotonic()
        # All saves share a thread. Each new one could get another of malloc's arenas, which keeps what was freed in it.
        self._writer = BackgroundThread()
        self._writing: Future[None] = Future()
        self._writing.set_result(None)
        self._restored: Manifest | None = None
        self._newest_step: int | None = None  # the last that was restored or handed to `save`

    def restore(self, manifest: Manifest, initial: _State) -> _State:
        """Load the weights and the optimizers, and return the loop's state, of the same class as `initial`."""
        self._restored = manifest
        self._newest_step = manifest.step
        for optimizer in self._optimizers:
            optimizer.set_counters(manifest.counters)
        path = self._folder.of(manifest.step)
        with self._ranks.together(), disk_errors(f"Cannot read {path}"):
            tensor_files.read_into(self._tensors(), path)
            state = read_state(path, manifest, initial, self._config, self._provenance.reward_version)
            state = type(state)(**with_routes(vars(state), path, manifest, self._ranks))
        return state

    def is_overdue(self) -> bool:
        """Return whether `run.save_minutes` have passed since the last save, by this rank's clock."""
        return 0 < self._config.run.save_minutes <= (time.monotonic() - self._saved_at) / 60

    def save(self, metrics: dict[str, Any], state: Any, is_stopping: bool = False) -> None:
        """Start to save the state after the step that `metrics` describe, unless that is done.

        Weights can have diverged without showing it yet, so an older checkpoint stays until an update proves a
        newer one sound. No update follows a run's last save, so that is trusted if nothing speaks against it.
        """
        if not self._saves:
            return
        if metrics["step"] == self._newest_step:
            self._add_evaluation_to_restored(metrics)
            return
        self.finish()
        self._newest_step = progress.saving = metrics["step"]
        self._saved_at = time.monotonic()
        if self._ranks.device.type == "cuda":
            torch.cuda.synchronize(self._ranks.device)  # the copy runs on another stream
        for optimizer in self._optimizers:
            optimizer.may_change.clear()
        manifest = Manifest(
            **vars(self._provenance),
            metrics=dict(metrics),
            counters=self._counters(),
            export_dtype=str(self._description.dtype).removeprefix("torch."),
            files={},
        )
        is_last = is_stopping or manifest.step == self._config.run.steps
        is_skipping = any(count for name, count in manifest.counters.items() if name.endswith("skipped_in_a_row"))
        trusted = is_last and not is_skipping and math.isfinite(metrics.get("eval_loss") or 0)
        self._writing = self._writer.submit(lambda: self._write_watched(manifest, state, trusted))

    def save_before_leaving(self, metrics: dict[str, Any], state: Any, is_healthy: bool) -> None:
        """Save and wait. A run that `is_healthy` leaves for a signal, and any other for an error."""
        if not self._saves:
            return
        if self._ranks.is_rank0:
            say(f"Stopping after a checkpoint of step {metrics['step']}.")
        self.save(metrics, state, is_healthy)
        self.finish()
        if self._ranks.is_rank0:
            say("Saved. The same command resumes from there.")

    def set_diverged_aside(self) -> None:
        """Rename the checkpoints whose weights never gave a finite gradient, so that a resume starts before them."""
        if not self._saves:
            return
        self.finish()
        with self._ranks.together(), disk_errors(f"Cannot change {self._folder.path}"):
            if self._ranks.is_rank0:
                self._set_aside_unsound()

    def _set_aside_unsound(self) -> None:
        manifests = self._folder.manifests()
        sound = [step for step, manifest in manifests.items() if manifest.is_sound(self._counters())]
        kept = -1
        if sound:
            kept = sound[0]
        elif self._restored:  # the one that this run started from stays, since the cause may be a new setting
            kept = self._restored.step
        for step in manifests:
            if step > kept:
                say(f"The checkpoint of step {step} is now {self._folder.set_aside(step, 'diverged').name}.")
        if sound:
            what = "settings that a resume cannot change, such as loss.kl_coef"
            advice = self._run_folder.branch_advice(self._config, what)
            say(f"The last sound checkpoint is that of step {kept}. A resume starts from there.{advice}")
        elif self._config.run.resume_from and not (self._restored and "seconds" in self._restored.metrics):
            # A branch's first checkpoint follows no step of its own. If that were deleted, it would be made again.
            say("No gradient was finite in this branch. Give an earlier --run.resume-from, and another --run.dir.")
        elif self._restored:
            say(f"No gradient was finite after step {kept}. If no setting mends that, give another --run.dir.")

    def best_step(self) -> int | None:
        """Return the step of the best checkpoint, if the run keeps one."""
        return next(iter(self._folder.best_first()), None) if self._config.run.keep_best else None

    def check(self) -> None:
        """Raise what a finished save raised. Ranks hear of it at different times, so call inside `together`."""
        if self._writing.done():
            self._writing.result()

    def finish(self) -> None:
        """Wait for the save under way."""
        with phase("save"), self._ranks.together():
            self._writing.result()

    def _counters(self) -> dict[str, int]:
        return {name: count for optimizer in self._optimizers for name, count in optimizer.counters().items()}

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for optimizer in self._optimizers for name, tensor in optimizer.tensors().items()}

    def _add_evaluation_to_restored(self, metrics: dict[str, Any]) -> None:
        """Complete a checkpoint that a stop saved in the middle of an evaluation, so that it can count as the best."""
        restored = self._restored
        if not self._ranks.is_rank0 or not restored or restored.step != metrics["step"]:
            return
        if restored.metrics.keys() != metrics.keys():
            evaluated = replace(restored, **vars(self._provenance), metrics=dict(metrics))
            with contextlib.suppress(OSError):  # the old manifest stays, and the next save reports the disk
                evaluated.write(self._folder.of(restored.step))

    def _write_watched(self, manifest: Manifest, state: Any, trusted: bool) -> None:
        """Write the checkpoint, and tell the watchdog how that ended."""
        try:
            self._write(manifest, state, trusted, self._ranks.for_saving())
        except SharedError:
            progress.saving = None
            raise
        except BaseException:
            progress.save_error = traceback.format_exc()  # the other ranks' saves wait for this one
            raise
        progress.saving = None

    def _write(self, manifest: Manifest, state: Any, trusted: bool, ranks: Ranks) -> None:
        """Write a draft and rename it. Rank 0 writes the small files and the manifest, and each rank its tensors."""
        folder, step, run = self._folder, manifest.step, self._config.run
        draft = folder.draft(step)
        checksums: dict[str, list[int]] = {}  # of this rank's files

        @contextlib.contextmanager
        def together() -> Iterator[None]:
            with ranks.together(), disk_errors(f"Cannot save the checkpoint of step {step} in {folder.path}"):
                yield

        in_place = {name: x for optimizer in self._optimizers for name, x in optimizer.tensors_on_host().items()}
        to_copy = {name: tensor for name, tensor in self._tensors().items() if name not in in_place}
        try:
            with contextlib.ExitStack() as reading:  # until it closes, the optimizers wait
                for optimizer in self._optimizers:
                    reading.callback(optimizer.may_change.set)
                tensors = tensor_files.copy_to_host(to_copy, ranks.device) | in_place
                if not in_place:
                    reading.close()
                with together():
                    if ranks.is_rank0:
                        folder.remove_drafts()
                        # The checkpoint before this one may have proved sound by now.
                        folder.prune(run.keep_checkpoints, run.keep_best, manifest.counters)
                        self._description.write(draft)
                        self._description.layout.write(draft)
                        (draft / SETTINGS_FILE).write_text(self._run_folder.settings_copy, "utf-8")
                        write_state(draft, state, private=bool(self._config.reward.arguments))
                        for path in draft.rglob("*"):
                            flush_to_disk(path)
                            if path.is_file():
                                checksums[str(path.relative_to(draft))] = checksum(path)
                with together():
                    checksums |= tensor_files.write(tensors, draft, ranks)
                    checksums |= write_routes(draft, state, ranks.rank)
            files = {name: value for part in ranks.all_gather(checksums) for name, value in part.items()}
            with together():
                if ranks.is_rank0:
                    replace(manifest, files=files).write(draft)
                    self._run_folder.flush()  # so that no crash leaves a checkpoint ahead of the logs
                    folder.commit(step)
                    folder.prune(run.keep_checkpoints, run.keep_best, None if trusted else manifest.counters)
        except SharedError:
            if ranks.is_rank0:
                with contextlib.suppress(OSError, UserError):
                    folder.remove_drafts()  # if the disk is full, this makes room
                    folder.path.rmdir()  # if it is empty, since an empty one is taken for a disk that is not mounted
            raise
