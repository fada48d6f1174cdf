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

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = _product(x, self._codes, self._scales)
        return y if bias is None else y + bias

    def add_product(self, total: Tensor, x: Tensor, total_scale: float = 1.0) -> None:
        _add_product(total, x, self._codes, self._scales, total_scale)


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


def _multiply_into(out: Tensor, x: Tensor, codes: Tensor, scales: Tensor, out_scale: float | None) -> None:
    """Set `out` to the product, plus `out_scale` times its old value if that is given."""
    if uses_flash(x.device):
        from minirl.model.int8_kernel import multiply_into  # Triton comes only with torch's CUDA builds

        multiply_into(out, x.contiguous(), codes, scales, out_scale)
    else:
        out.copy_(plain_product(x, codes, scales) + (0 if out_scale is None else out_scale * out.float()))


@torch.library.custom_op("minirl::int8_product", mutates_args=())
def _product(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    out = _empty_product(x, codes, scales)
    _multiply_into(out, x, codes, scales, None)
    return out


def _empty_product(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[1])


_product.register_fake(_empty_product)


@torch.library.custom_op("minirl::add_int8_product", mutates_args=("total",))
def _add_product(total: Tensor, x: Tensor, codes: Tensor, scales: Tensor, total_scale: float) -> None:
    _multiply_into(total, x, codes, scales, total_scale)
