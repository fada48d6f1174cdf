"""Everything that a run reads and checks before any weights load, so that a mistake costs seconds."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from minirl.config import Config, flatten
from minirl.data.prompts import Prompts, load_prompts
from minirl.data.tokenizer import Tokenizer
from minirl.engine import schedule
from minirl.engine.checkpoint_files import CheckpointFolder, Manifest
from minirl.engine.checkpoints import newest_whole
from minirl.engine.claim import claim
from minirl.engine.plan import Plan, make_plan
from minirl.engine.ranks import Ranks
from minirl.errors import UserError
from minirl.model.architecture import Architecture
from minirl.model.folder import Weights, locate
from minirl.progress import computing, progress
from minirl.report.console import say
from minirl.report.run_folder import RunFolder
from minirl.rollout.rewards import Rewards


@dataclass(frozen=True)
class Job:
    config: Config
    source: Path
    shape: Architecture
    weights: Weights
    tokenizer: Tokenizer
    train: Prompts
    held_out: Prompts
    longest: int
    """The most tokens that an episode can have, its prompt included."""
    rewards: Rewards
    plan: Plan
    folder: RunFolder
    blank_manifest: Manifest
    resumed: Manifest | None = None

    @property
    def export_dtype(self) -> torch.dtype:
        return getattr(torch, self.blank_manifest.export_dtype)


@contextlib.contextmanager
def open_job(config: Config, ranks: Ranks) -> Iterator[Job | None]:
    """Holds the run folder and the reward workers. Gives None if the run has already finished."""
    ranks.require_same(flatten(config))
    folder = RunFolder(Path(config.run.dir))
    with ranks.together():
        finished_at = folder.check(config) if ranks.is_first else None
    if ranks.gather(finished_at)[0] == config.run.steps:
        if ranks.is_first:
            say(f"This run has already finished, and its model is in {folder.model}")
            say("To go on, raise --run.steps. To start anew, give another --run.dir.")
        yield None
        return
    with contextlib.ExitStack() as stack:
        with progress.shown_by(computing()):
            job = _read_inputs(config, folder, ranks, stack)
            stack.enter_context(claim(folder, ranks))
            job = replace(job, resumed=newest_whole(CheckpointFolder(folder.checkpoints), ranks))
            with ranks.together():
                if ranks.is_first:
                    _begin(job, ranks)
        yield job


def _read_inputs(config: Config, folder: RunFolder, ranks: Ranks, stack: contextlib.ExitStack) -> Job:
    watched = ranks.is_first and sys.stderr.isatty()
    with ranks.together():
        ranks.check_devices()
        shards = ranks.shards(config.system.sharding)
        source = locate(config.model.path, with_weights=False, show_progress=watched)
        shape = Architecture.read(source / "config.json")
        tokenizer = Tokenizer(source)
        train = load_prompts(config.data.train, tokenizer, config.data)
        held_out = load_prompts(config.data.eval, tokenizer, config.data)
        longest = max(len(prompt.ids) for prompt in train.kept + held_out.kept) + config.rollout.max_new_tokens
        _check_model_suits(shape, tokenizer, [train, held_out], longest, ranks)
        rewards = Rewards(config.reward, tokenizer, [train.kept, held_out.kept])
        stack.callback(rewards.close)
        source = locate(config.model.path, with_weights=True, show_progress=watched)
        weights = Weights(source, shape)
    hashes = {"the hash of data.train": train.hash(), "the hash of data.eval": held_out.hash()}
    ranks.require_same({**hashes, "the longest episode": longest, "torch": str(torch.__version__), **asdict(shape)})

    free_bytes = min(ranks.gather(ranks.free_bytes()))
    with ranks.together():
        plan = make_plan(
            config,
            shape,
            longest=longest,
            episodes=max(config.rollout.prompts_per_step * config.rollout.group_size, len(held_out.kept)),
            ranks=ranks.count,
            shards=shards,
            free_bytes=free_bytes,
            device_type=ranks.device.type,
            dtype=ranks.dtype,
        )
    dtype = config.run.export_dtype if config.run.export_dtype != "auto" else str(ranks.dtype).removeprefix("torch.")
    blank = Manifest({}, {}, hashes["the hash of data.train"], dtype, {})
    return Job(config, source, shape, weights, tokenizer, train, held_out, longest, rewards, plan, folder, blank)


def _begin(job: Job, ranks: Ranks) -> None:
    """Check that the run can go on from where its folder stands, and only then change the folder."""
    config, folder = job.config, job.folder
    finished_at = folder.check(config)  # again, now that no other run can change it
    step = job.resumed.metrics["step"] if job.resumed else 0
    if config.run.steps < (done := max(step, finished_at or 0)):
        raise UserError(f"run.steps is {config.run.steps}, but the run in {folder.path} has already done {done}.")
    if finished_at and not job.resumed:
        raise UserError(f"The run in {folder.path} has finished, and has no checkpoint to go on from.")
    if job.resumed and job.resumed.prompts_hash != job.blank_manifest.prompts_hash:
        raise UserError(
            f"The prompts in data.train have changed since the run in {folder.path} began, so its place in them "
            "is lost. Put them back, or give another --run.dir."
        )
    traffic = schedule.traffic(
        job.shape,
        job.plan,
        reference=config.loss.kl_coef > 0,
        ranks=ranks.count,
        shards=ranks.shards(job.plan.sharding),
        dtype=ranks.dtype,
        export_dtype=job.export_dtype,
    )
    say(_introduction(job, ranks))
    resolved = replace(config, system=replace(config.system, **asdict(job.plan)))
    folder.begin(resolved, schedule.describe(traffic, ranks.count), step, finished_at)


def _check_model_suits(
    shape: Architecture, tokenizer: Tokenizer, datasets: list[Prompts], longest: int, ranks: Ranks
) -> None:
    if shape.window is not None and longest > shape.window:
        raise UserError(
            f"The model's sliding_window of {shape.window} tokens is not supported in longer episodes, and these "
            f"can reach {longest}. Lower rollout.max_new_tokens or data.max_prompt_tokens."
        )
    if ranks.device.type == "cuda" and (shape.head_width % 8 or shape.head_width > 256):
        raise UserError(f"head_dim is {shape.head_width}. Flash attention needs a multiple of 8, up to 256.")
    if max(tokenizer.ids) >= shape.vocabulary:
        for prompt in (prompt for prompts in datasets for prompt in prompts.kept):
            if max(prompt.ids) >= shape.vocabulary:
                raise prompt.row.error(
                    f"the prompt has the token id {max(prompt.ids)}, but the model's vocab_size is {shape.vocabulary}."
                )


def _introduction(job: Job, ranks: Ranks) -> str:
    data = f"{len(job.train.kept)} prompts, and {len(job.held_out.kept)} held out"
    if dropped := job.train.dropped + job.held_out.dropped:
        data += f"; dropped {dropped} longer than data.max_prompt_tokens = {job.config.data.max_prompt_tokens}"
    lines = [
        f"model   {job.config.model.path}",
        f"data    {data}",
        f"ranks   {ranks.count} on {ranks.device.type}, computing in {str(ranks.dtype).removeprefix('torch.')}",
        f"system  {', '.join(f'{name} = {value}' for name, value in asdict(job.plan).items())}",
        f"run     {job.folder.path}" + (f", resuming from step {job.resumed.metrics['step']}" if job.resumed else ""),
    ]
    lines += [f"warning: {warning}" for warning in job.rewards.warnings]
    if job.longest > job.shape.context:
        lines.append(
            f"warning: episodes can reach {job.longest} tokens, and the model was made for {job.shape.context}."
        )
    return "\n".join(lines)
