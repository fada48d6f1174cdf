"""Everything that a run reads and checks before any weights load, so that a mistake costs seconds."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

import torch

from minirl.algorithms import Role
from minirl.config import Config, DataConfig, flatten, override
from minirl.data.examples import Examples
from minirl.data.prompts import Prompts
from minirl.data.rows import Row, hold_out, read_files
from minirl.data.tokenizer import Tokenizer
from minirl.engine import schedule
from minirl.engine.checkpoint_files import CheckpointFolder, Manifest
from minirl.engine.checkpoints import newest_whole
from minirl.engine.claim import claim
from minirl.engine.plan import Plan, make_plan
from minirl.engine.ranks import Ranks
from minirl.errors import UserError
from minirl.model.folder import Description, Weights
from minirl.progress import computing, progress
from minirl.report.console import say
from minirl.report.introduction import introduction
from minirl.report.run_folder import RunFolder
from minirl.rollout.reward_model import RewardModel
from minirl.rollout.rewards import Rewards
from minirl.sources import Source, find_sources

Data = TypeVar("Data", Prompts, Examples)
Loader = Callable[[list[Row], Tokenizer, DataConfig], Data]


@dataclass(frozen=True)
class Job(Generic[Data]):
    config: Config
    sources: dict[Role, Source]
    weights: dict[Role, Weights]
    description: Description
    """Of the model that the run will export."""
    train: Data
    held_out: Data
    data_hash: int
    longest: int
    """The most tokens that a sequence can have, its prompt included."""
    rewards: Rewards | None
    plan: Plan
    folder: RunFolder
    resumed: Manifest | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        return self.sources["policy"].tokenizer


@contextlib.contextmanager
def open_job(config: Config, ranks: Ranks, load: Loader[Data]) -> Iterator[Job[Data] | None]:
    """Holds the run folder and the reward workers. Gives None if the run has already finished."""
    ranks.require_same(flatten(config))
    folder, length = RunFolder(Path(config.run.dir)), "epochs" if config.run.epochs else "steps"
    with ranks.together():
        finished = folder.check(config) if ranks.is_first else None
    if (finished := ranks.gather(finished)[0]) and getattr(finished, length) == getattr(config.run, length):
        if ranks.is_first:
            say(f"This run has already finished, and its model is in {folder.model}")
            say(f"To go on, raise --run.{length}. To start anew, give another --run.dir.")
        yield None
        return
    with contextlib.ExitStack() as stack:
        with progress.shown_by(computing()):
            job = _read_inputs(config, load, folder, ranks, stack)
            stack.enter_context(claim(folder, ranks))
            job = replace(job, resumed=newest_whole(CheckpointFolder(folder.checkpoints), ranks))
            with ranks.together():
                if ranks.is_first:
                    _begin(job, ranks)
        yield job


def _read_inputs(
    config: Config, load: Loader[Data], folder: RunFolder, ranks: Ranks, stack: contextlib.ExitStack
) -> Job[Data]:
    watched = ranks.is_first and sys.stderr.isatty()
    with ranks.together():
        ranks.check_devices()
        shards = ranks.shards(config.system.sharding)
        sources = find_sources(config, watched)
        policy, rewards = sources["policy"], None
        train, held_out = _read_data(config, load, policy)
        longest, end_ids = max(train.longest, held_out.longest), list(policy.tokenizer.end_ids)
        if isinstance(train, Prompts):
            longest += config.rollout.max_new_tokens
            steps_per_epoch = len(train.kept) / config.rollout.prompts_per_step
            rewards = _start_rewards(config, sources, train, held_out)
            stack.callback(rewards.close)
        else:
            steps_per_epoch = train.steps_per_epoch
            end_ids += sorted(train.end_ids - set(end_ids))
        for role, source in sources.items():
            source.check_suits(ranks.device, 0 if role == "reward_model" else longest)
        weights = {role: source.weights(watched) for role, source in sources.items()}
    if config.run.epochs:
        config = override(config, {"run.steps": math.ceil(round(config.run.epochs * steps_per_epoch, 9))})

    shapes, data_hash = {role: source.shape for role, source in sources.items()}, train.hash()
    facts = {
        "the hash of data.train": data_hash,
        "the hash of data.eval": held_out.hash(),
        "the longest episode": longest,
    }
    facts |= {f"the {role}'s {name}": value for role in shapes for name, value in asdict(shapes[role]).items()}
    sizes = [len(data.kept) for data in (train, held_out)]
    ranks.require_same(facts | {"the rows kept": sizes, "torch": str(torch.__version__)})

    free_bytes = min(ranks.gather(ranks.free_bytes()))
    with ranks.together():
        plan = make_plan(
            config,
            shapes,
            longest=longest,
            episodes=max(config.rollout.prompts_per_step * config.rollout.group_size, len(held_out.kept)),
            ranks=ranks.count,
            shards=shards,
            free_bytes=free_bytes,
            device_type=ranks.device.type,
            dtype=ranks.dtype,
        )
    dtype = ranks.dtype if config.run.export_dtype == "auto" else getattr(torch, config.run.export_dtype)
    description = Description(policy.folder, policy.config_changes(), end_ids, dtype)
    return Job(config, sources, weights, description, train, held_out, data_hash, longest, rewards, plan, folder)


def _read_data(config: Config, load: Loader[Data], policy: Source) -> tuple[Data, Data]:
    def read(setting: str, rows: list[Row]) -> Data:
        data = load(rows, policy.tokenizer, config.data)
        if rows and not data.kept:
            raise UserError(f"No row of {setting} is left: {'; '.join(data.notes)}.")
        if len(policy.token_ids) < len(policy.tokenizer.vocabulary):
            for item in data.kept:
                if item.highest_id >= (size := policy.shape.vocabulary):
                    raise item.row.error(
                        f"it has the token id {item.highest_id}, but the model's vocab_size is {size}."
                    )
        return data

    train, held_out = hold_out(read_files(config.data.train), config.data.eval_fraction, config.run.seed)
    if held_out:
        return read("data.train", train), read("data.eval_fraction", held_out)
    return read("data.train", train), read("data.eval", read_files(config.data.eval))


def _start_rewards(config: Config, sources: dict[Role, Source], train: Prompts, held_out: Prompts) -> Rewards:
    tokenizer, model = sources["policy"].tokenizer, None
    if source := sources.get("reward_model"):
        model = RewardModel(source.shape, source.tokenizer, tokenizer, config.reward.model_weight)
        model.check(train.kept + held_out.kept)
    return Rewards(config.reward, tokenizer, [train.kept, held_out.kept], model)


def _begin(job: Job[Data], ranks: Ranks) -> None:
    """Check that the run can go on from where its folder stands, and only then change the folder."""
    config, folder = job.config, job.folder
    finished = folder.check(config)  # again, now that no other run can change it
    finished_at = finished.steps if finished else None
    step = job.resumed.metrics["step"] if job.resumed else 0
    if config.run.steps < (done := max(step, finished_at or 0)):
        raise UserError(f"run.steps is {config.run.steps}, but the run in {folder.path} has already done {done}.")
    if finished_at and not job.resumed:
        raise UserError(f"The run in {folder.path} has finished, and has no checkpoint to go on from.")
    if job.resumed and job.resumed.prompts_hash != job.data_hash:
        raise UserError(
            f"The rows in data.train have changed since the run in {folder.path} began, so its place in them "
            "is lost. Put them back, or give another --run.dir."
        )
    traffic = schedule.traffic(
        config,
        {role: source.shape for role, source in job.sources.items()},
        job.plan,
        ranks=ranks.count,
        shards=ranks.shards(job.plan.sharding),
        dtype=ranks.dtype,
        export_dtype=job.description.dtype,
    )
    warnings = list(job.rewards.warnings) if job.rewards else []
    for role, source in job.sources.items():
        if role not in ("reference", "reward_model") and job.longest > (context := source.shape.context):
            warnings.append(f"episodes can reach {job.longest} tokens, and the {role} was made for {context}.")
    say(introduction(config, job.train, job.held_out, job.plan, ranks, step if job.resumed else None, warnings))
    resolved = replace(config, system=replace(config.system, **asdict(job.plan)))
    folder.begin(resolved, schedule.describe(traffic, ranks.count), step, finished_at)
