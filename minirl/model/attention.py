"""Causal attention over packed tokens, and over the KV cache. Each has a fast path beside a portable one.

A group is packed as its shared prefix once, and then each sequence's suffix. Queries stay in that order. Keys and
values are gathered, so that each sequence's are the prefix's followed by its suffix's. One causal call then serves all
of them, and autograd sums the prefix's gradient. Where it can, the fast path trains with `tiled_attention.py` instead.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minirl.utils.memory import to_device
from minirl.utils.private_torch import flash_attention

Attention = Callable[..., Tensor]  # q [T, H, d], k and v [T, G, d], and maybe a `window` -> [T, H, d]
Groups = Sequence[tuple[int, Sequence[int]]]  # each group of a pack: its prefix's length, and its suffixes' lengths


def within(window: int | None, attention: Any) -> Any:
    """Return the attention in which a token sees only the last `window` keys, its own among them."""
    return functools.partial(attention, window=window) if window else attention


def uses_flash(device: torch.device) -> bool:
    """Return whether the fast path is on. It follows torch's switch, which `compiling.portable_kernels` turns off."""
    return device.type == "cuda" and torch.backends.cuda.flash_sdp_enabled()


def keys_seen(groups: Groups) -> int:
    """Return the number of keys that a query sees, summed over the queries."""
    prefixes = sum(keys_seen_after(0, prefix_length) for prefix_length, _ in groups)
    return prefixes + sum(keys_seen_after(prefix, length) for prefix, lengths in groups for length in lengths)


def keys_seen_after(earlier: int, queries: int) -> int:
    """Return `keys_seen` for consecutive queries that follow `earlier` tokens of their sequence."""
    return queries * earlier + queries * (queries + 1) // 2


class GatheredAttention:
    """Attention for consecutive runs of queries. Each has its own rows of the keys, of which the last are its own."""

    def __init__(self, query_lengths: list[int], keys: Sequence[np.ndarray], device: torch.device) -> None:
        self.flash = uses_flash(device)
        self.query_lengths = query_lengths
        self.key_lengths = [len(indices) for indices in keys]
        self.key_rows = to_device(np.concatenate(keys), device)
        self.cu_seqlens_q = to_device(np.cumsum([0, *self.query_lengths], dtype=np.int32), device)
        self.cu_seqlens_k = to_device(np.cumsum([0, *self.key_lengths], dtype=np.int32), device)
        # These are upper bounds. Flash takes a bound of 1 to mean decoding, where it has no backward pass.
        self.max_seqlen_q = max(2, *self.query_lengths)
        self.max_seqlen_k = max(2, *self.key_lengths)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int = 0) -> Tensor:
        k, v = k.index_select(0, self.key_rows), v.index_select(0, self.key_rows)
        if self.flash:
            lengths = self.cu_seqlens_q, self.cu_seqlens_k, self.max_seqlen_q, self.max_seqlen_k
            return flash_attention(q, k, v, *lengths, window)
        # The kernel that older GPUs have needs a key for each head. Without it, all scores would be held at once.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        sequences = zip(q.split(self.query_lengths), k.split(self.key_lengths), v.split(self.key_lengths), strict=True)
        return torch.cat([_attend_one(*sequence, window) for sequence in sequences])


class PackedAttention(GatheredAttention):
    """Attention for packed groups, in which each suffix sees its group's prefix and itself."""

    def __init__(self, groups: Groups, device: torch.device) -> None:
        query_lengths, keys = [], []
        start = 0
        for prefix_length, suffix_lengths in groups:
            prefix = np.arange(start, start + prefix_length)
            start += prefix_length
            if prefix_length:
                query_lengths.append(prefix_length)
                keys.append(prefix)
            for length in suffix_lengths:
                query_lengths.append(length)
                keys.append(np.concatenate([prefix, np.arange(start, start + length)]))
                start += length
        super().__init__(query_lengths, keys, device)


def _attend_one(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """Return causal attention for one sequence, whose last query lines up with its last key."""
    prefix_length, slides, mask = len(k) - len(q), 0 < window < len(k), None
    if prefix_length or slides:
        mask = q.new_ones(len(q), len(k), dtype=torch.bool).tril(prefix_length)
        mask = mask.triu(prefix_length - window + 1) if slides else mask
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)[0].transpose(0, 1)


@dataclass
class PrefillAttention:
    """Attention that puts the new keys and values in `slots` of one layer's KV cache, and then reads all from there."""

    keys: Tensor  # [S, G, d]
    values: Tensor
    gathered: GatheredAttention
    slots: Tensor  # [T]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int = 0) -> Tensor:
        self.keys[self.slots], self.values[self.slots] = k, v
        return self.gathered(q, self.keys, self.values, window)


@dataclass
class DecodeAttention:
    """Attention for one new token of each sequence, over its two extents of one layer's KV cache."""

    keys: Tensor  # [S, G, d]
    values: Tensor
    spans: Tensor
    """[B, 4]: the start and the length of the shared prefix, and then of the sequence's suffix so far."""
    reads: Tensor | tuple[Tensor, Tensor]
    """What `keys_to_read` gives for the spans: the kernel's programs, or on the portable path `key_slots`."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int = 0) -> Tensor:
        new_slots = self.spans[:, 2] + self.spans[:, 3]
        self.keys[new_slots], self.values[new_slots] = k, v
        if isinstance(self.reads, Tensor):
            return _flash_decode(q, self.keys, self.values, self.reads, window)
        slots, mask = self.reads
        if window:
            newest = self.spans[:, 1] + self.spans[:, 3]
            mask = mask & (torch.arange(mask.shape[1], device=mask.device) > newest[:, None] - window)
        queries = q.unflatten(1, (k.shape[1], -1))  # the heads that share a key pass for as many queries
        keys, values = (x[slots].transpose(1, 2) for x in (self.keys, self.values))
        return F.scaled_dot_product_attention(queries, keys, values, mask[:, None, None]).flatten(1, 2)


def keys_to_read(spans: Tensor, kv_heads: int) -> Tensor | tuple[Tensor, Tensor]:
    """Return the work of the fast path's programs, or else `key_slots`. A decode step does this once for all layers."""
    if not uses_flash(spans.device):
        return key_slots(spans)
    from minirl.model.decode_kernel import cut_into_parts  # Triton comes only with torch's CUDA builds

    return cut_into_parts(spans.contiguous(), kv_heads)


def key_slots(spans: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slots of each sequence's keys, padded to the longest, and which of them are not padding.

    This waits for the GPU.
    """
    prefix_start, prefix_length, start, length = spans.split(1, dim=1)
    newest = prefix_length + length
    columns = torch.arange(int(newest.max()) + 1, device=spans.device)
    positions = columns.minimum(newest)
    return positions + torch.where(positions < prefix_length, prefix_start, start - prefix_length), columns <= newest


@torch.library.custom_op("minirl::flash_decode", mutates_args=())
def _flash_decode(q: Tensor, keys: Tensor, values: Tensor, programs: Tensor, window: int) -> Tensor:
    """This is an operator, so that the compiler calls it as it is. It counts in `programs`, and leaves it as it was."""
    from minirl.model.decode_kernel import attend

    return attend(q.contiguous(), keys, values, programs, window)


_flash_decode.register_fake(lambda q, *_: q.new_empty(q.shape))
