"""The matrix products of `small_batch.py` as Triton kernels. A program reads 64 rows of a weight, and gives y^T."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minirl.model.split_work import sum_over_splits, tile_counters

_ROWS = tl.constexpr(64)
_LONG_ROW = 4096  # channels, from which several programs may share one


class Normed(NamedTuple):
    """An RMSNorm's output, but for the division by the root mean square, which can wait until after a product."""

    weighted: Tensor
    """[B, D]: the norm's input times its weight."""
    squares: Tensor | None = None
    """[B, D / 64]: partial sums of the input's squares. None if the division has been done."""
    eps: float = 0.0


def project(x: Normed, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Tensor:
    """Return y = x W^T + b. If `gated`, there is no bias, and this returns silu(gate) * up for y's two halves."""
    (tokens, in_features), out_features = x.weighted.shape, len(weight) // 2 if gated else len(weight)
    y = x.weighted.new_empty(tokens, out_features)
    tiling = _tiling(tokens, out_features, in_features, weight.device, gated, may_split=False)
    padded_sums = triton.next_power_of_2(triton.cdiv(in_features, _ROWS.value))
    sizes = tokens, out_features, in_features, padded_sums, tiling.tokens, tiling.channels
    _project[tiling.grid](y, *x, weight, bias, gated, *sizes, num_stages=tiling.stages)
    return y


def add_to_stream(
    residual: Tensor, x: Tensor, weight: Tensor, multiplier: float, norm_weight: Tensor, adds_one: bool, eps: float
) -> Normed:
    """Add multiplier * x W^T to the residual stream in place, and return the stream under the norm that follows."""
    (tokens, in_features), out_features = x.shape, len(weight)
    tiling = _tiling(tokens, out_features, in_features, x.device, gated=False, may_split=in_features >= _LONG_ROW)
    _, row_tiles, splits = tiling.grid
    weighted, squares = torch.empty_like(residual), x.new_empty((tokens, row_tiles), dtype=torch.float32)
    scratch = x.new_empty((splits, tokens, out_features), dtype=torch.float32), tile_counters(x.device)
    inputs = x, weight, multiplier, norm_weight, float(adds_one)
    sizes = tokens, out_features, in_features, tiling.tokens, tiling.channels, splits
    _add_to_stream[tiling.grid](residual, weighted, squares, *scratch, *inputs, *sizes, num_stages=tiling.stages)
    return Normed(weighted, squares, eps)


class _Tiling(NamedTuple):
    grid: tuple[int, int, int]
    """The programs along the tokens, the weight's rows and its channels."""
    tokens: int
    channels: int
    stages: int


@functools.cache
def _tiling(
    tokens: int, out_features: int, in_features: int, device: torch.device, gated: bool, may_split: bool
) -> _Tiling:
    """Use as many multiprocessors as can run at once, and fill their shared memory with loads that are under way."""
    gpu = torch.cuda.get_device_properties(device)
    row_tiles, tile_tokens = triton.cdiv(out_features, _ROWS.value), 16
    max_tiles = gpu.multi_processor_count // 2 if may_split else gpu.multi_processor_count
    while tile_tokens < min(tokens, 64) and triton.cdiv(tokens, tile_tokens) * row_tiles > max_tiles:
        tile_tokens *= 2
    tiles = triton.cdiv(tokens, tile_tokens) * row_tiles
    splits = min(max(gpu.multi_processor_count // tiles, 1), 8) if may_split else 1
    channels, max_stages = (64, 4) if gated else (128, 7)
    stage_bytes = 2 * channels * (tile_tokens + _ROWS.value * (2 if gated else 1))
    room = 0.85 * gpu.shared_memory_per_multiprocessor / triton.cdiv(tiles, gpu.multi_processor_count)
    stages = min(max(int(room // stage_bytes), 3), max_stages)
    return _Tiling((tiles // row_tiles, row_tiles, splits), tile_tokens, channels, stages)


@triton.jit
def _tile(tokens: tl.tensor, out_features: tl.constexpr, tile_tokens: tl.constexpr) -> tl.tuple:
    """Return this program's tokens and rows, and which of each exist."""
    token = tl.program_id(0) * tile_tokens + tl.arange(0, tile_tokens)
    row = tl.program_id(1) * _ROWS + tl.arange(0, _ROWS)
    is_row = (row < out_features) | (out_features % _ROWS == 0)  # with whole tiles, the compiler drops the test
    return token, token < tokens, row, is_row


@triton.jit
def _load(
    starts: tl.tensor,
    exists: tl.tensor,
    step: tl.tensor,
    in_features: tl.constexpr,
    size: tl.constexpr,
    is_read_once: tl.constexpr,
) -> tl.tensor:
    """Return the `size` channels of one step, from each row of `in_features` that begins at one of the `starts`."""
    channels = step * size + tl.arange(0, size)[None, :]
    mask = exists[:, None] & ((channels < in_features) | (in_features % size == 0))
    places = starts[:, None] + channels
    return tl.load(places, mask=mask, other=0.0, eviction_policy="evict_first" if is_read_once else "")


@triton.jit(do_not_specialize=["tokens"])
def _project(
    y: tl.tensor,
    x: tl.tensor,
    squares: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gated: tl.constexpr,
    tokens: tl.tensor,
    out_features: tl.constexpr,
    in_features: tl.constexpr,
    padded_sums: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
) -> None:
    token, is_token, row, is_row = _tile(tokens, out_features, tile_tokens)
    places, mask = token[None, :] * out_features + row[:, None], is_token[None, :] & is_row[:, None]
    if squares is not None:  # these are loaded first and used last, so nothing waits for them
        sums: tl.constexpr = (in_features + _ROWS - 1) // _ROWS
        partial_sums = _load(squares + token * sums, is_token, 0, sums, padded_sums, is_read_once=False)
    if bias is not None:
        biases = tl.load(bias + row, mask=is_row)
    total, up = tl.zeros([_ROWS, tile_tokens], tl.float32), tl.zeros([_ROWS, tile_tokens], tl.float32)
    for step in range(tl.cdiv(in_features, tile_channels)):
        inputs = _load(x + token * in_features, is_token, step, in_features, tile_channels, is_read_once=False)
        weights = _load(weight + row * in_features, is_row, step, in_features, tile_channels, is_read_once=True)
        total = tl.dot(weights, inputs.T, total)
        if gated:
            up_starts = weight + (out_features + row) * in_features
            up = tl.dot(_load(up_starts, is_row, step, in_features, tile_channels, is_read_once=True), inputs.T, up)
    if squares is not None:
        scale = tl.rsqrt(tl.sum(partial_sums, axis=1) / in_features + eps)[None, :]
        total, up = total * scale, up * scale
    if bias is not None:
        total += biases[:, None]
    tl.store(y + places, total * tl.sigmoid(total) * up if gated else total, mask=mask)


@triton.jit(do_not_specialize=["tokens"])
def _add_to_stream(
    residual: tl.tensor,
    weighted: tl.tensor,
    squares: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    multiplier: tl.tensor,
    norm_weight: tl.tensor,
    norm_offset: tl.tensor,
    tokens: tl.tensor,
    out_features: tl.constexpr,
    in_features: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    token, is_token, row, is_row = _tile(tokens, out_features, tile_tokens)
    places, mask = token[None, :] * out_features + row[:, None], is_token[None, :] & is_row[:, None]
    before, norm_weights = tl.load(residual + places, mask=mask), tl.load(norm_weight + row, mask=is_row)
    split, steps = tl.program_id(2), tl.cdiv(in_features, tile_channels)
    total = tl.zeros([_ROWS, tile_tokens], tl.float32)
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        inputs = _load(x + token * in_features, is_token, step, in_features, tile_channels, is_read_once=False)
        weights = _load(weight + row * in_features, is_row, step, in_features, tile_channels, is_read_once=True)
        total = tl.dot(weights, inputs.T, total)
    total, is_last = sum_over_splits(total, parts + places, tokens * out_features, mask, counters, splits)
    if is_last:
        after = tl.where(mask, before + total * multiplier, 0.0).to(before.dtype).to(tl.float32)
        tl.store(residual + places, after, mask=mask)
        tl.store(weighted + places, after * (norm_weights.to(tl.float32) + norm_offset)[:, None], mask=mask)
        tl.store(squares + token * tl.num_programs(1) + tl.program_id(1), tl.sum(after * after, axis=0), mask=is_token)
