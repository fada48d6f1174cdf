"""What every run does around its steps: resume, measure, evaluate, log, save, stop and export."""

import contextlib
import gc
import shlex
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from minirl.algorithms import Role
from minirl.checkpoint.checkpoints import Checkpoints
from minirl.checkpoint.state import storable
from minirl.engine.export import export, gather_to_rank0
from minirl.engine.learner import Learner
from minirl.engine.ranks import Ranks
from minirl.model.lora_export import LoraExport
from minirl.prepare import Job
from minirl.report import plans
from minirl.report.hub import upload
from minirl.report.reporter import Metrics, Reporter
from minirl.report.speed import Speed, traced
from minirl.report.summary import largest_waste
from minirl.utils import memory
from minirl.utils.console import say
from minirl.utils.errors import Diverged, SharedError, Stopped
from minirl.utils.phases import computing, phase, watched_by
from minirl.watchdog.progress import progress

_COLLECT_GARBAGE_EVERY = 100  # steps
_State = TypeVar("_State")


class Run:
    """A loop calls `restore` once, takes its steps from `steps`, and ends each with `finish_step`.

    A checkpoint holds the weights and optimizers of the models that learn, and the loop's state after a finished step.
    """

    def __init__(
        self, job: Job[Any], ranks: Ranks, learners: Mapping[Role, Learner], counts: Sequence[Counter[str]]
    ) -> None:
        """`counts` are those in which the models and the sampler add up their work."""
        self._job, self._ranks, self._policy = job, ranks, learners["policy"].model
        self._optimizers = [learner.optimizer for learner in learners.values()]
        self.reporter = Reporter(job.folder, job.config, ranks.is_rank0)
        self._speed = Speed(ranks.device, job.plan.torch_dtype, counts)
        self._checkpoints = Checkpoints(
            job.config, job.folder, self._optimizers, job.description, job.provenance, ranks
        )
        writes_adapter = job.description.adapter and ranks.is_rank0
        self._lora_export = LoraExport(job.sources["policy"], job.description) if writes_adapter else None
        self._tracing = contextlib.ExitStack()
        # As of the last finished step:
        self._state: Any = None
        self._metrics: Metrics = {"step": job.branch.step if job.branch else 0}
        if job.resumed:
            self._metrics = dict(job.resumed.metrics)
        self._updates: list[int] = []
        self._first_step = self._metrics["step"] + 1

    def restore(self, initial: _State) -> _State:
        """Return the state to start from. On a resume that is the checkpoint's, whose weights are loaded too."""
        job, self._state = self._job, initial
        if job.resumed:
            with phase("restoring", probe=computing()):
                self._state = self._checkpoints.restore(job.resumed, initial)
        elif job.branch:
            with phase("restoring", probe=computing()):
                self._state = job.branch.restore(self._optimizers, initial, self._ranks)
        self._updates = self._count_updates()
        return self._state

    @contextlib.contextmanager
    def steps(self, evaluate: Callable[[int], Metrics]) -> Iterator[Iterator[int]]:
        """Give the steps that remain, and export the model after the last.

        A signal, or a `UserError` that all ranks share, saves the last finished step if no update has followed it.
        Any other exception is one rank's alone, so it ends the job with no new checkpoint.
        """
        job, checkpoints, self._evaluate = self._job, self._checkpoints, evaluate
        with (
            self.reporter.logging(self._metrics["step"]),
            progress.catching_stop_signals(may_stop=self._can_be_saved),
            memory.no_full_collections(),
            watched_by(self._speed.clock),
        ):
            try:
                self._evaluate_log_and_save(save_is_overdue=False)
                with self._tracing, contextlib.closing(self._begin_steps()) as steps:
                    yield steps
            except Stopped:
                checkpoints.save_before_leaving(self._metrics, self._state, is_healthy=True)
                raise
            except Diverged:
                with contextlib.suppress(SharedError):  # the first error is the one to show
                    checkpoints.set_diverged_aside()
                raise
            except SharedError:
                if self._metrics["step"] and self._can_be_saved():
                    with contextlib.suppress(SharedError):  # the first error is the one to show
                        checkpoints.save_before_leaving(self._metrics, self._state, is_healthy=False)
                raise
            checkpoints.finish()
            if not job.config.run.trial_steps:
                self._export()
        with phase("finish"):
            self._ranks.on_rank0(self._say_last_words)

    def finish_step(self, state: Any, metrics: Metrics) -> None:
        """Take the state as the one to save from now on, log the metrics, and evaluate and save if those are due."""
        step = self._metrics["step"] + 1
        # A number from torch or NumPy is logged as Python's.
        metrics = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in metrics.items()}
        self._state, self._metrics = state, {"step": step} | metrics
        self._updates = self._count_updates()
        if step % _COLLECT_GARBAGE_EVERY == 0:
            gc.collect()
        save_is_overdue = self._measure()
        self._tracing.close()
        self._evaluate_log_and_save(save_is_overdue)

    def _begin_steps(self) -> Generator[int, None, None]:
        run, done = self._job.config.run, self._metrics["step"]
        with phase("steps", total=run.steps, done=done) as steps:
            for step in range(done + 1, run.steps + 1):
                progress.step = step
                if step == run.trace_step and self._ranks.is_rank0 and not run.trial_steps:
                    self._tracing.enter_context(traced(self._job.folder.trace, self._ranks.device, self.reporter.notes))
                self._speed.start()
                yield step
                steps.tick()

    def _count_updates(self) -> list[int]:
        return [optimizer.updates_attempted for optimizer in self._optimizers]

    def _can_be_saved(self) -> bool:
        """From a step's first update to its end, the weights are no finished step's. A stop then waits for that end."""
        return self._count_updates() == self._updates

    def _measure(self) -> bool:
        """Add the ranks' mean speed and their worst memory to the metrics. Return whether any finds a save overdue."""
        local = self._speed.stop(), memory.usage(self._ranks.device), self._checkpoints.is_overdue()
        with phase("measure"):
            readings, usages, overdue = zip(*self._ranks.all_gather(local), strict=True)
        metrics = self._metrics
        tokens = metrics.get("completion_tokens") or metrics["tokens"]
        metrics |= self._speed.metrics(readings, tokens, traced=metrics["step"] == self._job.config.run.trace_step)
        metrics |= {name: max(usage[name] for usage in usages) for name in usages[0]}
        return any(overdue)

    def _evaluate_log_and_save(self, save_is_overdue: bool) -> None:
        run, metrics = self._job.config.run, self._metrics
        step = progress.step = metrics["step"]

        def is_due(every: int) -> bool:
            return step == run.steps or (every > 0 and step % every == 0)

        is_start = list(metrics) == ["step"]  # step 0, or that of a branch, which then needs the first run no longer
        was_evaluated = "eval_reward" in metrics or "eval_loss" in metrics  # as in a step that was resumed
        evaluates = bool(self._job.held_out) and (is_start or is_due(run.eval_every)) and not was_evaluated
        if evaluates:
            with phase("evaluation"):
                metrics |= {f"eval_{name}": value for name, value in self._evaluate(step).items()}
        with phase("report"), self._ranks.together():
            self.reporter.log_step(metrics)
            self._checkpoints.check()
            if step == self._first_step:
                storable(self._state)  # so that a field which cannot be saved costs one step, and not all until a save
        if step and (is_start or is_due(run.save_every) or save_is_overdue or (run.keep_best and evaluates)):
            self._checkpoints.save(metrics, self._state)

    def _export(self) -> None:
        job, ranks = self._job, self._ranks
        if not job.description.adapter:
            export(self._policy.module, job.folder.model, job.description, ranks)
            return
        with phase("export"):
            tensors = gather_to_rank0(self._policy.trainable_parameters(), ranks)
            with ranks.together():
                if self._lora_export:
                    self._lora_export.write_both(job.folder.path, tensors, ranks.device)

    def _say_last_words(self) -> None:
        job, metrics = self._job, self._metrics
        if job.config.run.trial_steps:
            used = f"{metrics['peak_gib']:.1f} GiB, with {metrics['allocator_retries']} allocator retries"
            say(f"The trial passed. Planned: {plans.peak(job.setup, job.plan)}. Used: {used}.")
            if "decode_batch" in metrics:
                say(f"On average, {metrics['decode_batch']:.1f} sequences decoded at once.")
            return
        if partial_rollouts := getattr(self._state, "partial_rollouts", None):
            left = len(set(partial_rollouts.groups))
            say(f"warning: run.steps was lowered, which has left {left} groups untrained in the checkpoint.")
        if self.reporter.gradient_norms and not any(self.reporter.gradient_norms):
            say("warning: every gradient was 0, so these steps taught the model nothing. The notes above say why.")
        elif totals := self._speed.totals():
            capacity = job.functions.rewards.capacity_settings if job.functions else ""
            say(largest_waste(totals, job.setup, job.plan, capacity))
        self.reporter.draw_curves()
        if job.description.adapter:
            say(f"The adapter is in {job.folder.adapter}")
        say(f"The trained model is in {job.folder.model}")
        if job.config.run.hub_repo:
            upload(job.config, job.folder)
        if (best := self._checkpoints.best_step()) not in (None, metrics["step"]):
            command = f"minirl export {shlex.quote(str(job.folder.path))} --step best"
            say(f"The checkpoint of step {best} did better on the held-out rows. To get it: {command}")
