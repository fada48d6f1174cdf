"""A linear layer whose backward pass adds the weight's gradient to an fp32 sum, inside the matrix product.

`nn.Linear` is its plain twin. That writes the gradient in 16 bits, and a second kernel has to read it and add it.

The compiler has to see two operators. The first is the forward pass, which gives the layer its own backward pass. The
second declares that this changes the sum, so the compiler neither drops the addition nor makes it on a copy.
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minirl.model.head import add_product_fp32
from minirl.model.lora import adaptable_linears, is_adapter


class DirectLinear(nn.Linear):
    gradient_sum: Tensor | None = None
    """It has the weight's shape. While there is one, the gradient is added to it, and `weight.grad` gets nothing."""

    def forward(self, input: Tensor) -> Tensor:
        if self.gradient_sum is None:
            return super().forward(input)
        return _linear(input, self.weight, self.bias, self.gradient_sum)


def make_direct(model: nn.Module) -> dict[str, DirectLinear]:
    """Convert the layers' linear maps that learn, other than adapters. Return them by their weights' names."""
    linears = {}
    for name, linear in adaptable_linears(model).items():
        if linear.weight.requires_grad and not is_adapter(name):
            linear.__class__ = DirectLinear  # FSDP2 holds on to the module, so it cannot be replaced
            linears[f"{name}.weight"] = cast(DirectLinear, linear)
    return linears


@torch.library.custom_op("minirl::direct_linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, gradient_sum: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None, Tensor], output: Tensor) -> None:
    x, weight, _, gradient_sum = inputs
    ctx.save_for_backward(x, weight)
    ctx.gradient_sum = gradient_sum


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
    x, weight = ctx.saved_tensors
    grad_rows = grad.flatten(0, -2)
    torch.ops.minirl.add_weight_gradient(ctx.gradient_sum, grad_rows, x.flatten(0, -2))
    return grad @ weight, None, grad_rows.sum(dim=0) if ctx.needs_input_grad[2] else None, None


def _add_weight_gradient(gradient_sum: Tensor, grad: Tensor, x: Tensor) -> None:
    """Autograd is not told of the change, or it would refuse another backward pass that holds the same sum."""
    add_product_fp32(gradient_sum.data, grad.T, x)


_linear.register_fake(lambda x, weight, bias, gradient_sum: F.linear(x, weight, bias))
_linear.register_autograd(_gradients, setup_context=_save)
torch.library.define("minirl::add_weight_gradient", "(Tensor(a!) gradient_sum, Tensor grad, Tensor x) -> ()")
torch.library.impl("minirl::add_weight_gradient", ("cpu", "cuda"), _add_weight_gradient)
torch.library.register_fake("minirl::add_weight_gradient", lambda gradient_sum, grad, x: None)
