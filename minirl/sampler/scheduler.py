"""Continuous batching: which sequences run, and when they end. `runner.py` does the arithmetic.

Groups join the batch as soon as there is room, and a sequence leaves as soon as the host sees that it has ended.
On a GPU the host reads the results every few tokens, and queues the next few first, so the GPU does not wait for it.
The exception is routing replay, which reads the routes of each prefill at once.
When the KV cache is full, the youngest sequence is preempted, and its keys are recomputed when its turn comes.
"""

import contextlib
import functools
import math
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from minirl.config import RolloutConfig
from minirl.episode import Episode, by_group
from minirl.model.architecture import Architecture
from minirl.model.head import Softmax
from minirl.model.inference import InferenceModel
from minirl.sampler.kept_keys import KeptKeys
from minirl.sampler.kv_cache import MIN_HEADROOM, CompletionExtent, Extent, KVCache, slots_needed
from minirl.sampler.prefill import prefill_batches
from minirl.sampler.route_recorder import RouteRecorder
from minirl.sampler.runner import MAX_STEPS, Cursor, Runner
from minirl.sampler.sampling import SamplingParams
from minirl.sampler.seats import Seats
from minirl.sampler.stop_strings import Decode, StopStrings
from minirl.utils.errors import FP16_HINT, Diverged
from minirl.utils.phases import phase

_HEADROOM_TO_ADMIT = 2 * MIN_HEADROOM  # or a sequence that has just been preempted would come straight back
_Batch = dict[CompletionExtent, Episode]  # oldest first
_Queued = tuple[list[CompletionExtent], Callable[[], Tensor]]


@dataclass(frozen=True)
class Capacity:
    batch: int
    cache_tokens: int
    prefill_tokens: int


class Scheduler:
    """The sampler, as the rest of the package sees it. It extends episodes until they end."""

    def __init__(
        self,
        model_config: Architecture,
        config: RolloutConfig,
        softmax: Softmax,
        end_ids: Iterable[int],
        capacity: Capacity,
        dtype: torch.dtype,
        check_stop: Callable[[], None] = lambda: None,
        decode: Decode | None = None,
        shared_base: Mapping[str, nn.Parameter] | None = None,
    ) -> None:
        """`check_stop` is called every few tokens, and raises to end the sampling. Stop strings need `decode`.

        With LoRA, the sampler can run on a `shared_base` that the trainer holds, in place of a copy.
        """
        self._model_config = model_config
        self._softmax = softmax
        self._search_for = functools.lru_cache(lambda strings: StopStrings(strings, decode))  # each learns as it goes
        self._end_ids = set(end_ids)
        self.max_turn_tokens = 0  # above 0, the most tokens after an episode's last observation
        self.expects_turns = False  # whether an episode that has ended may be added again, with a reply
        self._capacity = capacity
        self.check_stop = check_stop
        device = softmax.unknown.device
        model = InferenceModel(model_config, dtype, device, config.weights == "int8", shared_base)
        self._cache = KVCache(model_config, capacity.cache_tokens, capacity.batch, dtype, device)
        self._seats = Seats(self._cache, self._end_ids)
        self._runner = Runner(model, self._cache, self._seats, SamplingParams.of(config, softmax), capacity.batch)
        self._configure(config)
        self.layers = self._runner.layers
        self.counts: Counter[str] = Counter()  # of the work done, for the speed metrics
        self._steps_per_decode = MAX_STEPS if self._runner.uses_graphs else 1
        self._decodes_ahead = 1 if self._runner.uses_graphs else 0
        self._waiting: deque[list[Episode]] = deque()
        self._running: _Batch = {}
        self._kept = KeptKeys()
        self._queued: deque[_Queued] = deque()  # decodes whose results the host has yet to read

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._runner.load(weights)

    def release(self) -> None:
        """Give up nearly all memory, until the next `load`."""
        self._runner.release()

    @contextlib.contextmanager
    def sampling_with(self, config: RolloutConfig) -> Iterator[None]:
        """Inside, sample with another temperature, top-k, top-p, length or stop strings. The sampler has to be idle."""
        before = self.config
        self._configure(config)
        try:
            yield
        finally:
            self._configure(before)

    def _configure(self, config: RolloutConfig) -> None:
        self.config = config
        self._stop_strings = self._search_for(config.stop) if config.stop else None
        self._runner.params = SamplingParams.of(config, self._softmax)
        routes = self._model_config.route_format if config.routing_replay else None
        self._recorder = RouteRecorder(routes, self._softmax.unknown.device) if routes else None

    def generate(self, episodes: Sequence[Episode], enough: Callable[[], bool] = lambda: False) -> Iterator[Episode]:
        """Go on with the unfinished episodes, in order, and yield each as it ends. Stop once there is `enough`."""
        self.add(episodes)
        while self.is_busy and not enough():
            yield from self.advance()
        yield from self.stop()

    def add(self, episodes: Iterable[Episode], first: bool = False) -> None:
        """Put the unfinished episodes in the waiting queue: at its end, or `first`."""
        unfinished = by_group(episode for episode in episodes if not episode.finish)
        groups = [part for group in unfinished for part in self._by_prefix(group)]
        parts = [part for group in groups for part in self._split_to_fit(group)]
        self._waiting = deque([*parts, *self._waiting] if first else [*self._waiting, *parts])

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def advance(self) -> list[Episode]:
        """Queue a few more tokens for each running episode, and return those that are now seen to have ended."""
        self.check_stop()
        self._runner.prepare()
        self._schedule()
        with phase("decode") as decoding:
            extents = [extent for extent in self._running if extent.length < extent.max_length]
            if extents:
                self._queued.append((extents, self._decode(extents)))
            decoding.tick()
        return self._drain(keep=self._decodes_ahead if extents else 0)

    def stop(self) -> list[Episode]:
        """Let go of all episodes, and return those that ended in the last tokens."""
        ended = self._drain(keep=0)
        self._waiting.clear()
        self._running.clear()
        self._kept.clear()
        self.expects_turns = False
        return ended

    def forget(self, episode: Episode) -> None:
        """Free any keys that were kept for an episode's next turn."""
        self._kept.forget(episode)

    def _by_prefix(self, group: list[Episode]) -> list[list[Episode]]:
        """Divide a group whose episodes have different first observations, and so different prompts, or routes in them.

        One whose state was kept goes alone, since the others need the prompt's state computed again.
        """
        parts: dict[Hashable, list[Episode]] = {}
        for episode in group:
            kept_state = self._kept.find(episode) if self._seats.has_states else None
            parts.setdefault(kept_state or (episode.first_observation, episode.prompt_routes_hash), []).append(episode)
        return list(parts.values())

    def _split_to_fit(self, group: list[Episode]) -> list[list[Episode]]:
        """Keep a group whole, so that it shares one prefill, unless even an idle sampler could not hold all of it."""
        room = self._cache.slots - (len(group[0].prompt_ids) - 1)
        if room < self.config.max_new_tokens:
            raise ValueError(f"A prompt of {len(group[0].prompt_ids)} tokens leaves too little of {self._capacity}.")
        longest = max(len(episode.completion_ids) for episode in group)
        size = min(self._capacity.batch, room // min(self.config.max_new_tokens, longest + _HEADROOM_TO_ADMIT))
        return [group[first : first + size] for first in range(0, len(group), size)]

    def _schedule(self) -> None:
        """Decide which sequences run next, and see that the KV cache has their keys and room for more."""
        admitted = self._admit() if self._waiting else {}
        while not self._cache.allocate([*self._running, *self._kept.extents], self._steps_per_decode):
            evicted = self._kept.evict_oldest() if self._kept else self._preempt()
            self.counts["evicted_tokens"] += evicted.length
        if admitted:
            self._prefill(admitted)

    def _admit(self) -> _Batch:
        """Start waiting groups in order, for as long as the batch and the KV cache have room, and return them."""
        admitted: _Batch = {}
        free = self._cache.slots - slots_needed(self._running, _HEADROOM_TO_ADMIT)
        while self._waiting:
            group = self._new_extents(self._waiting[0])
            free -= slots_needed(group, _HEADROOM_TO_ADMIT)
            batch_is_full = len(self._running) + len(group) > self._capacity.batch
            if batch_is_full or free < 0:
                setting = "decode_batch" if batch_is_full else "kv_pool_tokens"
                self.counts[f"held_back_by_{setting}"] += self._steps_per_decode
                break
            episodes = self._waiting.popleft()
            for episode in episodes:
                self._kept.forget(episode)
            if self._recorder:
                self._recorder.admit(episodes)
            self._running |= group
            admitted |= group
        return admitted

    def _preempt(self) -> CompletionExtent:
        """Send the youngest running sequence back to the front of the waiting queue. Return the slots that it frees."""
        extent, episode = self._running.popitem()
        self._waiting.appendleft([episode])
        return extent

    def _new_extents(self, group: list[Episode]) -> _Batch:
        # The newest token has no slot until it is fed. So the prompt's last one is in each completion's extent.
        prefix_length, kept = len(group[0].prompt_ids) - 1, list(map(self._kept.find, group))
        prefix = next((extent.prefix for extent in kept if extent), Extent(prefix_length, prefix_length))
        extents: _Batch = {}
        for old, episode in zip(kept, group, strict=True):
            max_length, length = self._max_length(episode), len(episode.completion_ids)
            assert length < max_length, "an unfinished episode with no room for a token would never end"
            extent = old or CompletionExtent(max_length, length, prefix=prefix)
            extents[replace(extent, max_length=max_length, length=length, prefix=prefix)] = episode
        return extents

    def _max_length(self, episode: Episode) -> int:
        if not self.max_turn_tokens:
            return self.config.max_new_tokens
        turn_start = len(episode.completion_ids) - len(episode.last_turn)
        return min(self.config.max_new_tokens, turn_start + self.max_turn_tokens)

    def _prefill(self, admitted: _Batch) -> None:
        with phase("prefill"):
            self._seats.assign(admitted, self._running, self._kept)
            for chunks in prefill_batches(admitted, self._capacity.prefill_tokens):
                with self._recorder.prefill(chunks) if self._recorder else contextlib.nullcontext() as routing:
                    self.counts["flops"] += self._runner.prefill(chunks, routing)
                self.counts["prefill_tokens"] += sum(len(chunk.tokens) for chunk in chunks)
                self.check_stop()
            self._runner.feed({extent.start: (e.completion_ids or e.prompt_ids)[-1] for extent, e in admitted.items()})

    def _decode(self, extents: list[CompletionExtent]) -> Callable[[], Tensor]:
        steps = min(self._steps_per_decode, max(extent.max_length - extent.length for extent in extents))
        cursors = []
        keys_seen = 0
        for extent in extents:
            prefix, seed = extent.prefix, self._running[extent].seed
            span = prefix.start, prefix.length, extent.start, extent.length
            cursors.append(Cursor(*span, extent.max_length - 1, seed, extent.seat))
            extent.length = extent.length_after(steps)
            keys_seen += steps * (prefix.length + extent.length)
        tokens = steps * len(extents)
        self.counts["flops"] += round(self._model_config.flops(tokens, tokens, keys_seen))
        self.counts["decode_steps"] += steps
        self.counts["decode_rows"] += tokens
        return self._runner.decode(cursors, steps)

    def _drain(self, keep: int) -> list[Episode]:
        """Read the results of all queued decodes but the newest `keep`, and return the episodes that have ended."""
        ended = []
        while len(self._queued) > keep:
            extents, wait_for_results = self._queued.popleft()
            results = wait_for_results()
            tokens, logprobs, entropies = results[..., :3].unbind(dim=-1)
            rows = zip(tokens.long().tolist(), logprobs.tolist(), entropies.tolist(), strict=True)
            for extent, row, experts in zip(extents, rows, results.numpy()[..., 3:], strict=True):
                if episode := self._running.get(extent):  # unless it has ended, or been preempted, since it was queued
                    self._extend(episode, extent.max_length, *row)
                    if self._recorder:
                        self._recorder.decoded(episode, experts)
                    if episode.finish:
                        ended.append(self._retire(extent))
        return ended

    def _retire(self, extent: CompletionExtent) -> Episode:
        episode = self._running.pop(extent)
        if self.expects_turns and self._seats.can_be_kept(episode.completion_ids, extent):
            self._kept.keep(episode, extent)
        return episode

    def _extend(
        self, episode: Episode, max_length: int, tokens: list[int], logprobs: list[float], entropies: list[float]
    ) -> None:
        """Append the new tokens to the episode, up to its end."""
        count = max_length - len(episode.completion_ids)
        if count <= len(tokens):
            episode.finish = "length"
        if not self._end_ids.isdisjoint(tokens[:count]):
            count = next(count for count, token in enumerate(tokens, 1) if token in self._end_ids)
            episode.finish = "stop"
        if self._stop_strings and (until_stop := self._stop_strings.tokens_until_stop(episode, tokens[:count])):
            count, episode.finish = until_stop, "stop"
        if episode.finish:
            tokens, logprobs, entropies = tokens[:count], logprobs[:count], entropies[:count]
        episode.completion_ids += tokens
        episode.sampled += [True] * len(tokens)
        episode.logprobs += logprobs
        episode.entropies += entropies
        if math.isnan(sum(entropies)):
            is_fp16 = self._cache.tensors[0].dtype == torch.float16
            hint = FP16_HINT if is_fp16 else ""
            raise Diverged(f"The model's logits are not finite. Lower optim.lr, and check the starting weights.{hint}")
