"""The output head under `head_logits = "keep"`. `head.py` is its plain twin, which computes the logits twice.

The loss's gradient by a token's logits is that of log p[target], times one number that only the loss knows. So the
forward pass keeps the former, in the weights' dtype, as G [N, V]. With those numbers as c [N, 1], the backward pass
takes c (G W) and G^T (c hidden), and never scales G itself. That saves one of the head's four products.
"""

from typing import Any

import torch
from torch import Tensor

from minirl.model import head
from minirl.model.head import Softmax, add_product_fp32, in_chunks, logit_gradient, matmul_fp32, normalise


def token_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, softmax: Softmax) -> tuple[Tensor, ...]:
    """Return what `head.token_logprobs` does. An entropy has a gradient of another form, and is left to that."""
    if softmax.with_entropy or not torch.is_grad_enabled():
        return head.token_logprobs(hidden, weight, targets, softmax)
    return (_KeptHead.apply(hidden, weight, targets, softmax),)


class _KeptHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, softmax: Softmax) -> Tensor:
        parts = [_forward_chunk(rows, weight, ids, softmax) for rows, ids in in_chunks(weight, hidden, targets)]
        logprobs, logit_grads = zip(*parts, strict=True)
        ctx.save_for_backward(hidden, weight, *logit_grads)
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, *logit_grads = ctx.saved_tensors
        factors = upstream[0][:, None]
        hidden_grad = (torch.cat([matmul_fp32(grad, weight) for grad in logit_grads]) * factors).to(hidden.dtype)
        if not ctx.needs_input_grad[1]:
            return hidden_grad, None, None, None
        weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        scaled = (hidden * factors).to(hidden.dtype).split(list(map(len, logit_grads)))
        for grad, rows in zip(logit_grads, scaled, strict=True):
            add_product_fp32(weight_grad, grad.T, rows)
        return hidden_grad, weight_grad.to(weight.dtype), None, None


def _forward_chunk(rows: Tensor, weight: Tensor, targets: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
    """Return log p[target], and its gradient by the logits."""
    logits = matmul_fp32(rows, weight.T)
    logprobs, logsumexp, entropies = normalise(logits, targets, softmax)
    upstream = torch.ones_like(logprobs), torch.zeros_like(entropies)
    grad = logit_gradient(logits, targets, logsumexp, entropies, *upstream, softmax=softmax, dtype=weight.dtype)
    return logprobs, grad
