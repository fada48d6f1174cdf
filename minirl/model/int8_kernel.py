"""A product with an 8-bit matrix as a Triton kernel. `plain_product` in `int8.py` is its plain twin.

A program widens one tile of weights at a time in registers, so memory is read at one byte a weight. The weights are the
left side of each `tl.dot`, since that side has to be large and a decode batch may be small. A small batch of a small
matrix would leave most of the GPU idle. The groups are then split among more programs.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minirl.model.split_work import sum_over_splits, tile_counters

_MAX_SPLITS = 8


class Tiling(NamedTuple):
    tokens: int
    rows: int
    warps: int
    stages: int
    per_processor: int
    """How many such programs it pays to have on each of the GPU's processors."""
    least_groups: int
    """With fewer in a split, adding up the parts would cost more than the split gains."""


# These were the fastest for Qwen2.5-7B's matrices on an H100. Each also fits the shared memory of a consumer GPU.
_TILINGS = (
    Tiling(tokens=16, rows=32, warps=2, stages=3, per_processor=6, least_groups=7),
    Tiling(tokens=32, rows=64, warps=4, stages=3, per_processor=4, least_groups=4),
    Tiling(tokens=64, rows=64, warps=4, stages=3, per_processor=3, least_groups=7),
    Tiling(tokens=128, rows=64, warps=4, stages=3, per_processor=2, least_groups=7),
)


def multiply_into(out: Tensor, x: Tensor, codes: Tensor, scales: Tensor, accumulate: bool) -> None:
    """Set out [T, N] to x [T, K] @ W.T, or add that to it. All are contiguous."""
    (tokens, width), (groups, rows, group) = x.shape, codes.shape
    tiling = next((tiling for tiling in _TILINGS if tiling.tokens >= tokens), _TILINGS[-1])
    tiles = triton.cdiv(tokens, tiling.tokens), triton.cdiv(rows, tiling.rows)
    programs = tiling.per_processor * torch.cuda.get_device_properties(x.device).multi_processor_count
    splits = max(1, min(programs // math.prod(tiles), groups // tiling.least_groups, _MAX_SPLITS))
    parts = x.new_empty((splits, tokens, rows) if splits > 1 else 0, dtype=torch.float32)
    tensors = out, x, codes, scales, parts, tile_counters(x.device)
    sizes = tokens, rows, width, group, tiling.tokens, tiling.rows, splits
    _multiply[(*tiles, splits)](*tensors, accumulate, *sizes, num_warps=tiling.warps, num_stages=tiling.stages)


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    out: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    accumulate: tl.constexpr,
    tokens: tl.tensor,
    rows: tl.constexpr,
    width: tl.constexpr,
    group: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_rows: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    token = tl.program_id(0) * tile_tokens + tl.arange(0, tile_tokens)[None, :]
    row = tl.program_id(1) * tile_rows + tl.arange(0, tile_rows)[:, None]
    split, groups, channels = tl.program_id(2), tl.cdiv(width, group), tl.arange(0, group)
    inputs = x + token.to(tl.int64) * width + channels[:, None]
    total = tl.zeros([tile_rows, tile_tokens], tl.float32)
    first = split * groups // splits
    is_row = (row < rows) | (rows % tile_rows == 0)  # with whole tiles, the compiler drops the test
    next_scale = tl.load(scales + first * rows + row, mask=row < rows, other=0.0)
    for number in range(first, (split + 1) * groups // splits):
        is_input = (token < tokens) & ((number * group + channels[:, None] < width) | (width % group == 0))
        xs = tl.load(inputs + number * group, mask=is_input, other=0.0)
        tile = tl.load(
            codes + (number * rows + row) * group + channels[None, :],
            mask=is_row,
            other=0,
            eviction_policy="evict_first",
        )
        scale = next_scale  # Triton fetches the two tiles ahead by itself, but nothing as narrow as these
        next_scale = tl.load(scales + (number + 1) * rows + row, mask=(row < rows) & (number + 1 < groups), other=0.0)
        # To scale the tile and add inside the dot is a little faster. But on Hopper, Triton 3.6 then leaves that dot
        # running while the next tile is widened into its registers, and now and then the result is wrong.
        total += tl.dot(tile.to(xs.dtype), xs) * scale.to(tl.float32)

    places, mask = token.to(tl.int64) * rows + row, (token < tokens) & (row < rows)
    total, is_last = sum_over_splits(total, parts + places, tokens * rows, mask, counters, splits)
    if is_last:
        if accumulate:
            total += tl.load(out + places, mask=mask).to(tl.float32)
        tl.store(out + places, total, mask=mask)
