"""LoRA in the sampler. `LoraLinear` in `lora.py` is the plain twin.

An adapter's two products are too small to fill a GPU, and one after another they would nearly double a decode step's
time in products. So they run on a second stream, beside the base's.
"""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minirl.model import int8
from minirl.model.head import matmul_fp32
from minirl.model.lora import LoraLinear
from minirl.model.transformer import concatenate

_MAX_TOKENS_BESIDE = 1024  # more fill the GPU anyway, and a stream keeps the memory that it has once used


class FusedAdapters:
    """Runs the adapters of several linear layers as one: the A's are stacked, and the B's lie along a diagonal."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        adapted = [linear for linear in linears if isinstance(linear, LoraLinear)]
        self._scale, rank = adapted[0].scale, adapted[0].lora_A.out_features
        self._a = concatenate([linear.lora_A.weight for linear in adapted])
        sizes = [linear.out_features for linear in linears]
        self._b = nn.Parameter(self._a.new_zeros(sum(sizes), len(self._a)), requires_grad=False)
        rows = dict(zip(linears, self._b.split(sizes), strict=True))
        for number, linear in enumerate(adapted):
            linear.lora_B.weight.data = rows[linear].split(rank, dim=1)[number].copy_(linear.lora_B.weight.detach())

    def add_to_product(self, x: Tensor, matrix: list[Tensor]) -> Tensor:
        """Return x W^T + scale x A^T B^T in fp32. The `matrix` is W, or its codes and scales."""
        base, low_rank = _both_products(x, matrix, self._a, self._b)
        return base + self._scale * low_rank


@torch.library.custom_op("minirl::base_and_adapter_products", mutates_args=())
def _both_products(x: Tensor, matrix: list[Tensor], a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """This is an operator, because the compiler knows only one stream."""
    if not x.is_cuda or len(x) > _MAX_TOKENS_BESIDE:
        return _base_product(x, matrix), F.linear(F.linear(x, a), b)
    main, side = torch.cuda.current_stream(x.device), _side_stream(x.device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        low_rank = F.linear(F.linear(x, a), b)
    base = _base_product(x, matrix)
    main.wait_stream(side)
    return base, low_rank


@_both_products.register_fake
def _empty_products(x: Tensor, matrix: list[Tensor], a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    shape = x.shape[0], b.shape[0]
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape)


def _base_product(x: Tensor, matrix: list[Tensor]) -> Tensor:
    if len(matrix) == 1:
        return matmul_fp32(x, matrix[0].T)
    codes, scales = matrix
    return int8.multiply_into(x.new_empty(len(x), codes.shape[1], dtype=torch.float32), x, codes, scales)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # none of the usual priority, such as the one that captures, is this
