"""Continuous batching: which sequences run, and when they end. `runner.py` does the arithmetic.

Groups join the batch as soon as there is room, and a sequence leaves as soon as the host sees that it has
ended. On a GPU the host looks every few tokens, and queues the next few first, so the card never waits for it.
When the pool is full, the youngest sequence gives way, and its keys are computed again when its turn comes.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from minirl.clock import clock
from minirl.config import RolloutConfig
from minirl.data.episode import Episode, by_group
from minirl.errors import UserError
from minirl.model.architecture import Architecture
from minirl.model.head import Softmax
from minirl.progress import progress
from minirl.rollout.kv_pool import LEAST_HEADROOM, Completion, Extent, KVPool
from minirl.rollout.picking import Picker
from minirl.rollout.runner import Cursor, Prefix, Runner

_TOKENS_BETWEEN_LOOKS = 4
_HEADROOM_TO_JOIN = 2 * LEAST_HEADROOM  # or a sequence that has just given way would come straight back
_Running = dict[Completion, Episode]  # oldest first
_Queued = tuple[list[Completion], Callable[[], Tensor]]


@dataclass(frozen=True)
class Capacity:
    batch: int
    pool_tokens: int
    prefill_tokens: int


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
        self._shape, self._pool = shape, KVPool(shape, capacity.pool_tokens, dtype, softmax.unknown.device)
        self._runner = Runner(shape, self._pool, Picker(config, softmax), capacity.batch)
        self._stride, self._looks_behind = (_TOKENS_BETWEEN_LOOKS, 1) if self._runner.uses_graphs else (1, 0)
        self._waiting: deque[list[Episode]] = deque()
        self._running: _Running = {}
        self._queued: deque[_Queued] = deque()  # decode steps whose results the host has yet to look at

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._runner.load(weights)

    def release(self) -> None:
        """Give up nearly all memory, until the next `load`."""
        self._runner.release()

    def generate(self, episodes: Sequence[Episode], enough: Callable[[], bool] = lambda: False) -> Iterator[Episode]:
        """Go on with the unfinished episodes, in order, and yield each as it ends. Stop once there is `enough`."""
        self.add(episodes)
        while self.is_busy and not enough():
            yield from self.advance()
        yield from self.stop()

    def add(self, episodes: Iterable[Episode], first: bool = False) -> None:
        """Put the unfinished ones in line: at its end, or `first`."""
        parts = [
            part for group in by_group(each for each in episodes if not each.finish) for part in self._parts(group)
        ]
        self._waiting = deque([*parts, *self._waiting] if first else [*self._waiting, *parts])

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def advance(self) -> list[Episode]:
        """Queue a few more tokens for each running episode. Gives those that are now seen to have ended."""
        progress.check_stop()
        self._schedule()
        if extents := [extent for extent in self._running if extent.filled < extent.most]:
            self._queued.append((extents, self._decode(extents)))
        progress.tick()
        return self._look(leaving=self._looks_behind if extents else 0)

    def stop(self) -> list[Episode]:
        """Let go of all episodes. Gives those that ended in the last tokens."""
        ended = self._look(leaving=0)
        self._waiting, self._running = deque(), {}
        return ended

    def _extents(self, group: list[Episode]) -> _Running:
        """The newest token has no slot until it is fed. So the prompt's last is in each completion's extent."""
        prefix = Extent(most=len(group[0].prompt_ids) - 1, filled=len(group[0].prompt_ids) - 1)
        return {Completion(self._max_new_tokens, len(e.completion_ids), prefix=prefix): e for e in group}

    def _parts(self, group: list[Episode]) -> list[list[Episode]]:
        """A group shares one prefill, unless even an idle sampler could not hold all of it."""
        room = self._pool.slots - (len(group[0].prompt_ids) - 1)
        if room < self._max_new_tokens:
            raise ValueError(f"A prompt of {len(group[0].prompt_ids)} tokens leaves too little of {self._capacity}.")
        size = min(
            self._capacity.batch, room // max(extent.wants(_HEADROOM_TO_JOIN) for extent in self._extents(group))
        )
        return [group[first : first + size] for first in range(0, len(group), size)]

    def _schedule(self) -> None:
        """Decide which sequences run next, and see that the pool has their keys and room for more."""
        waiting, running, joining = self._waiting, self._running, list[_Running]()
        while waiting and len(running) + len(waiting[0]) <= self._capacity.batch:
            group = self._extents(waiting[0])
            if not self._pool.holds([*running, *group], _HEADROOM_TO_JOIN):
                break
            waiting.popleft()
            running |= group
            joining.append(group)
        if waiting:
            batch_is_full = len(running) + len(waiting[0]) > self._capacity.batch
            clock.counts["held_back_by_decode_batch" if batch_is_full else "held_back_by_kv_pool_tokens"] += (
                self._stride
            )
        while not self._pool.arrange(running, self._stride):
            waiting.appendleft([running.popitem()[1]])
        if joining:
            with clock.charge("prefill"):
                for prefixes in self._prefills(joining):
                    self._runner.prefill(prefixes)
                    progress.check_stop()
                newest = {x.start: (e.completion_ids or e.prompt_ids)[-1] for g in joining for x, e in g.items()}
                self._runner.feed(newest)

    def _prefills(self, groups: list[_Running]) -> Iterator[list[Prefix]]:
        """All but each sequence's newest token, in passes of at most `prefill_tokens`, or of one sequence."""
        prefixes: list[Prefix] = []
        tokens = 0
        for group in groups:
            prefix = None
            for extent, episode in group.items():
                shared, own = episode.prompt_ids[:-1], [episode.prompt_ids[-1], *episode.completion_ids][:-1]
                more = len(own) + len(shared) * (prefix is None)
                if tokens and more and tokens + more > self._capacity.prefill_tokens:
                    yield prefixes
                    prefixes, prefix, tokens = [], None, 0
                if prefix is None:
                    prefixes.append(prefix := Prefix(extent.prefix.start, shared, {}))
                    tokens += len(shared)
                prefix.own[extent.start] = own
                tokens += len(own)
        yield prefixes

    def _decode(self, extents: list[Completion]) -> Callable[[], Tensor]:
        running, steps = self._running, min(self._stride, max(extent.most - extent.filled for extent in extents))
        cursors = [
            Cursor(x.prefix.start, x.prefix.filled, x.start, x.filled, x.most - 1, running[x].seed) for x in extents
        ]
        for extent in extents:
            extent.filled = extent.wants(steps)
        tokens, keys_seen = steps * len(extents), steps * sum(x.prefix.filled + x.filled for x in extents)
        clock.counts["flops"] += self._shape.flops(tokens, tokens, keys_seen)
        clock.counts["decode_steps"] += steps
        clock.counts["decode_rows"] += tokens
        return self._runner.decode(cursors, steps)

    def _look(self, leaving: int) -> list[Episode]:
        ended = []
        while len(self._queued) > leaving:
            extents, results = self._queued.popleft()
            for extent, result in zip(extents, results().tolist(), strict=True):
                if episode := self._running.get(extent):  # unless it has ended, or given way, since it was queued
                    self._extend(episode, *result)
                    if episode.finish:
                        ended.append(self._running.pop(extent))
        return ended

    def _extend(self, episode: Episode, tokens: list[float], logprobs: list[float], entropies: list[float]) -> None:
        """Keep the new tokens up to the episode's end."""
        count = min(len(tokens), self._max_new_tokens - len(episode.completion_ids))
        if not self._end_ids.isdisjoint(tokens[:count]):
            count = 1 + next(place for place, token in enumerate(tokens) if token in self._end_ids)
            episode.finish = "stop"
        elif len(episode.completion_ids) + count == self._max_new_tokens:
            episode.finish = "length"
        if math.isnan(sum(logprobs[:count])):
            raise UserError("The model's logits are not finite. Lower optim.lr, and check the starting weights.")
        episode.completion_ids += map(int, tokens[:count])
        episode.sampled += [True] * count
        episode.logprobs += logprobs[:count]
        episode.entropy += sum(entropies[:count])
