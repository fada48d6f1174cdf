"""Dithered rounding as a Triton kernel, which makes one pass over memory. `rounding.py` has its plain twin."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_ELEMENTS = 2048


def round_into(out: Tensor, values: Tensor, start: int, dropped_bits: int, multipliers: tuple[int, int]) -> None:
    """Round the flat fp32 `values` into `out`, with noise that hashes `start` + the index."""
    if count := values.numel():
        with torch.cuda.device(out.device):
            programs = triton.cdiv(count, _BLOCK_ELEMENTS)
            _round[(programs,)](out, values, count, start, 2**dropped_bits - 1, *multipliers, _BLOCK_ELEMENTS)


@triton.jit(do_not_specialize=["start"])
def _round(
    out: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    MASK: tl.constexpr,
    FIRST_MULTIPLIER: tl.constexpr,
    SECOND_MULTIPLIER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(values + index, mask=index < count)
    hashed = (index.to(tl.int32) + start) * FIRST_MULTIPLIER
    hashed = (hashed ^ (hashed >> 16)) * SECOND_MULTIPLIER
    noise = (hashed ^ (hashed >> 16)) & MASK
    bits = (value.to(tl.int32, bitcast=True) + noise) & (-1 - MASK)
    rounded = tl.where(value != value, value, bits.to(tl.float32, bitcast=True))
    tl.store(out + index, rounded.to(out.dtype.element_ty), mask=index < count)
