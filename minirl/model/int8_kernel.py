"""A product with an 8-bit matrix as a Triton kernel. `plain_product` in `int8.py` is its plain twin.

A program widens one tile of weights at a time in registers, so memory is read at one byte a weight. The weights are the
left side of each `tl.dot`, since that side has to be large and a decode batch may be small. A small batch of a small
matrix would leave most of the GPU idle. The groups are then split among more programs, and the last of those to finish
adds up their parts in a fixed order, so that the result repeats.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_SPLIT_TILES = 4096


class Tiling(NamedTuple):
    tokens: int
    rows: int
    splits: int
    warps: int
    stages: int


def multiply_into(out: Tensor, x: Tensor, codes: Tensor, scales: Tensor, out_scale: float | None) -> None:
    """Set out [T, N] to x [T, K] @ W.T, plus `out_scale` times its old value if that is given. All are contiguous."""
    (tokens, width), (groups, rows, group) = x.shape, codes.shape
    tiling = _tiling(tokens, rows, groups, torch.cuda.get_device_properties(x.device).multi_processor_count)
    grid = triton.cdiv(tokens, tiling.tokens), triton.cdiv(rows, tiling.rows), tiling.splits
    parts = x.new_empty((tiling.splits, tokens, rows) if tiling.splits > 1 else 0, dtype=torch.float32)
    tensors = out, x, codes, scales, parts, _arrivals(x.device, torch.cuda.current_stream(x.device))
    sizes = tokens, rows, width, group, tiling.tokens, tiling.rows, tiling.splits
    _multiply[grid](*tensors, out_scale, *sizes, num_warps=tiling.warps, num_stages=tiling.stages)


def _tiling(tokens: int, rows: int, groups: int, processors: int) -> Tiling:
    tile_tokens = min(max(16, triton.next_power_of_2(tokens)), 128)
    tile_rows = 64 if tile_tokens < 128 else 128
    tiles = triton.cdiv(tokens, tile_tokens) * triton.cdiv(rows, tile_rows)
    splits = max(1, min(2 * processors // tiles, groups // 4, 8))
    return Tiling(tile_tokens, tile_rows, splits, warps=4 if tile_tokens < 128 else 8, stages=3)


@functools.cache
def _arrivals(device: torch.device, stream: torch.cuda.Stream) -> Tensor:
    """Return a counter of finished programs for each tile. A launch leaves them at 0, for the stream's next."""
    return torch.zeros(_MAX_SPLIT_TILES, dtype=torch.int32, device=device)


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    out: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    out_scale: tl.tensor | None,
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
    for number in range(split * groups // splits, (split + 1) * groups // splits):
        is_input = (token < tokens) & (number * group + channels[:, None] < width)
        xs = tl.load(inputs + number * group, mask=is_input, other=0.0)
        tile = tl.load(codes + (number * rows + row) * group + channels[None, :], mask=row < rows, other=0)
        scale = tl.load(scales + number * rows + row, mask=row < rows, other=0.0)
        total += tl.dot(tile.to(xs.dtype), xs) * scale.to(tl.float32)

    places, mask = token.to(tl.int64) * rows + row, (token < tokens) & (row < rows)
    is_last = True
    if splits > 1:
        tl.store(parts + split * tokens * rows + places, total, mask=mask)
        tl.debug_barrier()  # all of the program's threads have stored before one of them says so
        counter = arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        is_last = tl.atomic_add(counter, 1) == splits - 1
        if is_last:
            tl.store(counter, 0)
            total = tl.zeros_like(total)
            for part in tl.static_range(splits):
                total += tl.load(parts + part * tokens * rows + places, mask=mask, cache_modifier=".cg")
    if is_last:
        if out_scale is not None:
            total += out_scale * tl.load(out + places, mask=mask).to(tl.float32)
        tl.store(out + places, total, mask=mask)
