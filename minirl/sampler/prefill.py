"""Prefill in chunks: the tokens that the cache lacks are cut into batches of a bounded size.

A chunk reads all that came before it from the cache. So a long prompt needs no more memory than a short one, a group's
prompt is computed once, and a sequence whose keys were kept brings only its new tokens.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from minirl.episode import Episode
from minirl.sampler.kv_cache import CompletionExtent, Extent

KEYS_PER_TOKEN = 16  # attention gathers each chunk's keys for one layer at a time, so those have a budget too


class Chunk(NamedTuple):
    """Consecutive tokens of a group's prefix, or of one sequence's suffix."""

    tokens: list[int]
    slots: np.ndarray
    """Those of the whole sequence so far, so the last are the chunk's own."""
    owners: Mapping[CompletionExtent, Episode]
    """The sequences that have these tokens."""

    @property
    def first_position(self) -> int:
        return len(self.slots) - len(self.tokens)


def prefill_batches(admitted: Mapping[CompletionExtent, Episode], budget: int) -> Iterator[list[Chunk]]:
    """Yield all tokens that these sequences have yet to cache, but each one's newest, at most `budget` at a time."""
    groups: dict[Extent, dict[CompletionExtent, Episode]] = {}
    for extent, episode in admitted.items():
        groups.setdefault(extent.prefix, {})[extent] = episode
    prefixes = (
        Chunk(next(iter(owners.values())).prompt_ids[prefix.cached : -1], prefix.slots, owners)
        for prefix, owners in groups.items()
    )
    suffixes = (
        Chunk(_suffix(episode)[extent.cached :], np.concatenate([extent.prefix.slots, extent.slots]), {extent: episode})
        for extent, episode in admitted.items()
        if extent.cached < extent.length
    )
    yield from _in_batches(prefixes, budget)
    yield from _in_batches(suffixes, budget)  # never beside their prefix, whose last state they may need


def _suffix(episode: Episode) -> list[int]:
    return [episode.prompt_ids[-1], *episode.completion_ids][:-1]


def _in_batches(wholes: Iterable[Chunk], budget: int) -> Iterator[list[Chunk]]:
    """Cut each into chunks. One that is cut fills its batch, so no batch has two chunks of a sequence."""
    batch: list[Chunk] = []
    tokens = keys = 0
    for whole in wholes:
        done = 0
        while done < len(whole.tokens):
            if batch and (tokens == budget or keys + len(whole.slots) > KEYS_PER_TOKEN * budget):
                yield batch
                batch, tokens, keys = [], 0, 0
            own = whole.tokens[done : done + budget - tokens]
            done += len(own)
            batch.append(Chunk(own, whole.slots[: whole.first_position + done], whole.owners))
            tokens, keys = tokens + len(own), keys + len(batch[-1].slots)
    if batch:
        yield batch
