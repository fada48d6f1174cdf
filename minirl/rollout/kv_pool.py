"""The keys and values of all running sequences, allocated once. A sequence owns one contiguous extent."""

import torch

from minirl.model.architecture import Architecture


class KVPool:
    def __init__(self, shape: Architecture, slots: int, dtype: torch.dtype, device: torch.device) -> None:
        self.slots = slots
        self.scratch = slots  # one slot more, for the rows that pad a batch
        size = slots + 1, shape.kv_heads, shape.head_width
        self.blocks = [
            (torch.zeros(size, dtype=dtype, device=device), torch.zeros(size, dtype=dtype, device=device))
            for _ in range(shape.blocks)
        ]
        self._taken: dict[int, int] = {}  # start: length

    def reserve(self, count: int, length: int) -> list[int] | None:
        """The starts of `count` new extents in the first gaps that hold them, or None if not all fit."""
        starts: list[int] = []
        gap_start = 0
        for start, taken in [*sorted(self._taken.items()), (self.slots, 0)]:
            starts += range(gap_start, start - length + 1, length)[: count - len(starts)]
            gap_start = start + taken
        if len(starts) < count:
            return None
        self._taken.update(dict.fromkeys(starts, length))
        return starts

    def release(self, start: int) -> None:
        del self._taken[start]

    def release_all(self) -> None:
        self._taken.clear()
