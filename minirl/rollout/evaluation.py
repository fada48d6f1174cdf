"""How an evaluation's sampling differs from a step's, in a run and in `minirl eval`.

It has settings of its own, and can be far larger than a step. So it goes in rounds, and only one round's tokens are in
Python's lists at a time.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

from minirl.config import Config
from minirl.data.prompts import Prompt
from minirl.engine.learner import Scorer, score
from minirl.engine.ranks import Ranks
from minirl.engine.sharded import ShardedModel
from minirl.episode import Episode, Episodes, Ragged, by_group
from minirl.rollout.rollout import Functions, new_episodes
from minirl.sampler.scheduler import Scheduler
from minirl.utils.errors import UserError
from minirl.utils.limits import MAX_STEP_EPISODES

ROUND_TOKENS = 2**24  # that a rank samples in a round, if every completion reaches the limit


def check_size(prompts: int, samples: int) -> None:
    """Refuse a run's evaluation whose samples make it larger than any step may be."""
    if samples > 1 and prompts * samples > MAX_STEP_EPISODES:
        raise UserError(
            f"An evaluation would sample {samples:,} completions for each of {prompts:,} prompts, and the limit is "
            f"{MAX_STEP_EPISODES:,} in all. Lower eval.samples to {max(MAX_STEP_EPISODES // prompts, 1)}."
        )


@contextlib.contextmanager
def eval_settings(config: Config, step: int, sampler: Scheduler, functions: Functions) -> Iterator[None]:
    """Inside, the sampler and the users' functions have the settings of the evaluation after this step."""
    arguments = functions.arguments
    arguments.step, arguments.max_new_tokens = step, config.eval_rollout.max_new_tokens
    try:
        with sampler.sampling_with(config.eval_rollout):
            yield
    finally:
        arguments.max_new_tokens = config.rollout.max_new_tokens


def local_rounds(
    config: Config, step: int, prompts: Mapping[int, Prompt], functions: Functions, ranks: Ranks
) -> Iterator[list[Episode]]:
    """Yield this rank's empty episodes for each round. All ranks have the same number of rounds."""
    remaining = iter(prompts.items())
    while round_prompts := dict(itertools.islice(remaining, prompts_per_round(config, ranks.world_size))):
        episodes = new_episodes(round_prompts, config.eval.samples, config.run.seed, "eval", step)
        yield local_share(episodes, functions, ranks)


def prompts_per_round(config: Config, world_size: int) -> int:
    return max(world_size * ROUND_TOKENS // (config.eval.samples * config.eval_rollout.max_new_tokens), 1)


def local_share(episodes: list[Episode], functions: Functions, ranks: Ranks) -> list[Episode]:
    """Return this rank's part of a round's episodes."""
    # A function that compares a batch's completions has to see the same ones on any number of ranks.
    if any(signature.takes_batch for signature in functions.rewards.signatures):
        return [episode for group in ranks.share(by_group(episodes)) for episode in group]
    return ranks.share(episodes)


def score_at_eval_temperature(model: Scorer, episodes: Episodes, config: Config) -> Ragged:
    """Return a model's log-probabilities at the temperature of the sampler's, so that the two can be compared."""
    assert isinstance(model, ShardedModel)
    softmax, temperature = model.softmax, config.eval_rollout.temperature
    if temperature != config.rollout.temperature:
        model.softmax = softmax.at_temperature(temperature)
    try:
        return score(model, episodes)
    finally:
        model.softmax = softmax
