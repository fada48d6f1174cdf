"""FlashAttention's forward and backward passes (Dao, 2023) in Triton, over the tiles of `tiled_attention.py`.

Scores are in base 2. A tile that its run does not fill repeats the last row or key, so that no load needs a mask.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from minirl.model.tiled_attention import KEY_FIELDS, KEYS, QUERY_FIELDS, QUERY_ROWS

_QUERY_FIELDS, _KEY_FIELDS = tl.constexpr(QUERY_FIELDS), tl.constexpr(KEY_FIELDS)
_LOG2_E = tl.constexpr(math.log2(math.e))


def forward(q: Tensor, k: Tensor, v: Tensor, query_tiles: Tensor) -> tuple[Tensor, Tensor]:
    output, logsumexp = torch.empty_like(q), q.new_empty(q.shape[0] * q.shape[1], dtype=torch.float32)
    grid = (len(query_tiles) // QUERY_FIELDS * k.shape[1],)
    options = _options(q.device, h100_stages=2)
    _forward[grid](q, k, v, output, logsumexp, query_tiles, *_sizes(q, k), QUERY_ROWS, 64, **options)
    return output, logsumexp


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_tiles: Tensor,
    key_tiles: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    upstream: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v. Several programs add to the last two, which are in fp32."""
    dq, delta = torch.empty_like(q), torch.empty_like(logsumexp)
    dk, dv = torch.zeros_like(k, dtype=torch.float32), torch.zeros_like(v, dtype=torch.float32)
    shared = q, k, v, upstream, logsumexp, delta
    grid = (len(query_tiles) // QUERY_FIELDS * k.shape[1],)
    block, options = 32 if q.shape[2] > 64 else 64, _options(q.device, h100_stages=3)
    _query_gradient[grid](*shared, output, dq, query_tiles, *_sizes(q, k), QUERY_ROWS, block, **options)
    grid = (len(key_tiles) // KEY_FIELDS * k.shape[1],)
    _key_gradients[grid](*shared, dk, dv, key_tiles, *_sizes(q, k), KEYS, 64, num_warps=4, num_stages=2)
    return dq, dk, dv


def _options(device: torch.device, h100_stages: int) -> dict[str, int]:
    """An H100 keeps a product's inputs out of the registers, so with a limit on those, two programs fit at once.

    Other GPUs get two stages, which fit the shared memory of a consumer GPU.
    """
    if torch.cuda.get_device_capability(device)[0] == 9:
        return {"num_warps": 8, "num_stages": h100_stages, "maxnreg": 128}
    return {"num_warps": 8, "num_stages": 2}


def _sizes(q: Tensor, k: Tensor) -> tuple[int, int, int]:
    """Return G, H / G and d."""
    return k.shape[1], q.shape[1] // k.shape[1], q.shape[2]


@triton.jit
def _heads(rows: tl.tensor, kv_heads: tl.constexpr, heads_per_key: tl.constexpr) -> tl.tensor:
    """Return where this program's rows lie among all T * H heads."""
    return rows + (rows // heads_per_key * (kv_heads - 1) + tl.program_id(0) % kv_heads) * heads_per_key


@triton.jit
def _channels(heads: tl.tensor, d: tl.constexpr) -> tl.tensor:
    return heads.to(tl.int64)[:, None] * d + tl.arange(0, d)[None, :]


@triton.jit
def _query_tile(tiles: tl.tensor, kv_heads: tl.constexpr, heads_per_key: tl.constexpr, size: tl.constexpr) -> tl.tuple:
    """Return the rows' heads, their positions in their sequence, the first and the last of those, and its layout.

    That is the prefix's start and length, and what the suffix's positions are shifted by in the pack.
    """
    tile = tiles + _QUERY_FIELDS * (tl.program_id(0) // kv_heads)
    first_row, last_row, start = tl.load(tile), tl.load(tile + 1) - 1, tl.load(tile + 2)
    prefix_start, prefix_length = tl.load(tile + 3), tl.load(tile + 4)
    rows, shift = tl.minimum(first_row + tl.arange(0, size), last_row), start - prefix_length
    first, last = first_row // heads_per_key - shift, last_row // heads_per_key - shift
    return (
        _heads(rows, kv_heads, heads_per_key),
        rows // heads_per_key - shift,
        first,
        last,
        (prefix_start, prefix_length, shift),
    )


@triton.jit
def _load_keys(
    k: tl.tensor, v: tl.tensor, positions: tl.tensor, layout: tl.tuple, kv_heads: tl.constexpr, d: tl.constexpr
) -> tl.tuple:
    prefix_start, prefix_length, shift = layout
    tokens = positions + tl.where(positions < prefix_length, prefix_start, shift)
    places = _channels(tokens * kv_heads + tl.program_id(0) % kv_heads, d)
    return tl.load(k + places), tl.load(v + places)


@triton.jit
def _forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    output: tl.tensor,
    logsumexp: tl.tensor,
    tiles: tl.tensor,
    kv_heads: tl.constexpr,
    heads_per_key: tl.constexpr,
    d: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    heads, query_positions, first_query, last_query, layout = _query_tile(tiles, kv_heads, heads_per_key, size)
    queries, scale = tl.load(q + _channels(heads, d)), _LOG2_E / d**0.5
    row_max, row_sum = tl.full([size], -1e30, tl.float32), tl.zeros([size], tl.float32)
    acc = tl.zeros([size, d], tl.float32)
    for first in range(0, last_query + 1, block):
        positions = first + tl.arange(0, block)
        keys, values = _load_keys(k, v, tl.minimum(positions, last_query), layout, kv_heads, d)
        scores = tl.dot(queries, tl.trans(keys))
        if first + block > first_query:
            scores = tl.where(positions[None, :] <= query_positions[:, None], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1) * scale)
        p = tl.exp2(scores * scale - new_max[:, None])
        alpha = tl.exp2(row_max - new_max)
        acc = tl.dot(p.to(values.dtype), values, acc * alpha[:, None])
        row_sum = row_sum * alpha + tl.sum(p, axis=1)
        row_max = new_max
    tl.store(output + _channels(heads, d), acc * (1 / row_sum)[:, None])
    tl.store(logsumexp + heads, row_max + tl.log2(row_sum))


@triton.jit
def _query_gradient(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    upstream: tl.tensor,
    logsumexp: tl.tensor,
    delta: tl.tensor,
    output: tl.tensor,
    dq: tl.tensor,
    tiles: tl.tensor,
    kv_heads: tl.constexpr,
    heads_per_key: tl.constexpr,
    d: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """This also writes `delta`, each row's sum of p dp, which the keys' gradients need too."""
    heads, query_positions, first_query, last_query, layout = _query_tile(tiles, kv_heads, heads_per_key, size)
    places, scale = _channels(heads, d), _LOG2_E / d**0.5
    queries, do, row_logsumexp = tl.load(q + places), tl.load(upstream + places), tl.load(logsumexp + heads)
    row_delta = tl.sum(tl.load(output + places).to(tl.float32) * do.to(tl.float32), axis=1)
    tl.store(delta + heads, row_delta)
    acc = tl.zeros([size, d], tl.float32)
    for first in range(0, last_query + 1, block):
        positions = first + tl.arange(0, block)
        keys, values = _load_keys(k, v, tl.minimum(positions, last_query), layout, kv_heads, d)
        scores, dp = tl.dot(queries, tl.trans(keys)), tl.dot(do, tl.trans(values))
        p = tl.exp2(scores * scale - row_logsumexp[:, None])
        if first + block > first_query:
            p = tl.where(positions[None, :] <= query_positions[:, None], p, 0.0)
        acc = tl.dot((p * (dp - row_delta[:, None])).to(keys.dtype), keys, acc)
    tl.store(dq + places, acc * d**-0.5)


@triton.jit
def _key_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    upstream: tl.tensor,
    logsumexp: tl.tensor,
    delta: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    tiles: tl.tensor,
    kv_heads: tl.constexpr,
    heads_per_key: tl.constexpr,
    d: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Here the scores are transposed: [keys, rows]."""
    tile = tiles + _KEY_FIELDS * (tl.program_id(0) // kv_heads)
    first_key, end_key, first_row, end_row = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    tokens = first_key + tl.arange(0, size)
    places = _channels(tl.minimum(tokens, end_key - 1) * kv_heads + tl.program_id(0) % kv_heads, d)
    keys, values, scale = tl.load(k + places), tl.load(v + places), _LOG2_E / d**0.5
    key_acc, value_acc = tl.zeros([size, d], tl.float32), tl.zeros([size, d], tl.float32)
    for first in range(first_row, end_row, block):
        rows = first + tl.arange(0, block)
        heads = _heads(tl.minimum(rows, end_row - 1), kv_heads, heads_per_key)
        queries, do = tl.load(q + _channels(heads, d)), tl.load(upstream + _channels(heads, d))
        p = tl.exp2(tl.dot(keys, tl.trans(queries)) * scale - tl.load(logsumexp + heads)[None, :])
        if first < end_key * heads_per_key or first + block > end_row:
            p = tl.where(tokens[:, None] * heads_per_key <= tl.where(rows < end_row, rows, -1)[None, :], p, 0.0)
        value_acc = tl.dot(p.to(do.dtype), do, value_acc)
        ds = p * (tl.dot(values, tl.trans(do)) - tl.load(delta + heads)[None, :])
        key_acc = tl.dot(ds.to(queries.dtype), queries, key_acc)
    is_own = tokens[:, None] < end_key
    tl.atomic_add(dk + places, key_acc * d**-0.5, mask=is_own, sem="relaxed")
    tl.atomic_add(dv + places, value_acc, mask=is_own, sem="relaxed")
