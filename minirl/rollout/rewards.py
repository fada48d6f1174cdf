"""Scores episodes with the user's functions while decoding goes on.

A function with a `completion` parameter is called for each episode as it ends. Any other is taken
to have TRL's form, and is called with lists when the last of a group's episodes on this rank ends.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from minirl.clock import clock
from minirl.config import RewardConfig
from minirl.data.episode import Episode, by_group
from minirl.data.prompts import Prompt
from minirl.data.tokenizer import Tokenizer
from minirl.errors import SharedError, UserError, suggest
from minirl.progress import progress
from minirl.rollout.reward_model import RewardModel
from minirl.rollout.reward_worker import Failure, Score
from minirl.rollout.workers import Workers

_EPISODE_ARGUMENTS = ("prompt", "completion", "completion_ids", "finish")
_BATCH_ARGUMENTS = ("prompts", "completions", "completion_ids", "finish")
_Call = tuple[int, list[Episode], Future[list[Score]]]  # of which function, and for which episodes


class Rewards:
    def __init__(
        self,
        config: RewardConfig,
        tokenizer: Tokenizer,
        datasets: Sequence[Sequence[Prompt]],
        model: RewardModel | None = None,
    ) -> None:
        """Starts the workers, and checks that every data set has the columns that the functions need."""
        self.names, self.model = config.functions, model
        self._weights = config.weights or [1.0] * len(config.functions)
        self._tokenizer = tokenizer
        self._threads = ThreadPoolExecutor(config.workers)
        self._workers = Workers(config.functions, config.workers if config.functions else 0, config.timeout_seconds)
        self._columns: dict[str, None] = {}
        self.warnings: list[str] = []
        try:
            self._signatures = self._workers.signatures() if config.functions else []
            for prompts in filter(None, datasets):
                columns = {name: None for prompt in prompts for name in prompt.row.columns if name != "prompt"}
                self._check_arguments(columns, prompts)
                self._columns |= columns
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._workers.close()

    def score(self, episodes: Sequence[Episode], as_they_end: Iterable[Episode], prompts: Mapping[int, Prompt]) -> None:
        """Add to the `reward` and `failures` of the episodes that end. Some may have ended before, or end later.

        A carried group in which a call has failed is scored anew, or an outage would outlast its cause.
        """
        groups = {group[0].group: group for group in by_group(episodes)}
        failed = {episode.group for episode in episodes if episode.failures}
        again = [episode for episode in episodes if episode.finish and episode.group in failed]
        for episode in again:
            episode.reward, episode.failures = None, {}
        unfinished = Counter(episode.group for episode in episodes if not episode.finish or episode.group in failed)
        calls: list[_Call] = []
        ended = []
        for episode in itertools.chain(again, as_they_end):
            ended.append(episode)
            unfinished[episode.group] -= 1
            for function, signature in enumerate(self._signatures):
                if not (signature.takes_batch and unfinished[episode.group]):
                    batch = groups[episode.group] if signature.takes_batch else [episode]
                    future = self._threads.submit(self._call, function, batch, prompts[episode.group])
                    calls.append((function, batch, future))
        with clock.charge("reward_wait"):
            self._add_up(calls)
            for episode in episodes:
                if episode.failures:
                    episode.reward = None
            if self.model:
                self.model.encode(ended, prompts)

    def _add_up(self, calls: list[_Call]) -> None:
        # In the functions' order, so that the sum does not depend on who finished first.
        for function, batch, future in sorted(calls, key=lambda call: call[0]):
            while not future.done():
                progress.check_stop()
                wait([future], timeout=0.2)
            for episode, score in zip(batch, future.result(), strict=True):
                if isinstance(score, Failure):
                    episode.failures[self.names[function]] = score.reason
                elif score is not None:
                    episode.reward = (episode.reward or 0.0) + self._weights[function] * score
        progress.check_stop()  # a scheduler's signal also hits the workers, and would pass for their failure

    def check_some_worked(self, episodes: Sequence[Episode]) -> None:
        """Given the episodes of all ranks, stop the run if a function or the model failed on every one."""
        for name, reason in episodes[0].failures.items():
            if all(name in episode.failures for episode in episodes):
                what = f"The reward function {name}" if name in self.names else name
                raise SharedError(f"{what} failed on all {len(episodes)} completions.\n{reason}")

    def arguments(self, function: int, episodes: Sequence[Episode], prompt: Prompt) -> dict[str, Any]:
        """What a function is called with. A column that this row lacks is None."""
        signature, row = self._signatures[function], prompt.row.columns
        offered = {name: [row.get(name)] * len(episodes) for name in self._columns}
        completions: list[Any] = [self._tokenizer.completion_text(episode.completion_ids) for episode in episodes]
        if signature.takes_batch and isinstance(row["prompt"], list):
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        values: tuple[list[Any], ...] = (
            [row["prompt"]] * len(episodes),
            completions,
            [episode.completion_ids for episode in episodes],
            [episode.finish for episode in episodes],
        )
        offered.update(zip(_BATCH_ARGUMENTS if signature.takes_batch else _EPISODE_ARGUMENTS, values, strict=True))
        return {
            name: value if signature.takes_batch else value[0]
            for name, value in offered.items()
            if signature.takes_all or name in signature.names
        }

    def _call(self, function: int, episodes: list[Episode], prompt: Prompt) -> list[Score]:
        reply = self._workers.call(function, self.arguments(function, episodes, prompt), len(episodes))
        if not isinstance(reply, Failure):
            return reply
        if len(episodes) == 1:
            return [reply]
        return [self._call(function, [episode], prompt)[0] for episode in episodes]  # find the ones at fault

    def _check_arguments(self, columns: Iterable[str], prompts: Sequence[Prompt]) -> None:
        for name, signature in zip(self.names, self._signatures, strict=True):
            ours = _BATCH_ARGUMENTS if signature.takes_batch else _EPISODE_ARGUMENTS
            for argument in (argument for argument in signature.required if argument not in ours):
                lacking = [prompt.row.place for prompt in prompts if argument not in prompt.row.columns]
                if len(lacking) == len(prompts):
                    raise UserError(
                        f"The reward function {name} needs `{argument}`, but no row from {lacking[0]} on has "
                        f"such a column. {suggest(argument, dict.fromkeys([*ours, *columns, 'completion']))}"
                    )
                if lacking:
                    self.warnings.append(
                        f"{name} gets None for `{argument}` in {len(lacking)} rows that lack it, first at {lacking[0]}."
                    )
