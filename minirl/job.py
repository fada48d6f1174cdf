"""Everything that a run reads and checks before any weights load, so that a mistake costs seconds."""

import contextlib
import hashlib
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from minirl.config import Config, flatten
from minirl.data.prompts import Prompts, load_prompts
from minirl.data.tokenizer import Tokenizer
from minirl.engine.plan import Plan, make_plan
from minirl.engine.ranks import Ranks
from minirl.errors import UserError
from minirl.model.architecture import Architecture
from minirl.model.folder import Weights, locate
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


@contextlib.contextmanager
def open_job(config: Config, ranks: Ranks) -> Iterator[Job]:
    ranks.require_same(flatten(config))
    folder = RunFolder(Path(config.run.dir))
    watched = ranks.is_first and sys.stderr.isatty()
    with contextlib.ExitStack() as stack:
        with ranks.together():
            ranks.check_devices()
            folder.check_unused()
            source = locate(config.model.path, with_weights=False, show_progress=watched)
            shape = Architecture.read(source / "config.json")
            tokenizer = Tokenizer(source)
            train = load_prompts(config.data.train, tokenizer, config.data)
            held_out = load_prompts(config.data.eval, tokenizer, config.data)
            prompts = train.kept + held_out.kept
            longest = max(len(prompt.ids) for prompt in prompts) + config.rollout.max_new_tokens
            _check_model_suits(shape, tokenizer, [train, held_out], longest, ranks)
            rewards = Rewards(config.reward, tokenizer, [train.kept, held_out.kept])
            stack.callback(rewards.close)
            source = locate(config.model.path, with_weights=True, show_progress=watched)
            weights = Weights(source, shape)
        digest = hashlib.sha256(repr([prompt.ids for prompt in prompts]).encode()).hexdigest()[:12]
        ranks.require_same({"the hash of the prompts": digest, **asdict(shape)})

        free_bytes = min(ranks.gather(ranks.free_bytes()))
        with ranks.together():
            plan = make_plan(
                config,
                shape,
                longest=longest,
                episodes=max(config.rollout.prompts_per_step * config.rollout.group_size, len(held_out.kept)),
                ranks=ranks.count,
                free_bytes=free_bytes,
                device_type=ranks.device.type,
                dtype=ranks.dtype,
            )
            job = Job(config, source, shape, weights, tokenizer, train, held_out, longest, rewards, plan, folder)
            if ranks.is_first:
                folder.create(replace(config, system=replace(config.system, **asdict(plan))))
                say(_introduction(job, ranks))
        yield job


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
        f"run     {job.folder.path}",
    ]
    lines += [f"warning: {warning}" for warning in job.rewards.warnings]
    if job.longest > job.shape.context:
        lines.append(
            f"warning: episodes can reach {job.longest} tokens, and the model was made for {job.shape.context}."
        )
    return "\n".join(lines)
