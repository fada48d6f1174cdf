"""How a weight becomes a 16-bit one: by dithered rounding, so that small updates count.

Models are stored in bf16, so each fp32 master weight starts exactly on a bf16 value. Rounded to the nearest, it would
not change until it had moved half way to the next, which takes dozens of updates at the learning rates of RL. Here, a
weight that has moved a tenth of the way rounds to the next value at one index in ten, so the 16-bit model follows the
masters without bias. This is stochastic rounding (Gupta et al., 2015) with the randomness fixed: it is a hash of the
weight's name and index. So there is no state to save, and every rank, the sampler and an export all round alike.
"""

import zlib

import torch
from torch import Tensor

from minirl.model.attention import uses_flash

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of fp32's 23 after the point
_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)  # MurmurHash3's, as int32
_CHUNK_ELEMENTS = {"cuda": 2**23, "cpu": 2**17}


def copy_rounded(out: Tensor, weight: Tensor, name: str, first_row: int = 0) -> Tensor:
    """Do as `out.copy_(weight)` does, but round with dither. A value that `out` can hold exactly is not changed.

    `weight` holds the rows of the parameter `name` from `first_row` on, and `out` is contiguous.
    """
    if out.dtype not in _DROPPED_BITS or out.dtype == weight.dtype:
        return out.copy_(weight)
    source, target, dropped_bits = weight.reshape(-1), out.view(-1), _DROPPED_BITS[out.dtype]
    start = zlib.crc32(name.encode()) + first_row * weight.shape[1:].numel()
    if uses_flash(out.device) and (weight.device, weight.dtype) == (out.device, torch.float32):
        from minirl.model.rounding_kernel import round_into  # Triton comes only with torch's CUDA builds

        round_into(target, source, _as_int32(start), dropped_bits, _MULTIPLIERS)
        return out
    size = _CHUNK_ELEMENTS[out.device.type]
    for first in range(0, len(source), size):
        chunk = source[first : first + size].to(out.device, torch.float32)
        target[first : first + size] = _round(chunk, _as_int32(start + first), dropped_bits)
    return out


def _round(values: Tensor, start: int, dropped_bits: int) -> Tensor:
    """Add noise to the lowest bits of fp32 values, and then clear those bits. The noise hashes `start` + the index."""
    hashed = torch.arange(len(values), dtype=torch.int32, device=values.device).add_(start)
    for multiplier in _MULTIPLIERS:
        hashed.mul_(multiplier)
        hashed ^= hashed >> 16
    mask = 2**dropped_bits - 1
    bits = hashed.bitwise_and_(mask).add_(values.view(torch.int32)).bitwise_and_(~mask)
    return torch.where(values.isnan(), values, bits.view(torch.float32))  # a carry could turn NaN into 0


def _as_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31
