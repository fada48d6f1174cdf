"""Where layers keep a state in place of keys, each running sequence has a seat for it. Other models need none of this.

A row decodes on for a few steps after its end token, until the host has seen it. Extra keys do no harm, but a state
would move past the turn's end. So the GPU itself freezes the seat at that token, and the next turn goes on from there.
"""

from collections.abc import Collection, Iterable

import numpy as np
import torch
from torch import Tensor

from minirl.model.mixing import StateCache
from minirl.sampler.kept_keys import KeptKeys
from minirl.sampler.kv_cache import CompletionExtent, KVCache
from minirl.utils.memory import to_device


class Seats:
    def __init__(self, cache: KVCache, end_ids: Iterable[int]) -> None:
        self._count, self._padding_seat, self._device = cache.seats, cache.padding_seat, cache.next_tokens.device
        self._tensors = [tensor for layer in cache.layers if isinstance(layer, StateCache) for tensor in layer]
        self.has_states = bool(self._tensors)
        self._end_ids = list(end_ids)
        self._end_ids_on_device = torch.tensor(self._end_ids, dtype=torch.int64, device=self._device)
        self._is_frozen = torch.zeros(cache.seats + 1, dtype=torch.bool, device=self._device)

    def assign(
        self, admitted: Collection[CompletionExtent], running: Collection[CompletionExtent], kept: KeptKeys
    ) -> None:
        """Seat those that have just joined the `running`. Unless its state was kept, a sequence gets an empty one.

        There are only as many seats as rows in a batch. If none is free, the oldest of the `kept` loses its own.
        """
        if not self.has_states:
            return
        new = dict.fromkeys(extent for extent in admitted if not extent.cached)
        free = set(range(self._count)) - {extent.seat for extent in [*running, *kept.extents] if extent not in new}
        for extent in new:
            extent.seat = free.pop() if free else kept.evict_oldest().seat
        self._is_frozen.index_fill_(0, self._index(admitted), False)
        emptied = self._index(new)
        for tensor in self._tensors:
            tensor.index_fill_(0, emptied, 0)

    def to_advance(self, seats: Tensor) -> Tensor:
        """Return the seats that a decode step may change. A row whose own is frozen gets the padding's."""
        return seats.masked_fill(self._is_frozen[seats], self._padding_seat) if self.has_states else seats.clone()

    def freeze_ended(self, seats: Tensor, tokens: Tensor) -> None:
        if self.has_states:
            self._is_frozen[seats] |= (tokens[:, None] == self._end_ids_on_device).any(dim=1)

    def can_be_kept(self, completion_ids: list[int], extent: CompletionExtent) -> bool:
        """Return whether a sequence that has ended has no state, or one that covers just the tokens with kept keys."""
        was_frozen = completion_ids[-1] in self._end_ids
        return not self.has_states or (was_frozen and len(completion_ids) < extent.max_length)

    def _index(self, extents: Iterable[CompletionExtent]) -> Tensor:
        return to_device(np.array([extent.seat for extent in extents], np.int64), self._device)
