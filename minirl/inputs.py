"""Reads the rows that the settings name, and starts the rewards and the environment on them.

Nothing here needs ranks or a run folder, so it serves training and the other commands alike.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from minirl.algorithms import Role
from minirl.config import Config, flatten, override
from minirl.data.dataset import Dataset, Rows, fit_limit_to_rows
from minirl.data.examples import Examples
from minirl.data.held_out import train_and_held_out
from minirl.data.pairs import AnswerPairs, Pairs
from minirl.data.prompts import Prompts
from minirl.data.tables import hub_cache_bytes, is_hub_name
from minirl.data.tokenizer import Tokenizer
from minirl.functions.arguments import Arguments
from minirl.generated import WithGenerated
from minirl.model.architecture import Architecture
from minirl.model.sources import Source, find_tokenizer
from minirl.rollout.environment import Environment, describe_tools
from minirl.rollout.reward_model import RewardModelReader
from minirl.rollout.rewards import Rewards
from minirl.rollout.rollout import Functions
from minirl.utils.errors import UserError
from minirl.utils.phases import phase
from minirl.watchdog.progress import progress

_DATASETS: dict[tuple[str, str], type[Dataset[Any]]] = {  # by a method's rows and its head
    ("prompts", "tokens"): Prompts,
    ("conversations", "tokens"): WithGenerated,
    ("pairs", "scalar"): Pairs,
    ("pairs", "tokens"): AnswerPairs,
}


def read_data(config: Config, tokenizer: Tokenizer) -> tuple[Prompts, Prompts] | tuple[Examples, Examples]:
    """Return the data to train on, and that held out. From here on, the tokenizer renders as the settings say."""
    train_rows, held_out_rows = _open_rows(config, tokenizer)
    kind = _DATASETS[config.method.rows, config.method.head]
    train, held_out = _datasets(config, tokenizer, kind, [(train_rows, False), (held_out_rows, True)])
    return train, held_out


def read_held_out(config: Config, tokenizer: Tokenizer) -> Prompts:
    """Return the held-out prompts. The training rows are opened only if these are a share of them."""
    if not (config.data.eval or (config.data.eval_fraction and config.data.train)):
        raise UserError("There are no held-out rows. Give --data.eval, or --data.eval-fraction of data.train.")
    if config.data.eval:
        config = override(config, {"data.train": ()})
    _, rows = _open_rows(config, tokenizer)
    return _datasets(config, tokenizer, Prompts, [(rows, True)])[0]


def read_train_prompts(config: Config, tokenizer: Tokenizer) -> Prompts:
    """Return the prompts of `data.train` that are not held out, with no weights on their sources."""
    config = override(config, {"data.eval": (), "data.weights": ()})
    rows, _ = _open_rows(config, tokenizer)
    return _datasets(config, tokenizer, Prompts, [(rows, False)])[0]


def longest_prompt(config: Config, datasets: Sequence[Dataset[Any]]) -> int:
    """Return the most tokens that a prompt can have. An environment's `reset` may add to it, up to the limit."""
    return max(data.limit if config.environment.factory else data.longest for data in datasets)


def limit_setting(config: Config) -> str:
    """Return the name of the setting that limits the length of this run's rows."""
    return "data.max_tokens" if config.method.is_supervised else "data.max_prompt_tokens"


def with_limit_from_rows(config: Config) -> tuple[Config, list[str]]:
    """Return the settings with the limit on a row's length that a run would choose, for `minirl plan` or a trial.

    These need no rows, and download none. Without them the default stays, and a warning is returned.
    """
    setting = limit_setting(config)
    if config.is_set(setting):
        return config, []
    if not config.data.train:
        cause = "data.train is not set."
    elif any(map(is_hub_name, config.data.train + config.data.eval)):
        cause = "they are on the hub."
    else:
        try:
            train, _ = read_data(config, find_tokenizer(config))
            return override(config, {setting: train.limit}), []
        except UserError as error:
            cause = str(error)
    return config, [
        f"this assumes {setting} = {flatten(config)[setting]}, but a run's limit follows its rows. "
        f"For longer rows, give --{setting.replace('_', '-')}. They were not read: {cause}"
    ]


def _datasets(
    config: Config, tokenizer: Tokenizer, kind: type[Dataset[Any]], parts: Sequence[tuple[Rows, bool]]
) -> list[Any]:
    """Return a dataset for each pair of rows and whether they are held out. All have the same limit."""
    setting = limit_setting(config)
    if config.is_set(setting) or not (room := _room_for_a_row(config, tokenizer)):
        return [kind(rows, tokenizer, config.data, held_out) for rows, held_out in parts]
    ceiling, reason = room
    settings = override(config, {setting: ceiling}).data
    datasets = [kind(rows, tokenizer, settings, held_out, limit_is_set=False) for rows, held_out in parts]
    fit_limit_to_rows(datasets, setting, reason, spare=config.environment.first_observation_tokens)
    return datasets


def _room_for_a_row(config: Config, tokenizer: Tokenizer) -> tuple[int, str] | None:
    """Return the most tokens that the model leaves for a row, and why. None if there is no model to go by."""
    try:
        model = Architecture.read(tokenizer.model_folder / "config.json")
    except UserError:  # a preview needs only a tokenizer
        return None
    context = model.max_position_embeddings
    new_tokens = config.rollout.max_new_tokens
    if config.method.is_supervised or new_tokens >= context:  # no limit on prompts would keep such episodes within it
        return context, "That is the model's context."
    return context - new_tokens, f"rollout.max_new_tokens = {new_tokens} takes the rest of the model's context."


def _open_rows(config: Config, tokenizer: Tokenizer) -> tuple[Rows, Rows]:
    tokenizer.configure(config.data, describe_tools(config.environment))
    downloads = any(map(is_hub_name, config.data.train + config.data.eval))
    with phase("downloading", probe=hub_cache_bytes) if downloads else contextlib.nullcontext():
        return train_and_held_out(config.data, config.run.seed)


def start_functions(
    config: Config,
    datasets: Sequence[Prompts],
    sources: Mapping[Role, Source],
    stack: contextlib.ExitStack,
    needs_reward: bool = True,
) -> Functions:
    """Start the rewards and the environment, and check them against the rows. They run until the `stack` closes."""
    tokenizer = datasets[0].tokenizer
    model = environment = None
    if source := sources.get("reward_model"):
        head = None if config.run.trial_steps else source.scalar_head()  # a trial has no weights
        model = RewardModelReader(
            source.model_config, head or "sequence_classifier", source.tokenizer, tokenizer, config.reward.model_weight
        )
        model.check([prompt for data in datasets for prompt in data.sample])
    arguments = Arguments(config, tokenizer, [[prompt.row for prompt in data.sample] for data in datasets])
    rewards = stack.enter_context(contextlib.closing(Rewards(config.reward, arguments, progress.check_stop)))
    warnings = rewards.check()
    if config.environment.is_set:
        environment = Environment(config, datasets[0], arguments, rewards)
        stack.callback(environment.close)
        warnings += environment.check(needs_reward)
    return Functions(arguments, rewards, environment, model, warnings)
