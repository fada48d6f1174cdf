"""Continuous batching: which sequences run, and when they end. `runner.py` does the arithmetic.

Groups join the batch as soon as there is room, and a sequence leaves as soon as the host sees that
it has ended. On a GPU the host looks only every few tokens, since each look leaves the card idle.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from minirl.config import RolloutConfig
from minirl.data.episode import Episode, by_group
from minirl.errors import UserError
from minirl.model.architecture import Architecture
from minirl.model.head import Softmax
from minirl.progress import progress
from minirl.rollout.kv_pool import KVPool
from minirl.rollout.picking import Picker
from minirl.rollout.runner import Cursor, Runner

_TOKENS_BETWEEN_LOOKS = 8


@dataclass(frozen=True)
class Capacity:
    batch: int
    pool_tokens: int
    prefill_tokens: int
    longest: int
    """The most tokens that a prompt and its completion have together."""


class Sampler:
    def __init__(
        self,
        shape: Architecture,
        config: RolloutConfig,
        softmax: Softmax,
        end_ids: Iterable[int],
        capacity: Capacity,
        dtype: torch.dtype,
    ) -> None:
        self._max_new_tokens, self._end_ids, self._capacity = config.max_new_tokens, set(end_ids), capacity
        self._pool = KVPool(shape, capacity.pool_tokens, dtype, softmax.unknown.device)
        self._runner = Runner(shape, self._pool, Picker(config, softmax), capacity.batch, capacity.longest)
        self._stride = _TOKENS_BETWEEN_LOOKS if self._runner.uses_graphs else 1

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._runner.load(weights)

    def release(self) -> None:
        """Give up nearly all memory, until the next `load`."""
        self._runner.release()

    def generate(self, episodes: Sequence[Episode]) -> Iterator[Episode]:
        """Fill in the episodes' completions, and yield each as it ends."""
        self._pool.release_all()
        waiting = deque(part for group in by_group(episodes) for part in self._parts(group))
        running: dict[int, Episode] = {}  # by the start of its extent
        ended: list[Episode] = []
        while waiting or running:
            progress.check_stop()
            self._admit(waiting, running)
            most_left = self._max_new_tokens - min(len(episode.completion_ids) for episode in running.values())
            cursors = [self._cursor(episode, start) for start, episode in running.items()]
            results = self._runner.decode(cursors, min(self._stride, most_left))
            yield from ended  # the caller deals with these while the card works
            ended = []
            for (start, episode), result in zip(list(running.items()), results.tolist(), strict=True):
                self._extend(episode, *result)
                if episode.finish:
                    ended.append(running.pop(start))
                    self._pool.release(start)
            progress.tick()
        yield from ended

    def _extent(self, episode: Episode) -> int:
        return len(episode.prompt_ids) + self._max_new_tokens - 1  # the last token is never fed

    def _parts(self, group: list[Episode]) -> list[list[Episode]]:
        """A group shares one prefill, unless even an idle sampler could not hold all of it."""
        extent = self._extent(group[0])
        if extent > min(self._capacity.longest, self._pool.slots):
            raise ValueError(f"A sequence of {extent} tokens does not fit {self._capacity}.")
        size = min(self._capacity.batch, self._pool.slots // extent)
        return [group[first : first + size] for first in range(0, len(group), size)]

    def _admit(self, waiting: deque[list[Episode]], running: dict[int, Episode]) -> None:
        """Prefill all but each prompt's last token. Decoding starts from that one, like any other."""
        prefixes: list[tuple[list[int], list[int]]] = []
        while waiting and len(running) + len(waiting[0]) <= self._capacity.batch:
            starts = self._pool.reserve(len(waiting[0]), self._extent(waiting[0][0]))
            if starts is None:
                break
            group = waiting.popleft()
            running.update(zip(starts, group, strict=True))
            prefix = group[0].prompt_ids[:-1]
            if prefixes and len(prefix) + sum(len(ids) for ids, _ in prefixes) > self._capacity.prefill_tokens:
                self._runner.prefill(prefixes)
                progress.check_stop()
                prefixes = []
            if prefix:
                prefixes.append((prefix, starts))
        if prefixes:
            self._runner.prefill(prefixes)

    def _cursor(self, episode: Episode, start: int) -> Cursor:
        return Cursor(
            token=(episode.completion_ids or episode.prompt_ids)[-1],
            position=len(episode.prompt_ids) + len(episode.completion_ids) - 1,
            last_position=self._extent(episode) - 1,
            start=start,
            seed=episode.seed,
        )

    def _extend(self, episode: Episode, tokens: list[float], logprobs: list[float], entropies: list[float]) -> None:
        """Keep the new tokens up to the episode's end."""
        count = min(len(tokens), self._max_new_tokens - len(episode.completion_ids))
        if math.isnan(logprobs[0]):
            raise UserError("The model's logits are not finite. Lower optim.lr, and check the starting weights.")
        if not self._end_ids.isdisjoint(tokens[:count]):
            count = 1 + next(place for place, token in enumerate(tokens) if token in self._end_ids)
            episode.finish = "stop"
        elif len(episode.completion_ids) + count == self._max_new_tokens:
            episode.finish = "length"
        episode.completion_ids += map(int, tokens[:count])
        episode.sampled += [True] * count
        episode.logprobs += logprobs[:count]
        episode.entropy += sum(entropies[:count])
