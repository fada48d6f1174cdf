"""The keys and values of all running sequences, allocated once, and handed out in contiguous extents of slots.

A group's prompt has one extent, which its sequences share, and each completion has another. That one starts with a
share of the free slots, and moves when it is outgrown. So the cache holds as many sequences as their present lengths
allow, however high the limit on their lengths is. Layers that keep a state have `seats.py` in place of slots.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from minirl.model.architecture import Architecture
from minirl.model.mixing import KeyCache, new_cache
from minirl.utils.memory import to_device

MIN_HEADROOM = 64  # with less, extents would spend their time moving


@dataclass(eq=False)
class Extent:
    max_length: int
    length: int
    """The slots that are filled, or will be once the queued steps have run."""
    start: int = 0
    capacity: int = 0
    """The slots that it has been given, from `start` on. It is 0 until the extent has a place."""
    cached: int = 0
    """How many of its first slots needed no prefill when it joined the batch, because they had been kept."""

    @property
    def slots(self) -> np.ndarray:
        return np.arange(self.start, self.start + self.length)

    def length_after(self, tokens: int) -> int:
        return min(self.max_length, self.length + tokens)


@dataclass(eq=False)
class CompletionExtent(Extent):
    prefix: Extent = field(kw_only=True)
    """Its prompt's extent, which stays for as long as any of the prompt's completions does."""
    seat: int = 0


class KVCache:
    def __init__(
        self, model_config: Architecture, slots: int, seats: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.slots, self.seats = slots, seats
        self.padding_slot, self.padding_seat = slots, seats  # there is one more of each, for the rows that pad a batch
        self.layers = [new_cache(layer.mixer, slots + 1, seats + 1, dtype, device) for layer in model_config.layers]
        self.tensors = list(itertools.chain(*self.layers))
        self._by_slot = [tensor for layer in self.layers if isinstance(layer, KeyCache) for tensor in layer]
        # At a completion's start, this has the token that it is fed next. The host learns of that only later.
        self.next_tokens = torch.zeros(slots + 1, dtype=torch.int64, device=device)

    def allocate(self, completions: Collection[CompletionExtent], steps: int) -> bool:
        """Give each completion room for `steps` more tokens, or return False if they do not fit. All else is freed."""
        extents = _with_prefixes(completions)
        outgrown = [extent for extent in extents if extent.capacity < extent.length_after(steps)]
        if not outgrown:
            return True
        if slots_needed(completions, MIN_HEADROOM) > self.slots:
            return False
        free = self.slots - sum(extent.length for extent in extents)
        headroom = max(MIN_HEADROOM, free // (2 * len(completions)))  # the other half is for those yet to come
        return self._move(outgrown, set(extents) - set(outgrown), headroom) or self._move(extents, (), headroom)

    def _move(self, extents: Sequence[Extent], staying: Collection[Extent], headroom: int) -> bool:
        """Move each extent into the first gap that holds it. If one finds no gap, move none and return False."""
        edges = sorted(edge for extent in staying for edge in (extent.start, extent.start + extent.capacity))
        gap_starts, gap_ends = [0, *edges[1::2]], [*edges[::2], self.slots]
        gaps = [[first, end] for first, end in zip(gap_starts, gap_ends, strict=True)]
        starts = {}
        for extent in extents:
            capacity = extent.length_after(headroom)
            gap = next((gap for gap in gaps if gap[1] - gap[0] >= capacity), None)
            if gap is None:
                return False
            starts[extent] = gap[0]
            gap[0] += capacity

        # One that has come back with a reply can be longer than its old place.
        filled = {extent: np.arange(min(extent.length, extent.capacity)) for extent in extents if extent.capacity}
        if filled:
            old_slots = np.concatenate([extent.start + offsets for extent, offsets in filled.items()])
            new_slots = np.concatenate([starts[extent] + offsets for extent, offsets in filled.items()])
            old, new = to_device(np.stack([old_slots, new_slots]), self.next_tokens.device)
            for tensor in [self.next_tokens, *self._by_slot]:
                tensor[new] = tensor[old]  # by way of a copy, so the two may overlap
        for extent, start in starts.items():
            extent.start = start
            extent.capacity = extent.length_after(headroom)
        return True


def slots_needed(completions: Collection[CompletionExtent], headroom: int) -> int:
    return sum(extent.length_after(headroom) for extent in _with_prefixes(completions))


def _with_prefixes(completions: Collection[CompletionExtent]) -> list[Extent]:
    return [*dict.fromkeys(extent.prefix for extent in completions), *completions]
