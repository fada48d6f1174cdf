"""What each layer's token mixer caches, and what it is given in training, in a prefill and in a decode step.

Attention caches keys and values in a slot for each token. DeltaNet caches a tail and a state in a seat for each
sequence. The sampler hands out slots and seats, and only this file knows which layers use which.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minirl.model.architecture import Architecture, AttentionSpec, DeltaNetSpec
from minirl.model.attention import (
    Attention,
    DecodeAttention,
    GatheredAttention,
    Groups,
    PackedAttention,
    PrefillAttention,
    keys_to_read,
    uses_flash,
)
from minirl.model.recurrence import DecodeRecurrence, PackedRecurrence, PrefillRecurrence, Recurrence, SeatedRuns
from minirl.model.tiled_attention import TiledAttention, has_tiled_kernel

Mixing = Attention | Recurrence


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


def for_training(model_config: Architecture, groups: Groups, device: torch.device) -> list[Mixing]:
    """Return each layer's mixing for a pack of groups. All layers of a kind share one."""
    recurrence = functools.cache(lambda conv_size: PackedRecurrence(groups, conv_size, device))
    tiled = functools.cache(lambda heads_per_key: TiledAttention(groups, heads_per_key, device))
    packed = functools.cache(lambda: PackedAttention(groups, device))

    def mixing(spec: AttentionSpec | DeltaNetSpec) -> Mixing:
        if isinstance(spec, DeltaNetSpec):
            return recurrence(spec.conv_size)
        return tiled(spec.num_heads // spec.num_kv_heads) if _is_tiled(spec, device) else packed()

    return [mixing(layer.mixer) for layer in model_config.layers]


def copies_keys(model_config: Architecture, device: torch.device) -> bool:
    """Return whether training copies a prefix's keys for each of its suffixes, in any layer."""
    mixers = (layer.mixer for layer in model_config.distinct_layers)
    return any(isinstance(spec, AttentionSpec) and not _is_tiled(spec, device) for spec in mixers)


def _is_tiled(spec: AttentionSpec, device: torch.device) -> bool:
    return uses_flash(device) and has_tiled_kernel(spec)


def for_prefill(
    caches: Sequence[LayerCache], attention: GatheredAttention, slots: Tensor, seats: Sequence[Sequence[int]]
) -> list[Mixing]:
    """Each token has one of the `slots`, and each of the attention's runs has the `seats` of its sequences."""
    runs = functools.cache(lambda tail_size: SeatedRuns(attention.query_lengths, seats, tail_size, slots.device))
    return [
        PrefillRecurrence(*cache, runs(cache.tails.shape[1]))
        if isinstance(cache, StateCache)
        else PrefillAttention(*cache, attention, slots)
        for cache in caches
    ]


def for_decoding(caches: Sequence[LayerCache], spans: Tensor, seats: Tensor) -> list[Mixing]:
    reads = functools.cache(lambda kv_heads: keys_to_read(spans, kv_heads))
    return [
        DecodeRecurrence(*cache, seats)
        if isinstance(cache, StateCache)
        else DecodeAttention(*cache, spans, reads(cache.keys.shape[1]))
        for cache in caches
    ]
