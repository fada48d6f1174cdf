"""What each layer's token mixer caches, and what it is given in training, in a prefill and in a decode step.

Attention caches keys and values in a slot for each token. DeltaNet caches a tail and a state in a seat for each
sequence. The sampler hands out slots and seats, and only this file knows which layers use which.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minirl.model.architecture import Architecture, AttentionSpec, DeltaNetSpec
from minirl.model.attention import Attention, DecodeAttention, PackedAttention, PrefillAttention, key_slots, uses_flash
from minirl.model.recurrence import DecodeRecurrence, PackedRecurrence, PrefillRecurrence, Recurrence

Mixing = Attention | Recurrence
Layout = Sequence[tuple[int, Sequence[int]]]  # for each group, the length of its prefix and those of its suffixes


class KeyCache(NamedTuple):
    keys: Tensor
    values: Tensor


class StateCache(NamedTuple):
    tails: Tensor
    states: Tensor


LayerCache = KeyCache | StateCache


def new_cache(
    spec: AttentionSpec | DeltaNetSpec, slots: int, seats: int, dtype: torch.dtype, device: torch.device
) -> LayerCache:
    if isinstance(spec, AttentionSpec):
        keys = torch.zeros(slots, spec.num_kv_heads, spec.head_dim, dtype=dtype, device=device)
        return KeyCache(keys, torch.zeros_like(keys))
    tails = torch.zeros(seats, spec.conv_size - 1, spec.qkv_size, dtype=dtype, device=device)
    return StateCache(tails, tails.new_zeros(seats, *spec.state_shape, dtype=torch.float32))


class Pack:
    """The mixing for packed groups. All layers of a kind share its indices."""

    def __init__(self, model_config: Architecture, layout: Layout, device: torch.device) -> None:
        self.attention = PackedAttention([(prefix, list(filter(None, own))) for prefix, own in layout], device)
        self._specs = [layer.mixer for layer in model_config.layers]
        conv_sizes = {spec.conv_size for spec in self._specs if isinstance(spec, DeltaNetSpec)}
        self._recurrences = {size: PackedRecurrence(layout, size, device) for size in conv_sizes}

    def for_training(self) -> list[Mixing]:
        return [self._recurrences[x.conv_size] if isinstance(x, DeltaNetSpec) else self.attention for x in self._specs]

    def for_prefill(self, caches: Sequence[LayerCache], slots: Tensor, seats: Tensor) -> list[Mixing]:
        """Each token has one of the `slots`, and each suffix one of the `seats`."""
        return [
            PrefillRecurrence(*cache, self._recurrences[cache.tails.shape[1] + 1], seats)
            if isinstance(cache, StateCache)
            else PrefillAttention(*cache, self.attention, slots)
            for cache in caches
        ]


def for_decoding(caches: Sequence[LayerCache], spans: Tensor, seats: Tensor) -> list[Mixing]:
    slots = None if uses_flash(spans.device) else key_slots(spans)
    return [
        DecodeRecurrence(*cache, seats) if isinstance(cache, StateCache) else DecodeAttention(*cache, spans, slots)
        for cache in caches
    ]
