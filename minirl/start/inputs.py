"""A run's data and the user's functions, opened and checked against each other. None of it needs weights or ranks."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import TypeVar

from minirl.algorithms import Role
from minirl.base.errors import UserError
from minirl.base.progress import progress
from minirl.config import Config, override
from minirl.data.examples import Conversations, Examples, Pairs
from minirl.data.mixture import Rows, train_and_held_out
from minirl.data.prompts import Prompts
from minirl.data.tables import hub_cache_bytes, is_hub_name
from minirl.data.tokenizer import Tokenizer
from minirl.rollout.arguments import Arguments
from minirl.rollout.environment import Environment, describe_tools
from minirl.rollout.reward_model import RewardModel
from minirl.rollout.rewards import Rewards
from minirl.rollout.roll_out import Functions
from minirl.start.models import Source

Data = TypeVar("Data", Prompts, Examples)
_EXAMPLES = {"sft": Conversations, "reward_model": Pairs}


def read_data(config: Config, tokenizer: Tokenizer) -> tuple[Prompts, Prompts] | tuple[Examples, Examples]:
    """To train on, and held out. From here on, the tokenizer renders as the settings say."""
    train, held_out = _open(config, tokenizer)
    if kind := _EXAMPLES.get(config.algorithm):
        return kind(train, tokenizer, config.data), kind(held_out, tokenizer, config.data, held_out=True)
    return Prompts(train, tokenizer, config.data), Prompts(held_out, tokenizer, config.data, held_out=True)


def read_held_out(config: Config, tokenizer: Tokenizer) -> Prompts:
    if not (config.data.eval or (config.data.eval_fraction and config.data.train)):
        raise UserError("There are no held-out rows. Give --data.eval, or --data.eval-fraction of data.train.")
    config = override(config, {"data.train": ()}) if config.data.eval else config
    return Prompts(_open(config, tokenizer)[1], tokenizer, config.data, held_out=True)


def _open(config: Config, tokenizer: Tokenizer) -> tuple[Rows, Rows]:
    tokenizer.follow(config.data, describe_tools(config.environment))
    downloads = any(map(is_hub_name, config.data.train + config.data.eval))
    with progress.shown_by(hub_cache_bytes) if downloads else contextlib.nullcontext():
        return train_and_held_out(config.data, config.run.seed)


def start_functions(
    config: Config, datasets: Sequence[Prompts], sources: Mapping[Role, Source], stack: contextlib.ExitStack
) -> Functions:
    """Their workers run until the `stack` closes."""
    tokenizer, model, environment = datasets[0].tokenizer, None, None
    if source := sources.get("reward_model"):
        model = RewardModel(source.shape, source.tokenizer, tokenizer, config.reward.model_weight)
        model.check([prompt for data in datasets for prompt in data.sample])
    arguments = Arguments(config, tokenizer, [[prompt.row for prompt in data.sample] for data in datasets])
    rewards = stack.enter_context(contextlib.closing(Rewards(config.reward, arguments, model)))
    warnings = rewards.check()
    if config.environment.is_set:
        environment = stack.enter_context(contextlib.closing(Environment(config, tokenizer, arguments)))
        warnings += environment.check(datasets[0].sample[0])
    return Functions(arguments, rewards, environment, warnings)
