"""Training's attention with kernels of our own. `PackedAttention` in `attention.py` is its plain twin.

That one copies a prefix's keys for each suffix, and this one reads them where they lie. On an H100 it takes half
the time. The host cuts the work into tiles, and each is a program of a kernel in `tiled_kernel.py`.

The H / G query heads that share a KV head count as consecutive *rows*: token t has those from t H / G on. So a tile of
queries spans few tokens, and little of it is wasted at a sequence's end or above the diagonal.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minirl.model.architecture import AttentionSpec
from minirl.model.attention import Groups
from minirl.utils.memory import to_device

QUERY_ROWS, KEYS = 128, 64  # in a tile of each kind
QUERY_FIELDS, KEY_FIELDS = 5, 4  # the numbers that describe one
_ROWS_FOR_KEYS = 2048  # a whole group sees its prefix, which would be too much work for one program


def has_tiled_kernel(spec: AttentionSpec) -> bool:
    """Return whether the fast path has one for this layer. The others use FlashAttention 2."""
    return not spec.sliding_window and spec.head_dim in (16, 32, 64, 128)


class _Run(NamedTuple):
    """A prefix or a suffix, as positions in the pack."""

    start: int
    end: int
    prefix_start: int
    prefix_length: int
    seen_until: int
    """The end of the tokens that attend to it: its own for a suffix, and its group's for a prefix."""


class TiledAttention:
    def __init__(self, groups: Groups, heads_per_key: int, device: torch.device) -> None:
        runs = list(_runs(groups))
        self.query_tiles = to_device(_query_tiles(runs, heads_per_key).ravel(), device)
        self.key_tiles = to_device(_key_tiles(runs, heads_per_key).ravel(), device)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _attend(q, k, v, self.query_tiles, self.key_tiles)[0]


def _runs(groups: Groups) -> Iterator[_Run]:
    start = 0
    for prefix_length, suffix_lengths in groups:
        prefix_start, start = start, start + prefix_length
        yield _Run(prefix_start, start, 0, 0, seen_until=start + sum(suffix_lengths))
        for length in suffix_lengths:
            yield _Run(start, start + length, prefix_start, prefix_length, seen_until=start + length)
            start += length


def _query_tiles(runs: list[_Run], heads_per_key: int) -> np.ndarray:
    """Return each tile's first row and its end, and its run's start, prefix start and prefix length."""
    tiles = [
        (first, min(first + QUERY_ROWS, run.end * heads_per_key), run.start, run.prefix_start, run.prefix_length)
        for run in runs
        for first in range(run.start * heads_per_key, run.end * heads_per_key, QUERY_ROWS)
    ]
    table = np.array(tiles, np.int32)
    return _longest_first(table, work=table[:, 1] // heads_per_key - table[:, 2] + table[:, 4])


def _key_tiles(runs: list[_Run], heads_per_key: int) -> np.ndarray:
    """Return each tile's first key and its end, and the first and the end of some rows that attend to those keys."""
    tiles = [
        (key, min(key + KEYS, run.end), row, min(row + _ROWS_FOR_KEYS, run.seen_until * heads_per_key))
        for run in runs
        for key in range(run.start, run.end, KEYS)
        for row in range(key * heads_per_key, run.seen_until * heads_per_key, _ROWS_FOR_KEYS)
    ]
    table = np.array(tiles, np.int32)
    return _longest_first(table, work=table[:, 3] - table[:, 2])


def _longest_first(tiles: np.ndarray, work: np.ndarray) -> np.ndarray:
    """Programs start in order, so the short ones then fill the gaps at the end."""
    return tiles[np.argsort(-work, kind="stable")]


@torch.library.custom_op("minirl::tiled_attention", mutates_args=())
def _attend(q: Tensor, k: Tensor, v: Tensor, query_tiles: Tensor, key_tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output [T, H, d] and each row's logsumexp [T * H]."""
    from minirl.model.tiled_kernel import forward  # Triton comes only with torch's CUDA builds

    return forward(q.contiguous(), k.contiguous(), v.contiguous(), query_tiles)


@torch.library.custom_op("minirl::tiled_attention_backward", mutates_args=())
def _gradients(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    from minirl.model.tiled_kernel import backward

    return backward(*(tensor.contiguous() for tensor in tensors))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *(grad.to(upstream.dtype) for grad in _gradients([*ctx.saved_tensors, upstream])), None, None


_attend.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[0] * q.shape[1], dtype=torch.float32)))
_attend.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(
    lambda x: (x[0].new_empty(x[0].shape), *(y.new_empty(y.shape, dtype=torch.float32) for y in x[1:3]))
)
