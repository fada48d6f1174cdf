"""Causal attention over packed tokens, and over a KV pool. Each has a flash path beside a portable one.

A group is packed as its shared prefix once, then each episode's own tokens. Queries stay in that
order. Keys and values are gathered, so that each episode's are the prefix's followed by its own.
One causal call then serves all of them, and autograd sums the prefix's gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # q [T, H, d], k and v [T, G, d] -> [T, H, d]


def uses_flash(x: Tensor) -> bool:
    return x.is_cuda and x.dtype != torch.float32


class PackedAttention:
    """Attention for groups, each given as (the length of its prefix, the lengths of its episodes)."""

    def __init__(self, groups: Sequence[tuple[int, Sequence[int]]], device: torch.device) -> None:
        self.query_lengths: list[int] = []
        keys, end = [], 0
        for shared, own_lengths in groups:
            prefix = np.arange(end, end := end + shared)
            if shared:
                self.query_lengths.append(shared)
                keys.append(prefix)
            for length in own_lengths:
                self.query_lengths.append(length)
                keys.append(np.concatenate([prefix, np.arange(end, end := end + length)]))
        self.key_lengths = [len(indices) for indices in keys]
        self.key_rows = torch.from_numpy(np.concatenate(keys)).to(device, non_blocking=True)
        self.query_starts, self.key_starts = (
            torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)).to(device, non_blocking=True)
            for lengths in (self.query_lengths, self.key_lengths)
        )
        # Upper bounds. Flash takes a bound of 1 to mean decoding, where it has no backward pass.
        self.most_queries, self.most_keys = max(2, *self.query_lengths), max(2, *self.key_lengths)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = k.index_select(0, self.key_rows), v.index_select(0, self.key_rows)
        if uses_flash(q):
            return _flash(q, k, v, self.query_starts, self.key_starts, self.most_queries, self.most_keys)
        outputs = []
        parts = q.split(self.query_lengths), k.split(self.key_lengths), v.split(self.key_lengths)
        for queries, keys, values in zip(*parts, strict=True):
            visible = q.new_ones(len(queries), len(keys), dtype=torch.bool).tril(len(keys) - len(queries))
            outputs.append(_portable(queries[None], keys[None], values[None], visible)[0])
        return torch.cat(outputs)


@dataclass
class PrefillAttention:
    """Packed attention that also copies the keys and values at `rows` to `slots` of one block's pool."""

    keys: Tensor  # [S, G, d]
    values: Tensor
    packed: PackedAttention
    rows: Tensor
    slots: Tensor

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.keys[self.slots], self.values[self.slots] = k[self.rows], v[self.rows]
        return self.packed(q, k, v)


class Extents:
    """Where B decoding sequences lie in the pool, worked out once for all blocks."""

    def __init__(self, starts: Tensor, positions: Tensor, longest: int) -> None:
        self.new_slots = starts + positions
        self.lengths = (positions + 1).int()
        self.key_starts = F.pad(starts, (0, 1)).int()  # flash wants B + 1 offsets, and reads the first B
        self.query_starts = torch.arange(len(starts) + 1, dtype=torch.int32, device=starts.device)
        self.longest = longest


@dataclass
class DecodeAttention:
    """Attention for one new token of each sequence, over its extent of one block's pool."""

    keys: Tensor  # [S, G, d]
    values: Tensor
    extents: Extents

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        at = self.extents
        self.keys[at.new_slots], self.values[at.new_slots] = k, v
        if uses_flash(q):
            return _flash(q, self.keys, self.values, at.query_starts, at.key_starts, 1, at.longest, at.lengths)
        offsets = torch.arange(int(at.lengths.max()), device=q.device)
        slots = torch.minimum(at.key_starts[:-1, None] + offsets, at.new_slots[:, None])
        visible = offsets < at.lengths[:, None]
        return _portable(q[:, None], self.keys[slots], self.values[slots], visible[:, None, None])[:, 0]


def _portable(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Attention over [B, length, heads, d]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(1, 2)


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    most_queries: int,
    most_keys: int,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """FlashAttention 2. Its causal mask lines up the last query with the last key.

    The operator is private, but the public `varlen_attn` has neither grouped heads nor `key_lengths`
    in torch 2.11. With `key_lengths`, the starts may come in any order.
    """
    return torch.ops.aten._flash_attention_forward(
        q, k, v, query_starts, key_starts, most_queries, most_keys, 0.0, True, False, seqused_k=key_lengths
    )[0]
