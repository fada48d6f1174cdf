"""What `minirl eval` and `minirl generate` share: sample for each row, score, and write, with nothing trained.

Each rank holds the whole model. The rows go through in rounds, and a round is written before the next is read. A
completion's noise goes by its row's position, so it depends neither on the ranks nor on where the command was stopped.
"""

import contextlib
import datetime
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from minirl.checkpoint import fingerprints
from minirl.checkpoint.stored_settings import read_stored, settings_of_run
from minirl.cli.output import Inputs, Line, Output
from minirl.config import SETTINGS, Config, EvalConfig, entries, flatten, override
from minirl.data.prompts import Prompt
from minirl.engine import unsharded
from minirl.engine.ranks import Ranks
from minirl.episode import Episodes
from minirl.inputs import longest_prompt, read_held_out, read_train_prompts, start_functions
from minirl.model.sources import find_sources, merged_lines
from minirl.planner import search
from minirl.planner.plan import Machine, Setup
from minirl.report.plans import context_warnings
from minirl.rl import sample_and_exchange, with_model_rewards
from minirl.rollout.evaluation import eval_settings, local_share, prompts_per_round
from minirl.rollout.rollout import new_episodes
from minirl.sampler.scheduler import Scheduler
from minirl.utils.console import say
from minirl.utils.errors import SharedError, Stopped, UserError
from minirl.utils.phases import computing, phase
from minirl.utils.secrets import comparable
from minirl.watchdog.progress import progress

AsLines = Callable[[Episodes, dict[int, Prompt]], tuple[Iterable[Line], Counter[str]]]  # a round's lines, and counts
TOO_LONG = "too long"  # among the counts, the rows that were passed over
_BATCHES_PER_ROUND = 4  # more would keep the batch fuller, and fewer would lose less to a stop
_SECONDS_BETWEEN_LINES = 10
# These have no bearing on a completion or its reward.
_FOR_TRAINING = (
    *("data.weights", "data.shuffle", "data.max_tokens", "data.tokens_per_step", "rollout.prompts_per_step"),
    *("rollout.group_size", "rollout.extra_rounds", "rollout.extra_groups", "rollout.max_staleness"),
    *("reward.truncation_penalty", "reward.overlong_penalty", "reward.whiten"),
)


class Sampling:
    """The rows of one command, and what samples and scores for them. It samples as the `eval` settings say."""

    def __init__(
        self,
        command: Literal["eval", "generate"],
        config: Config,
        ranks: Ranks,
        stack: contextlib.ExitStack,
        needs_reward: bool = True,
    ) -> None:
        """Read, check and plan, with no weights loaded. The users' functions run until the `stack` closes."""
        # Settings for training would bring models and code that have no part here.
        plain = {"algorithm": "grpo", "loss.kl_coef": 0.0, "loss.advantage": "z_score", "loss.surrogate": "clip"}
        self.config = config = override(config, plain)
        self._command, self._ranks = command, ranks
        with phase("preparing", probe=computing()), ranks.together():
            self._sources = sources = {role: source.merged() for role, source in find_sources(config).items()}
            read = read_held_out if command == "eval" else read_train_prompts
            self.data = data = read(_with_the_runs_split(config), sources["policy"].tokenizer)
            self.functions = start_functions(config, [data], sources, stack, needs_reward)
        # A group's number is its row's position here. As in a run, held-out rows that are too long have none.
        self.rows = data.rows if command == "eval" else data.given_rows
        for line in merged_lines(sources) if ranks.is_rank0 else []:
            say(f"Merging {line}", sys.stderr)
        setup = self._setup(Machine.of(ranks))
        commits = {f"the commit of {source.setting}": source.commit for source in sources.values()}
        rows = {"the hash of the rows": data.hash(), "the number of rows": len(self.rows)}
        ranks.require_same(rows | commits | self.functions.code_hashes())
        self.warnings = [*self.functions.warnings, *context_warnings(setup)]
        with phase("preparing", probe=computing()), ranks.together():
            self._plan = search.plan_to_sample(setup, "eval" if command == "eval" else "rollout")
            self._plan.check_compiler()
            show_progress = ranks.is_rank0 and sys.stderr.isatty()
            self._weights = {role: source.weights(show_progress) for role, source in sources.items()}
        self._reward_model: unsharded.UnshardedModel | None = None

    def _setup(self, machine: Machine) -> Setup:
        """With no training, the plan is that of a step which samples the largest round."""
        config, batch = self.config, self.config.system.decode_batch
        largest = self._round_size(search.MAX_DECODE_BATCH[machine.device] if batch == "auto" else batch)
        rollout = replace(config.eval_rollout, prompts_per_step=min(largest, len(self.rows)), extra_groups=0)
        as_a_step = replace(config, rollout=rollout, eval=EvalConfig(samples=config.eval.samples))
        model_configs = {role: source.model_config for role, source in self._sources.items()}
        longest = longest_prompt(config, [self.data])
        return Setup(as_a_step, model_configs, machine, longest, eval_prompts=rollout.prompts_per_step)

    def _round_size(self, decode_batch: int) -> int:
        world_size = self._ranks.world_size
        in_batches = max(_BATCHES_PER_ROUND * decode_batch * world_size // self.config.eval.samples, world_size)
        return min(in_batches, prompts_per_round(self.config, world_size))

    def inputs(self, flags: dict[str, Any]) -> Inputs:
        """Return what an output may not be continued without. `flags` are the command's own that change its lines."""
        config = replace(self.config, data=self.data.config, rollout=self.config.eval_rollout)
        facts = {"the command": self._command, "--samples": config.eval.samples, **flags}
        facts |= {"the number of rows": len(self.rows), "run.seed": config.run.seed, "system.dtype": self._plan.dtype}
        for name, value in comparable(flatten(config)).items():
            setting = SETTINGS[name]
            if name.startswith(("data.", "rollout.", "reward.", "environment.")) and name not in _FOR_TRAINING:
                if setting.path == "function":  # files may move, since their content is compared
                    facts[name] = [spec.rpartition(":")[2] for spec in entries(value)]
                elif not setting.may_change:
                    facts[name] = value
        hashes = fingerprints.take(config, self._sources, self._weights, self.data, self.data, self.functions)
        facts |= {name: value for name, value in hashes.items() if not name.startswith("the rows")}
        return Inputs(facts, self._hash_rows)

    def _hash_rows(self, positions: range, running_hash: int) -> int:
        for row in self.rows.only(self.rows.numbers[positions.start : positions.stop]):
            running_hash = zlib.crc32(ascii((row.source, row.columns)).encode(), running_hash)
        return running_hash

    def write(self, output: Output | None, as_lines: AsLines) -> None:
        """Sample for the rows that are not done yet, and add each round's lines to the output, which rank 0 has."""
        ranks, total = self._ranks, len(self.rows)
        first = ranks.all_gather(output.record.rows_done if output else 0)[0]
        if first == total:
            return
        if output:
            start = f"Going on after {first} of {total} rows" if first else f"Sampling for {total} rows"
            say(f"{start}. Until the end, the lines are in {output.lines_so_far}", sys.stderr)
        log, size = _ProgressLog(first, total), self._round_size(self._plan.decode_batch)
        with (
            self._stoppable(output),
            self._sampler() as sampler,
            phase("rows", total=total, done=first) as rows,
        ):
            for positions in (range(start, min(start + size, total)) for start in range(first, total, size)):
                prompts = self._prompts(positions)
                episodes = self._episodes(sampler, prompts) if prompts else Episodes.of()
                ranks.stop_if_asked()  # a signal may have hit the workers too, and would pass for their failure
                if positions.start == 0 and len(episodes) > 1:  # later, some rows that always fail must not end it
                    self.functions.rewards.check_some_worked(episodes.infos)
                with phase("report"), ranks.together():
                    if output:
                        lines, counts = as_lines(episodes, prompts)
                        output.append(positions, lines, {TOO_LONG: len(positions) - len(prompts), **counts})
                        log.round(output, episodes)
                rows.done = positions.stop

    @contextlib.contextmanager
    def _stoppable(self, output: Output | None) -> Iterator[None]:
        """Inside, a signal stops all ranks at one point, so that each environment is closed."""
        try:
            with progress.catching_stop_signals(may_stop=lambda: True):
                yield
        except (Stopped, SharedError):
            if output and output.record.rows_done:
                done = f"{output.record.rows_done} of {len(self.rows)} rows"
                say(f"Stopped after {done}. The same command goes on from there.", sys.stderr)
            raise

    @contextlib.contextmanager
    def _sampler(self) -> Iterator[Scheduler]:
        config, plan, device = self.config, self._plan, self._ranks.device
        with plan.kernels(device):
            with phase("loading", probe=computing()), self._ranks.together():
                policy = self._sources["policy"]
                sampler = unsharded.load_sampler(policy, config.eval_rollout, plan.capacity, plan.torch_dtype, device)
                sampler.check_stop = progress.check_stop
                progress.follow_layers(sampler.layers)
            with eval_settings(config, 0, sampler, self.functions):
                yield sampler

    def _prompts(self, positions: range) -> dict[int, Prompt]:
        """Return the prompts of the rows at these positions, but for those that are too long."""
        with phase("data", probe=computing()), self._ranks.together():
            rows = self.rows.only(self.rows.numbers[positions.start : positions.stop])
            prepared = zip(positions, self.data.prepare_all(rows), strict=True)
            return {position: outcome.item for position, (_, outcome) in prepared if outcome.item}

    def _episodes(self, sampler: Scheduler, prompts: dict[int, Prompt]) -> Episodes:
        """Return a round's episodes with their rewards. In `minirl eval` they are those of a run at step 0."""
        config, functions, ranks = self.config, self.functions, self._ranks
        empty = new_episodes(prompts, config.eval.samples, config.run.seed, self._command, 0)
        takes_turns = bool(functions.reward_model_reader) and self._plan.sampler_memory == "release"
        if takes_turns and self._reward_model:
            self._reward_model = None
            with phase("loading", probe=computing()), ranks.together():
                sampler.load(unsharded.tensors(self._weights["policy"]))
        with phase("rollout"):
            episodes = sample_and_exchange(sampler, functions, ranks, local_share(empty, functions, ranks), prompts)
        if takes_turns:
            sampler.release()
        if functions.reward_model_reader and not self._reward_model:
            self._reward_model = self._load_reward_model()
        return with_model_rewards(functions.reward_model_reader, self._reward_model, episodes, prompts)

    def _load_reward_model(self) -> unsharded.UnshardedModel:
        source, plan, ranks = self._sources["reward_model"], self._plan, self._ranks
        with phase("loading", probe=computing()), ranks.together():
            module = unsharded.load_module(source, plan.torch_dtype, ranks.device)
        progress.follow_layers(module.model.layers)
        softmax = source.softmax(1.0, ranks.device)
        return unsharded.UnshardedModel("reward_model", module, softmax, ranks, plan.micro_batch_tokens)


class _ProgressLog:
    """This says on standard error how far the command is, and shows the first failure of each function at once."""

    def __init__(self, first: int, total: int) -> None:
        self._first, self._total = first, total
        self._began = time.monotonic()
        self._next_line = self._began
        self._failures_shown: set[str] = set()

    def round(self, output: Output, episodes: Episodes) -> None:
        for name, reason in (failure for info in episodes.infos for failure in info.failures.items()):
            if name not in self._failures_shown:
                self._failures_shown.add(name)
                say(f"warning: {name} failed on a completion.\n{reason}", sys.stderr)
        now, done = time.monotonic(), output.record.rows_done
        if now >= self._next_line and done < self._total:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            left = datetime.timedelta(seconds=round((now - self._began) * (self._total - done) / (done - self._first)))
            counts = [f"{count} {name}" for name, count in output.record.counts.items() if count]
            say("  ".join([f"{done}/{self._total} rows", *counts, f"{left} left"]), sys.stderr)


def _with_the_runs_split(config: Config) -> Config:
    """Return settings that hold out the rows that the model's run did, or else the run in `run.dir`.

    A run that split by rows has trained on much of what any other seed or split holds out.
    """
    with contextlib.suppress(UserError):  # another user's settings may be private
        stored = settings_of_run(Path(config.model.path)) or read_stored(Path(config.run.dir))
        if stored and stored.data.eval_fraction:
            split = config.data.eval_split if config.is_set("data.eval_split") else stored.data.eval_split
            return override(config, {"data.eval_split": split, "run.seed": stored.run.seed})
    return config
