"""The sampler's matrices in 8 bits, for `rollout.weights = "int8"`. Inputs and outputs keep their dtype.

A row has one scale for each group of 128 weights, which takes the group's largest to 127. Decoding mostly reads
weights, so half the bytes are also faster. `plain_product` is the twin of the kernel in `int8_kernel.py`.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minirl.model.attention import uses_flash

GROUP = 128
CHUNK_ELEMENTS = 2**24  # that are quantised at a time
_LARGEST = 127


class Int8Matrix:
    """This takes the place of some linear layers' weights, one below the other. It has `Matrix`'s methods."""

    def __init__(self, linears: Sequence[nn.Linear], device: torch.device) -> None:
        """Each linear layer loses its `weight`, and gets views of the `codes` and `scales`, to be loaded by name."""
        sizes = [linear.out_features for linear in linears]
        groups = math.ceil(linears[0].in_features / GROUP)
        # The groups come first, so that the kernel reads a tile of rows in one piece.
        self._codes = _parameter(torch.zeros(groups, sum(sizes), GROUP, dtype=torch.int8, device=device))
        self._scales = _parameter(torch.zeros(groups, sum(sizes), dtype=torch.bfloat16, device=device))
        for linear, codes, scales in zip(
            linears, self._codes.split(sizes, 1), self._scales.split(sizes, 1), strict=True
        ):
            del linear.weight
            linear.codes, linear.scales = _parameter(codes), _parameter(scales)

    @property
    def tensors(self) -> list[Tensor]:
        return [self._codes, self._scales]

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = _product(x, self._codes, self._scales)
        return y if bias is None else y + bias

    def add_product(self, total: Tensor, x: Tensor) -> None:
        _add_product(total, x, self._codes, self._scales)


def _parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)  # torch.compile holds a parameter's shape fixed


def stored_bytes(rows: int, columns: int) -> int:
    return rows * math.ceil(columns / GROUP) * (GROUP + 2)


def quantise(weight: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Write a weight [N, K] to codes [groups, N, GROUP] and scales [groups, N], a few rows at a time."""
    step = math.ceil(CHUNK_ELEMENTS / weight.shape[1])
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        groups = F.pad(weight[rows].to(codes.device), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
        largest = torch.linalg.vector_norm(groups, math.inf, dim=-1, keepdim=True).float()
        scale = (largest / _LARGEST).to(scales.dtype)  # the codes are for the scale as it is stored
        rounded = (groups / scale.float().clamp(min=1e-30)).round_().clamp_(-_LARGEST, _LARGEST)
        codes[:, rows] = rounded.transpose(0, 1)
        scales[:, rows] = scale[..., 0].T


def plain_product(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """Return x [T, K] @ W.T in fp32, where W [N, K] is the weight that the codes and scales stand for."""
    step = math.ceil(CHUNK_ELEMENTS / x.shape[1])
    parts = zip(codes.split(step, dim=1), scales.split(step, dim=1), strict=True)
    weights = ((part * scale[..., None].float()).transpose(0, 1).flatten(1) for part, scale in parts)
    return torch.cat([F.linear(x.float(), weight[:, : x.shape[1]]) for weight in weights], dim=1)


def multiply_into(out: Tensor, x: Tensor, codes: Tensor, scales: Tensor, accumulate: bool = False) -> Tensor:
    """Set `out` to the product, or add that to it, and return it."""
    if uses_flash(x.device):
        from minirl.model import int8_kernel  # Triton comes only with torch's CUDA builds

        int8_kernel.multiply_into(out, x.contiguous(), codes, scales, accumulate)
        return out
    return out.copy_(plain_product(x, codes, scales) + (out if accumulate else 0))


@torch.library.custom_op("minirl::int8_product", mutates_args=())
def _product(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return multiply_into(x.new_empty(len(x), codes.shape[1]), x, codes, scales)


_product.register_fake(lambda x, codes, scales: x.new_empty(x.shape[0], codes.shape[1]))


@torch.library.custom_op("minirl::add_int8_product", mutates_args=("total",))
def _add_product(total: Tensor, x: Tensor, codes: Tensor, scales: Tensor) -> None:
    multiply_into(total, x, codes, scales, accumulate=True)
