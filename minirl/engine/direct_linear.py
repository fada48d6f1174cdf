"""A linear layer whose backward pass adds the weight's gradient to an fp32 sum inside the matrix product.

`nn.Linear` is its plain twin. That writes the gradient in 16 bits, and a second kernel has to read it and add it.
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minirl.model.head import add_product_fp32
from minirl.model.lora import adaptable_linears, is_adapter


class DirectLinear(nn.Linear):
    gradient_sum: Tensor | None = None
    """While there is one, the weight's gradient is added to it, and `weight.grad` gets nothing."""

    def forward(self, input: Tensor) -> Tensor:
        if self.gradient_sum is None:
            return super().forward(input)
        return _linear(input, self.weight, self.bias, self.gradient_sum)


def make_direct(model: nn.Module) -> dict[str, DirectLinear]:
    """Convert the layers' linear maps that learn, but for adapters, and return them by their weights' names."""
    linears = {}
    for name, linear in adaptable_linears(model).items():
        if linear.weight.requires_grad and not is_adapter(name):
            linear.__class__ = DirectLinear
            linears[f"{name}.weight"] = cast(DirectLinear, linear)
    return linears


@torch.library.custom_op("minirl::direct_linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, gradient_sum: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


@torch.library.custom_op("minirl::add_weight_gradient", mutates_args=("gradient_sum",))
def _add_weight_gradient(gradient_sum: Tensor, grad: Tensor, x: Tensor) -> None:
    add_product_fp32(gradient_sum, grad.T, x)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None, Tensor], output: Tensor) -> None:
    x, weight, _, gradient_sum = inputs
    ctx.save_for_backward(x, weight, gradient_sum)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
    x, weight, gradient_sum = ctx.saved_tensors
    _add_weight_gradient(gradient_sum, grad, x)
    return grad @ weight, None, grad.sum(dim=0) if ctx.needs_input_grad[2] else None, None


_linear.register_fake(lambda x, weight, bias, gradient_sum: F.linear(x, weight, bias))
_linear.register_autograd(_gradients, setup_context=_save)
