"""Decoding's attention as a Triton kernel. `DecodeAttention` in `attention.py` is its plain twin.

A program takes one KV head of one sequence, with all the query heads that share it, so it reads each key once.
A group's programs run side by side, and find their prompt's keys in the GPU's L2 cache.
A few sequences would leave most of the GPU idle. Their keys are then split among more programs, and a second
kernel joins the parts (Flash-Decoding, Dao et al., 2023).
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_SPLITS = 32
_BLOCK_ELEMENTS = 8192  # of keys, read at a time
_OPTIONS = {"num_warps": 4, "num_stages": 3}


def attend(q: Tensor, keys: Tensor, values: Tensor, spans: Tensor, window: int) -> Tensor:
    """Attend from q [B, H, d] to the contiguous keys and values [S, G, d] in spans [B, 4] and the slot after each.

    Above 0, `window` is the most keys that are read, from the newest back.
    """
    rows, heads, d = q.shape
    kv_heads = keys.shape[1]
    processors = torch.cuda.get_device_properties(q.device).multi_processor_count
    splits = min(max(processors // (rows * kv_heads), 1), _MAX_SPLITS)
    group = heads // kv_heads
    padded_d = _padded(d)
    parts = q.new_empty((rows, heads, splits, d), dtype=q.dtype if splits == 1 else torch.float32)
    logsumexp = q.new_empty((rows, heads, splits), dtype=torch.float32)
    sizes = kv_heads, group, _padded(group), d, padded_d, min(_BLOCK_ELEMENTS // padded_d, 128), window
    inputs = q, keys, values, spans, math.log2(math.e) / math.sqrt(d)
    _attend_to_part[rows * kv_heads, splits](*inputs, parts, logsumexp, *sizes, **_OPTIONS)
    if splits == 1:
        return parts.view_as(q)
    output = torch.empty_like(q)
    _join[(rows * heads,)](parts, logsumexp, output, splits, _MAX_SPLITS, d, padded_d)
    return output


def _padded(size: int) -> int:
    """Round up to a size that `tl.dot` takes: a power of two, from 16."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def _attend_to_part(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    spans: tl.tensor,
    scale: tl.tensor,
    parts: tl.tensor,
    logsumexp: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    padded_group: tl.constexpr,
    d: tl.constexpr,
    padded_d: tl.constexpr,
    block: tl.constexpr,
    window: tl.constexpr,
) -> None:
    """Run FlashAttention's online softmax, in base 2. A part with no keys gives zeros, with a weight of 0."""
    row, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    split, splits = tl.program_id(1), tl.num_programs(1)
    prefix_start, prefix_length = tl.load(spans + 4 * row), tl.load(spans + 4 * row + 1).to(tl.int32)
    start, length = tl.load(spans + 4 * row + 2), tl.load(spans + 4 * row + 3).to(tl.int32)
    num_keys, oldest = prefix_length + length + 1, 0
    if window > 0:
        oldest = tl.maximum(num_keys - window, 0)
    part_size = tl.cdiv(num_keys - oldest, splits * block) * block
    end = tl.minimum(oldest + (split + 1) * part_size, num_keys)

    members, channels = tl.arange(0, padded_group), tl.arange(0, padded_d)[None, :]
    heads = tl.program_id(0) * group + members
    q_mask = (members < group)[:, None] & (channels < d)
    queries = tl.load(q + heads[:, None] * d + channels, mask=q_mask, other=0.0)
    row_max = tl.full([padded_group], -1e30, tl.float32)
    row_sum = tl.zeros([padded_group], tl.float32)
    acc = tl.zeros([padded_group, padded_d], tl.float32)
    for first in range(oldest + split * part_size, end, block):
        positions = first + tl.arange(0, block)
        slots = positions + tl.where(positions < prefix_length, prefix_start, start - prefix_length)
        offsets = (slots[:, None] * kv_heads + kv_head) * d + channels
        mask = (positions[:, None] < end) & (channels < d)
        scores = tl.dot(queries, tl.trans(tl.load(keys + offsets, mask=mask, other=0.0))) * scale
        scores = tl.where(positions[None, :] < end, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1))
        p = tl.exp2(scores - new_max[:, None])
        alpha = tl.exp2(row_max - new_max)
        v = tl.load(values + offsets, mask=mask, other=0.0)
        acc = acc * alpha[:, None] + tl.dot(p.to(v.dtype), v)
        row_sum = row_sum * alpha + tl.sum(p, axis=1)
        row_max = new_max

    row_sum = tl.maximum(row_sum, 1e-30)
    tl.store(parts + (heads * splits + split)[:, None] * d + channels, acc / row_sum[:, None], mask=q_mask)
    tl.store(logsumexp + heads * splits + split, row_max + tl.log2(row_sum), mask=members < group)


@triton.jit(do_not_specialize=["splits"])
def _join(
    parts: tl.tensor,
    logsumexp: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    max_splits: tl.constexpr,
    d: tl.constexpr,
    padded_d: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    numbers, channels = tl.arange(0, max_splits), tl.arange(0, padded_d)
    part_logsumexp = tl.load(logsumexp + head * splits + numbers, mask=numbers < splits, other=-float("inf"))
    weights = tl.exp2(part_logsumexp - tl.max(part_logsumexp, axis=0))
    mask = (numbers[:, None] < splits) & (channels[None, :] < d)
    partials = tl.load(parts + (head * splits + numbers[:, None]) * d + channels[None, :], mask=mask, other=0.0)
    joined = tl.sum(partials * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(output + head * d + channels, joined, mask=channels < d)
