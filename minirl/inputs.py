"""A run's data and the user's functions, opened and checked against each other. None of it needs weights or ranks."""

import contextlib
from dataclasses import dataclass
from typing import TypeVar

from minirl.config import Config
from minirl.data.examples import Conversations, Examples, Pairs
from minirl.data.mixture import train_and_held_out
from minirl.data.prompts import Prompts
from minirl.data.tables import hub_cache_bytes, is_hub_name
from minirl.data.tokenizer import Tokenizer
from minirl.progress import progress
from minirl.rollout.arguments import Arguments
from minirl.rollout.environment import Environment, describe_tools
from minirl.rollout.reward_model import RewardModel
from minirl.rollout.rewards import Rewards

Data = TypeVar("Data", Prompts, Examples)
_EXAMPLES = {"sft": Conversations, "reward_model": Pairs}


def read_data(config: Config, tokenizer: Tokenizer) -> tuple[Prompts, Prompts] | tuple[Examples, Examples]:
    """To train on, and held out. From here on, the tokenizer renders as the settings say."""
    tokenizer.follow(config.data, describe_tools(config.environment))
    downloads = any(map(is_hub_name, config.data.train + config.data.eval))
    with progress.shown_by(hub_cache_bytes) if downloads else contextlib.nullcontext():
        train, held_out = train_and_held_out(config.data, config.run.seed)
    if kind := _EXAMPLES.get(config.algorithm):
        return kind(train, tokenizer, config.data), kind(held_out, tokenizer, config.data, held_out=True)
    return Prompts(train, tokenizer, config.data), Prompts(held_out, tokenizer, config.data, held_out=True)


@dataclass(frozen=True)
class Functions:
    arguments: Arguments
    rewards: Rewards
    environment: Environment | None

    @property
    def warnings(self) -> list[str]:
        return self.rewards.warnings + (self.environment.warnings if self.environment else [])


def start_functions(
    config: Config, train: Prompts, held_out: Prompts, model: RewardModel | None, stack: contextlib.ExitStack
) -> Functions:
    """Their workers run until the `stack` closes."""
    tokenizer, environment = train.tokenizer, None
    if model:
        model.check(train.sample + held_out.sample)
    arguments = Arguments(config, tokenizer, [[prompt.row for prompt in data.sample] for data in (train, held_out)])
    rewards = stack.enter_context(contextlib.closing(Rewards(config.reward, arguments, model)))
    if config.environment.is_set:
        environment = stack.enter_context(
            contextlib.closing(Environment(config, tokenizer, arguments, train.sample[0]))
        )
    return Functions(arguments, rewards, environment)
