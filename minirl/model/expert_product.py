"""Products of tokens with their experts' matrices, and the gradients of those.

A pair is a token with one of its `top_k` experts. Inputs and outputs stay in the tokens' order, and an `Assignment`
lists the pairs expert by expert. The plain products loop over the experts, which waits for the GPU. They are the twins
of the kernels in `expert_kernel.py`, which never do. All are operators, so that the compiler calls them as they are.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from minirl.model import int8
from minirl.model.attention import uses_flash

Assignment = tuple[Tensor, Tensor]
"""The pairs' numbers in the order of their experts, shaped [T, top_k], and where each expert's begin, [experts + 1]."""


@torch.library.custom_op("minirl::assign", mutates_args=())
def assign(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Return the `Assignment` for each token's experts [T, top_k]."""
    in_order, order = experts.flatten().to(torch.int16).sort(stable=True)
    numbers = torch.arange(num_experts + 1, dtype=torch.int16, device=experts.device)
    return order.view(experts.shape), torch.searchsorted(in_order, numbers, out_int32=True)


@assign.register_fake
def _empty_assignment(experts: Tensor, num_experts: int) -> Assignment:
    return experts.new_empty(experts.shape), experts.new_empty(num_experts + 1, dtype=torch.int32)


@torch.library.custom_op("minirl::expert_product", mutates_args=())
def expert_product(
    x: Tensor, weight: Tensor, scales: Tensor | None, order: Tensor, offsets: Tensor, transposed: bool
) -> Tensor:
    """Take x [T, K] to each pair's product [T, top_k, N], or x [T, top_k, K] to the sum of each token's [T, N].

    The weight is [experts * N, K], or if `transposed` [experts * K, N]. With `scales`, it is the codes of `int8.py`.
    """
    out = x.new_empty(*order.shape, _output_size(weight, scales, offsets, transposed))
    if uses_flash(x.device):
        from minirl.model import expert_kernel  # Triton comes only with torch's CUDA builds

        expert_kernel.multiply_into(out, x.contiguous(), weight.contiguous(), scales, order, offsets, transposed)
    else:
        plain_multiply_into(out, x, weight, scales, order, offsets, transposed)
    return out if x.ndim == 2 else out.sum(dim=1)


@expert_product.register_fake
def _empty_product(
    x: Tensor, weight: Tensor, scales: Tensor | None, order: Tensor, offsets: Tensor, transposed: bool
) -> Tensor:
    return x.new_empty(*order.shape[: 2 if x.ndim == 2 else 1], _output_size(weight, scales, offsets, transposed))


def _output_size(weight: Tensor, scales: Tensor | None, offsets: Tensor, transposed: bool) -> int:
    return weight.shape[1] if transposed else weight.shape[0 if scales is None else 1] // (offsets.shape[0] - 1)


@torch.library.custom_op("minirl::expert_weight_gradient", mutates_args=())
def _weight_gradient(gradient: Tensor, x: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
    out = _empty_gradient(gradient, x, order, offsets)
    if uses_flash(x.device):
        from minirl.model import expert_kernel

        expert_kernel.weight_gradient_into(out, gradient.contiguous(), x.contiguous(), order, offsets)
    else:
        plain_weight_gradient_into(out, gradient, x, order, offsets)
    return out


def _empty_gradient(gradient: Tensor, x: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
    return x.new_empty((offsets.shape[0] - 1) * gradient.shape[-1], x.shape[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, order, offsets, _ = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight, order, offsets)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, order, offsets = ctx.saved_tensors
    weight_gradient = None if x is None else _weight_gradient(gradient, x, order, offsets)
    return (
        expert_product(gradient, weight, None, order, offsets, transposed=True),
        weight_gradient,
        None,
        None,
        None,
        None,
    )


_weight_gradient.register_fake(_empty_gradient)
expert_product.register_autograd(_backward, setup_context=_save)


def plain_multiply_into(
    out: Tensor, x: Tensor, weight: Tensor, scales: Tensor | None, order: Tensor, offsets: Tensor, transposed: bool
) -> None:
    """Set out [T, top_k, N] to each pair's product."""
    size = x.shape[-1] if transposed else out.shape[-1]
    for expert, pairs in _pairs_by_expert(order, offsets):
        inputs, rows = _rows_of(x, pairs, order), slice(expert * size, (expert + 1) * size)
        if scales is None:
            product = inputs @ (weight[rows] if transposed else weight[rows].T)
        else:
            product = int8.plain_product(inputs, weight[:, rows], scales[:, rows])
        out.flatten(0, 1)[pairs] = product.to(out.dtype)


def plain_weight_gradient_into(out: Tensor, gradient: Tensor, x: Tensor, order: Tensor, offsets: Tensor) -> None:
    """Set each expert's rows of out [experts * N, K] to the sum over its pairs of the gradient [N] times x [K]."""
    by_expert = out.zero_().split(gradient.shape[-1])
    for expert, pairs in _pairs_by_expert(order, offsets):
        by_expert[expert].copy_(_rows_of(gradient, pairs, order).T @ _rows_of(x, pairs, order))


def _pairs_by_expert(order: Tensor, offsets: Tensor) -> Iterator[tuple[int, Tensor]]:
    for expert, (first, end) in enumerate(itertools.pairwise(offsets.tolist())):
        if first < end:
            yield expert, order.flatten()[first:end]


def _rows_of(x: Tensor, pairs: Tensor, order: Tensor) -> Tensor:
    """Return these pairs' rows of x, which has one for each token or for each pair."""
    return x[pairs // order.shape[1]] if x.ndim == 2 else x.flatten(0, 1)[pairs]
