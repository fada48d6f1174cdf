"""The experts' products as Triton kernels. `expert_product.py` has their plain twins, and explains pairs.

The host never learns how many pairs an expert has, so these fit in a CUDA graph. It launches enough programs for any
assignment, and each finds its own expert and pairs, or ends at once. No two programs add to one number, so results
repeat. As in `int8_kernel.py`, the weights are the left side of each `tl.dot`, since an expert may have few pairs.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Tiling(NamedTuple):
    pairs: int
    rows: int
    channels: int
    warps: int
    stages: int


# The first whose pairs reach twice an expert's mean is taken. Each fits the shared memory of a consumer GPU.
_TILINGS = (
    Tiling(pairs=16, rows=64, channels=128, warps=4, stages=3),
    Tiling(pairs=32, rows=64, channels=128, warps=4, stages=3),
    Tiling(pairs=64, rows=128, channels=64, warps=4, stages=3),
    Tiling(pairs=128, rows=128, channels=64, warps=4, stages=3),
)
_GRADIENT_TILING = Tiling(pairs=64, rows=128, channels=128, warps=4, stages=3)
_INT8_ROWS = 64


def multiply_into(
    out: Tensor, x: Tensor, weight: Tensor, scales: Tensor | None, order: Tensor, offsets: Tensor, transposed: bool
) -> None:
    """Set out [T, top_k, N] to each pair's product. All tensors are contiguous."""
    experts, pairs, rows, width = len(offsets) - 1, order.numel(), out.shape[-1], x.shape[-1]
    tiling = next((tiling for tiling in _TILINGS if tiling.pairs * experts >= 2 * pairs), _TILINGS[-1])
    if scales is not None:  # a tile then has one scale for each row
        tiling = tiling._replace(rows=_INT8_ROWS, channels=weight.shape[-1])
    most_tiles = min(pairs, pairs // tiling.pairs + experts)
    tensors = out, x, weight, scales, order, offsets
    sizes = experts, triton.next_power_of_2(experts), rows, width, _pairs_per_row(x, order), *tiling[:3]
    grid = (most_tiles * triton.cdiv(rows, tiling.rows),)
    _multiply[grid](*tensors, transposed, *sizes, num_warps=tiling.warps, num_stages=tiling.stages)


def weight_gradient_into(out: Tensor, gradient: Tensor, x: Tensor, order: Tensor, offsets: Tensor) -> None:
    """Set out [experts * N, K] to the weights' gradient. All tensors are contiguous."""
    rows, width, tiling = gradient.shape[-1], x.shape[-1], _GRADIENT_TILING
    sizes = rows, width, _pairs_per_row(gradient, order), _pairs_per_row(x, order), *tiling[:3]
    grid = triton.cdiv(width, tiling.channels), triton.cdiv(rows, tiling.rows), len(offsets) - 1
    _sum_outer_products[grid](
        out, gradient, x, order, offsets, *sizes, num_warps=tiling.warps, num_stages=tiling.stages
    )


def _pairs_per_row(x: Tensor, order: Tensor) -> int:
    return order.shape[1] if x.ndim == 2 else 1


@triton.jit
def _multiply(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    transposed: tl.constexpr,
    experts: tl.constexpr,
    padded_experts: tl.constexpr,
    rows: tl.constexpr,
    width: tl.constexpr,
    pairs_per_row: tl.constexpr,
    tile_pairs: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_channels: tl.constexpr,
) -> None:
    # Programs that run side by side share their pairs and their expert, so the L2 cache holds what they read.
    tile, row_tile = tl.program_id(0) // tl.cdiv(rows, tile_rows), tl.program_id(0) % tl.cdiv(rows, tile_rows)
    each = tl.arange(0, padded_experts)
    starts = tl.load(offsets + each, mask=each < experts, other=0)
    ends = tl.load(offsets + each + 1, mask=each < experts, other=0)
    tiles = tl.cdiv(ends - starts, tile_pairs)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0).to(tl.int64)
    if expert >= experts:
        return
    own_tile = tile - tl.sum(tl.where(is_before, tiles, 0), 0)
    place = tl.load(offsets + expert) + own_tile * tile_pairs + tl.arange(0, tile_pairs)
    is_pair = place < tl.load(offsets + expert + 1)
    pair = tl.load(order + place, mask=is_pair, other=0)[None, :]

    row, channels = row_tile * tile_rows + tl.arange(0, tile_rows)[:, None], tl.arange(0, tile_channels)
    inputs = x + pair // pairs_per_row * width + channels[:, None]
    if scales is not None:
        weights = weight + expert * rows * tile_channels + (row * tile_channels + channels[None, :])
        step = experts * rows * tile_channels
        scales += expert * rows + row
        next_scale = tl.load(scales, mask=row < rows, other=0.0)
    elif transposed:
        weights, step = weight + expert * rows * width + (channels[None, :] * rows + row), tile_channels * rows
    else:
        weights, step = weight + expert * rows * width + (row * width + channels[None, :]), tile_channels

    total = tl.zeros([tile_rows, tile_pairs], tl.float32)
    for first in range(0, width, tile_channels):
        is_channel = first + channels < width
        xs = tl.load(inputs + first, mask=is_channel[:, None] & is_pair[None, :], other=0.0)
        matrix = tl.load(weights, mask=(row < rows) & is_channel[None, :], other=0)
        weights += step
        if scales is not None:  # `int8_kernel.py` says why the scale is fetched early, and applied after the dot
            scale = next_scale
            scales += experts * rows
            next_scale = tl.load(scales, mask=(row < rows) & (first + tile_channels < width), other=0.0)
            total += tl.dot(matrix.to(xs.dtype), xs) * scale.to(tl.float32)
        else:
            total = tl.dot(matrix, xs, total)
    tl.store(out + pair * rows + row, total, mask=(row < rows) & is_pair[None, :])


@triton.jit
def _sum_outer_products(
    out: tl.tensor,
    gradient: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    rows: tl.constexpr,
    width: tl.constexpr,
    pairs_per_gradient_row: tl.constexpr,
    pairs_per_x_row: tl.constexpr,
    tile_pairs: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_channels: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * tile_channels + tl.arange(0, tile_channels)[None, :]
    row = tl.program_id(1) * tile_rows + tl.arange(0, tile_rows)[:, None]
    expert = tl.program_id(2).to(tl.int64)
    end = tl.load(offsets + expert + 1)
    total = tl.zeros([tile_rows, tile_channels], tl.float32)
    for first in range(tl.load(offsets + expert), end, tile_pairs):
        place = first + tl.arange(0, tile_pairs)
        is_pair = place < end
        pair = tl.load(order + place, mask=is_pair, other=0)
        gradients = gradient + pair[None, :] // pairs_per_gradient_row * rows + row
        inputs = x + pair[:, None] // pairs_per_x_row * width + channel
        left = tl.load(gradients, mask=(row < rows) & is_pair[None, :], other=0.0)
        total = tl.dot(left, tl.load(inputs, mask=is_pair[:, None] & (channel < width), other=0.0), total)
    tl.store(out + expert * rows * width + (row * width + channel), total, mask=(row < rows) & (channel < width))
