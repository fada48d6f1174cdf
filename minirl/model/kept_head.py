"""The output head under `head_logits = "keep"`. `head.py` is its plain twin, which computes the logits twice.

The gradient of log p[target] by a token's logits is (one_hot - p) times one number, which only the loss knows. So the
forward pass keeps one_hot - p, in the weights' 16 bits, and the backward pass puts that number on the narrow side of
each product. That saves one of the head's four products, and a pass over the logits.
"""

from typing import Any

import torch
from torch import Tensor

from minirl.model import head
from minirl.model.compiling import compiled_by_rows
from minirl.model.head import Softmax, add_product_fp32, in_chunks, matmul_fp32


def token_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, softmax: Softmax) -> tuple[Tensor, ...]:
    """Return what `head.token_logprobs` does. An entropy has a gradient of another form, and is left to that."""
    if softmax.with_entropy or not torch.is_grad_enabled():
        return head.token_logprobs(hidden, weight, targets, softmax)
    return (_KeptHead.apply(hidden, weight, targets, softmax),)


class _KeptHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, softmax: Softmax) -> Tensor:
        parts = [
            _logprobs_and_residuals(matmul_fp32(rows, weight.T), ids, softmax, weight.dtype)
            for rows, ids in in_chunks(weight, hidden, targets)
        ]
        logprobs, residuals = zip(*parts, strict=True)
        ctx.save_for_backward(hidden, weight, *residuals)
        ctx.scale = softmax.scale
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, *residuals = ctx.saved_tensors
        factors = upstream[0][:, None] * ctx.scale
        hidden_grad = (torch.cat([matmul_fp32(part, weight) for part in residuals]) * factors).to(hidden.dtype)
        if not ctx.needs_input_grad[1]:
            return hidden_grad, None, None, None
        weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        scaled = (hidden * factors).to(hidden.dtype).split(list(map(len, residuals)))
        for part, rows in zip(residuals, scaled, strict=True):
            add_product_fp32(weight_grad, part.T, rows)
        return hidden_grad, weight_grad.to(weight.dtype), None, None


@compiled_by_rows
def _logprobs_and_residuals(
    logits: Tensor, targets: Tensor, softmax: Softmax, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return log p[target], and one_hot - p."""
    logits = softmax.apply_temperature(logits)
    logsumexp = head.row_logsumexp(logits)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    residuals = is_target.float() - (logits - logsumexp[:, None]).exp()
    return logits.gather(1, targets[:, None])[:, 0] - logsumexp, residuals.to(dtype)
