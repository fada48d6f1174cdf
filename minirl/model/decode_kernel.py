"""Decoding's attention as a Triton kernel. `DecodeAttention` in `attention.py` is its plain twin.

A program takes one KV head of one sequence, with all the query heads that share it, so it reads each key once.
A group's programs run side by side, and find their prompt's keys in the card's cache.
A few sequences would leave most of the card idle. Their keys are then split among more programs, and a second
kernel joins the parts (Flash-Decoding, Dao et al., 2023).
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_MOST_SPLITS = 32
_BLOCK_ELEMENTS = 8192  # of keys, read at a time
_OPTIONS = {"num_warps": 4, "num_stages": 3}


def attend(q: Tensor, keys: Tensor, values: Tensor, spans: Tensor) -> Tensor:
    """q [B, H, d] over keys and values [S, G, d], in spans [B, 4] and the slot after each. All are contiguous."""
    (rows, heads, d), kv_heads = q.shape, keys.shape[1]
    processors = torch.cuda.get_device_properties(q.device).multi_processor_count
    splits = min(max(processors // (rows * kv_heads), 1), _MOST_SPLITS)
    group, wide = heads // kv_heads, _padded(d)
    parts = q.new_empty((rows, heads, splits, d), dtype=q.dtype if splits == 1 else torch.float32)
    log_totals = q.new_empty((rows, heads, splits), dtype=torch.float32)
    sizes = kv_heads, group, _padded(group), d, wide, min(_BLOCK_ELEMENTS // wide, 128)
    inputs = q, keys, values, spans, math.log2(math.e) / math.sqrt(d)
    _attend_to_part[rows * kv_heads, splits](*inputs, parts, log_totals, *sizes, **_OPTIONS)
    if splits == 1:
        return parts.view_as(q)
    output = torch.empty_like(q)
    _join[(rows * heads,)](parts, log_totals, output, splits, _MOST_SPLITS, d, wide)
    return output


def _padded(size: int) -> int:
    """The sides of a product are powers of two, from 16."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def _attend_to_part(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    spans: tl.tensor,
    scale: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    padded_group: tl.constexpr,
    d: tl.constexpr,
    padded_d: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A running softmax in base 2. A part with no keys gives zeros, with a weight of 0."""
    row, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    split, splits = tl.program_id(1), tl.num_programs(1)
    prefix_start, shared = tl.load(spans + 4 * row), tl.load(spans + 4 * row + 1).to(tl.int32)
    start, filled = tl.load(spans + 4 * row + 2), tl.load(spans + 4 * row + 3).to(tl.int32)
    share = tl.cdiv(shared + filled + 1, splits * block) * block
    end = tl.minimum((split + 1) * share, shared + filled + 1)

    members, channels = tl.arange(0, padded_group), tl.arange(0, padded_d)[None, :]
    heads, real = tl.program_id(0) * group + members, (members < group)[:, None] & (channels < d)
    queries = tl.load(q + heads[:, None] * d + channels, mask=real, other=0.0)
    peak = tl.full([padded_group], -1e30, tl.float32)
    total = tl.zeros([padded_group], tl.float32)
    mixed = tl.zeros([padded_group, padded_d], tl.float32)
    for first in range(split * share, end, block):
        places = first + tl.arange(0, block)
        slots = places + tl.where(places < shared, prefix_start, start - shared)
        offsets = (slots[:, None] * kv_heads + kv_head) * d + channels
        present = (places[:, None] < end) & (channels < d)
        scores = tl.dot(queries, tl.trans(tl.load(keys + offsets, mask=present, other=0.0))) * scale
        scores = tl.where(places[None, :] < end, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, axis=1))
        odds, fading = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        seen = tl.load(values + offsets, mask=present, other=0.0)
        mixed = mixed * fading[:, None] + tl.dot(odds.to(seen.dtype), seen)
        peak, total = higher, total * fading + tl.sum(odds, axis=1)

    total = tl.maximum(total, 1e-30)
    tl.store(parts + (heads * splits + split)[:, None] * d + channels, mixed / total[:, None], mask=real)
    tl.store(log_totals + heads * splits + split, peak + tl.log2(total), mask=members < group)


@triton.jit(do_not_specialize=["splits"])
def _join(
    parts: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    most_splits: tl.constexpr,
    d: tl.constexpr,
    padded_d: tl.constexpr,
) -> None:
    head, numbers, channels = tl.program_id(0), tl.arange(0, most_splits), tl.arange(0, padded_d)
    logs = tl.load(log_totals + head * splits + numbers, mask=numbers < splits, other=-float("inf"))
    weights = tl.exp2(logs - tl.max(logs, axis=0))
    present = (numbers[:, None] < splits) & (channels[None, :] < d)
    each = tl.load(parts + (head * splits + numbers[:, None]) * d + channels[None, :], mask=present, other=0.0)
    joined = tl.sum(each * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(output + head * d + channels, joined, mask=channels < d)
