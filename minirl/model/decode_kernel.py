"""Decoding's attention as a Triton kernel. `DecodeAttention` in `attention.py` is its plain twin.

A program takes one KV head of one sequence, with all the query heads that share it, so it reads each key once.
A group's programs run side by side, and find their prompt's keys in the GPU's L2 cache.

A few sequences would leave most of the GPU idle, and a long one would keep it waiting. So each is cut into parts of
about equal length, with a program each (Flash-Decoding, Dao et al., 2023). The last of them to finish joins the parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from minirl.model.split_work import is_last_to_finish

_MAX_PARTS = 16  # of one sequence
_SHORT_PART = 640  # keys. Above two programs for each multiprocessor, shorter parts cost more to join than they gain
_BLOCK_ELEMENTS = 4096  # of keys, read at a time
_OPTIONS = {"num_warps": 2, "num_stages": 3}
_JOINED_AT_ONCE = tl.constexpr(8)  # parts. Each round of the join takes over 2 us
# A program's fields are its row's span, and then these. `_FINISHED` counts in the row's first part.
_ROW, _PART, _COUNT, _FINISHED, _FIELDS = (tl.constexpr(number) for number in range(4, 9))


def cut_into_parts(spans: Tensor, kv_heads: int) -> Tensor:
    """Return the fields of each program, for spans [B, 4]. One decode step's layers share them.

    The programs' number cannot follow the lengths in a CUDA graph, so the last ones have only zeros and do nothing.
    """
    rows, processors = len(spans), torch.cuda.get_device_properties(spans.device).multi_processor_count
    aim = triton.cdiv(2 * processors, kv_heads)
    programs = spans.new_zeros(min(2 * aim + rows, _MAX_PARTS * rows) * kv_heads * _FIELDS.value, dtype=torch.int32)
    padded_rows = max(256, triton.next_power_of_2(rows))
    _cut_row[(rows,)](spans, programs, aim, kv_heads, padded_rows, _SHORT_PART, _MAX_PARTS)
    return programs


def attend(q: Tensor, keys: Tensor, values: Tensor, programs: Tensor, window: int) -> Tensor:
    """Attend from q [B, H, d] to the keys and values [S, G, d] in each row's span, and in the slot after it.

    Above 0, `window` is the most keys that are read, from the newest back.
    """
    (_, heads, d), kv_heads, num_programs = q.shape, keys.shape[1], len(programs) // _FIELDS.value
    heads_per_key, output = heads // kv_heads, torch.empty_like(q)
    parts = q.new_empty((num_programs, heads_per_key, d), dtype=torch.float32)
    logsumexp = q.new_empty((num_programs, heads_per_key), dtype=torch.float32)
    block = min(max(_BLOCK_ELEMENTS // _padded(d), 16), 64)
    sizes = kv_heads, heads_per_key, triton.next_power_of_2(heads_per_key), d, _padded(d), block, window
    scale = math.log2(math.e) / math.sqrt(d)
    _attend_to_part[(num_programs,)](q, keys, values, programs, scale, parts, logsumexp, output, *sizes, **_OPTIONS)
    return output


def _padded(size: int) -> int:
    """Round up to a size that `tl.dot` takes: a power of two, from 16."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def _cut_row(
    spans: tl.tensor,
    programs: tl.tensor,
    aim: tl.tensor,
    kv_heads: tl.constexpr,
    padded_rows: tl.constexpr,
    short_part: tl.constexpr,
    max_parts: tl.constexpr,
) -> None:
    """All rows together get about `aim` parts, and each at least one.

    That many programs keep the memory busy. It takes up to twice as many if most keys come from the L2 cache, or if
    the lengths are so uneven that the parts are too.
    """
    row, rows = tl.program_id(0), tl.arange(0, padded_rows)
    is_row = rows < tl.num_programs(0)
    prefix_lengths = tl.load(spans + 4 * rows + 1, mask=is_row, other=0)
    num_keys = prefix_lengths + tl.load(spans + 4 * rows + 3, mask=is_row, other=-1) + 1
    total = tl.sum(num_keys)
    part_size = tl.cdiv(total, aim)
    is_mostly_shared = 2 * tl.sum(prefix_lengths) > total
    is_uneven = tl.max(num_keys) > 2 * total // tl.num_programs(0)
    if is_mostly_shared or is_uneven:
        part_size = tl.maximum(tl.cdiv(total, 2 * aim), tl.minimum(part_size, short_part))
    counts = tl.maximum(num_keys // tl.maximum(part_size, 64), 1)
    # A second round of the join pays only if it is full.
    counts = tl.where(counts >= max_parts, max_parts, tl.minimum(counts, _JOINED_AT_ONCE))
    first, count = tl.sum(tl.where(rows < row, counts, 0)), tl.sum(tl.where(rows == row, counts, 0))
    part = tl.arange(0, max_parts)
    for kv_head in range(kv_heads):
        fields = programs + ((first + part) * kv_heads + kv_head) * _FIELDS
        for field in tl.static_range(4):
            tl.store(fields + field, tl.load(spans + 4 * row + field), mask=part < count)
        tl.store(fields + _ROW, row, mask=part < count)
        tl.store(fields + _PART, part, mask=part < count)
        tl.store(fields + _COUNT, count, mask=part < count)


@triton.jit
def _attend_to_part(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    programs: tl.tensor,
    scale: tl.tensor,
    parts: tl.tensor,
    logsumexp: tl.tensor,
    output: tl.tensor,
    kv_heads: tl.constexpr,
    heads_per_key: tl.constexpr,
    padded_heads: tl.constexpr,
    d: tl.constexpr,
    padded_d: tl.constexpr,
    block: tl.constexpr,
    window: tl.constexpr,
) -> None:
    """Run FlashAttention's online softmax, in base 2. A part with no keys gives zeros, with a weight of 0."""
    program, kv_head = tl.program_id(0), tl.program_id(0) % kv_heads
    fields = programs + program * _FIELDS
    prefix_start, prefix_length = tl.load(fields), tl.load(fields + 1)
    start, length = tl.load(fields + 2), tl.load(fields + 3)
    row, part, count = tl.load(fields + _ROW), tl.load(fields + _PART), tl.load(fields + _COUNT)
    if count == 0:
        return
    num_keys, oldest = prefix_length + length + 1, 0
    if window > 0:
        oldest = tl.maximum(num_keys - window, 0)
    blocks = tl.cdiv(num_keys - oldest, block)
    end = tl.minimum(oldest + (part + 1) * blocks // count * block, num_keys)

    members, channels = tl.arange(0, max(16, padded_heads)), tl.arange(0, padded_d)[None, :]
    first_head, places = (row * kv_heads + kv_head) * heads_per_key, members[:, None] * d + channels
    q_mask = (members < heads_per_key)[:, None] & (channels < d)
    queries = tl.load(q + first_head * d + places, mask=q_mask, other=0.0)
    row_max, row_sum = tl.full(members.shape, -1e30, tl.float32), tl.zeros(members.shape, tl.float32)
    acc = tl.zeros(places.shape, tl.float32)
    for first in range(oldest + part * blocks // count * block, end, block):
        positions = first + tl.arange(0, block)
        slots = positions + tl.where(positions < prefix_length, prefix_start, start - prefix_length)
        offsets = (slots.to(tl.int64)[:, None] * kv_heads + kv_head) * d + channels
        mask = (positions[:, None] < end) & (channels < d)
        k, v = tl.load(keys + offsets, mask=mask, other=0.0), tl.load(values + offsets, mask=mask, other=0.0)
        scores = tl.where(positions[None, :] < end, tl.dot(queries, tl.trans(k)) * scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1))
        p = tl.exp2(scores - new_max[:, None])
        alpha = tl.exp2(row_max - new_max)
        acc = acc * alpha[:, None] + tl.dot(p.to(v.dtype), v)
        row_sum = row_sum * alpha + tl.sum(p, axis=1)
        row_max = new_max

    row_sum = tl.maximum(row_sum, 1e-30)
    if count == 1:
        tl.store(output + first_head * d + places, acc / row_sum[:, None], mask=q_mask)
    else:
        first_program, is_member = program - part * kv_heads, members < heads_per_key
        tl.store(parts + program * heads_per_key * d + places, acc / row_sum[:, None], mask=q_mask)
        tl.store(logsumexp + program * heads_per_key + members, row_max + tl.log2(row_sum), mask=is_member)
        if is_last_to_finish(programs + first_program * _FIELDS + _FINISHED, count):
            parts += first_program * heads_per_key * d
            logsumexp += first_program * heads_per_key
            _join(parts, logsumexp, count, output + first_head * d, kv_heads, heads_per_key, padded_heads, d, padded_d)


@triton.jit
def _join(
    parts: tl.tensor,
    logsumexp: tl.tensor,
    count: tl.tensor,
    output: tl.tensor,
    kv_heads: tl.constexpr,
    heads_per_key: tl.constexpr,
    padded_heads: tl.constexpr,
    d: tl.constexpr,
    padded_d: tl.constexpr,
) -> None:
    """Average the parts, weighted by the softmax of their logsumexps. Several are loaded at once, to wait less."""
    at_once: tl.constexpr = max(1, min(_JOINED_AT_ONCE, 8192 // (padded_heads * padded_d)))
    members, channels = tl.arange(0, padded_heads), tl.arange(0, padded_d)[None, :]
    row_max, row_sum = tl.full([padded_heads], -1e30, tl.float32), tl.zeros([padded_heads], tl.float32)
    acc = tl.zeros([padded_heads, padded_d], tl.float32)
    for first in range(0, count, at_once):
        numbers = first + tl.arange(0, at_once)[:, None]
        heads = numbers * kv_heads * heads_per_key + members[None, :]
        mask = (numbers < count) & (members[None, :] < heads_per_key)
        scores = tl.load(logsumexp + heads, mask=mask, other=-1e30, cache_modifier=".cg")
        places, is_place = heads[:, :, None] * d + channels[None], mask[:, :, None] & (channels[None] < d)
        outputs = tl.load(parts + places, mask=is_place, other=0.0, cache_modifier=".cg")
        new_max = tl.maximum(row_max, tl.max(scores, axis=0))
        p, alpha = tl.exp2(scores - new_max[None, :]), tl.exp2(row_max - new_max)
        acc = acc * alpha[:, None] + tl.sum(outputs * p[:, :, None], axis=0)
        row_sum = row_sum * alpha + tl.sum(p, axis=0)
        row_max = new_max
    is_output = (members[:, None] < heads_per_key) & (channels < d)
    tl.store(output + members[:, None] * d + channels, acc / row_sum[:, None], mask=is_output)
