"""The output head, in chunks of tokens, so that no tokens-by-vocabulary tensor is ever whole.

The forward pass keeps one number for each token, the logsumexp of its logits. The backward
pass computes each chunk's logits again.
"""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from minirl.model.compiling import compiled_by_rows

_CHUNK_TOKENS = {"cuda": 2048, "cpu": 256}
_MIN_CHUNK_LOGITS = {"cuda": 2**22, "cpu": 2**16}
IMPOSSIBLE = -1e30  # a logit with probability 0 which, unlike -inf, can be multiplied by that 0


class Softmax:
    """How logits become the policy's distribution. The sampler, the reference and the teacher use the same."""

    def __init__(
        self,
        temperature: float,
        token_ids: Iterable[int],
        vocab_size: int,
        device: torch.device,
        with_entropy: bool = False,
    ) -> None:
        self.with_entropy = with_entropy  # it costs more passes over the logits
        self.scale: float | Tensor = 1 / (temperature or 1.0)  # greedy decoding records the plain log-probabilities
        # An embedding table is often padded with rows that the tokenizer cannot decode.
        self.unknown = torch.ones(vocab_size, dtype=torch.bool, device=device)
        self.unknown[[token for token in token_ids if token < vocab_size]] = False

    def at_temperature(self, temperature: float) -> "Softmax":
        """Return a copy for sampling. Its scale is a tensor, so that another temperature compiles nothing anew."""
        softmax = copy.copy(self)
        softmax.scale = torch.tensor(1 / (temperature or 1.0), dtype=torch.float32, device=self.unknown.device)
        return softmax

    def apply_temperature(self, logits: Tensor) -> Tensor:
        return (logits * self.scale).masked_fill_(self.unknown, IMPOSSIBLE)


def matmul_fp32(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b in fp32, with no gradient. In bf16 a logit near 20 would be rounded by up to 0.06."""
    return torch.mm(a, b, out_dtype=torch.float32) if _widens(a) else a.float() @ b.float()


@torch.library.custom_op("minirl::linear_fp32", mutates_args=())
def linear_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """Return x W^T in fp32. This is an operator, because torch's own has no derivative."""
    return matmul_fp32(x, weight.T)


def _save_linear(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    x, weight = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _linear_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
    x, weight = ctx.saved_tensors
    gradient = gradient.to(weight.dtype)
    return gradient @ weight, None if x is None else gradient.T @ x


linear_fp32.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32))
linear_fp32.register_autograd(_linear_gradients, setup_context=_save_linear)


def add_product_fp32(total: Tensor, a: Tensor, b: Tensor) -> None:
    if _widens(a):
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(a.float(), b.float())


def _widens(a: Tensor) -> bool:
    """Return whether 16-bit inputs can be multiplied into an fp32 result, as they can only on a GPU."""
    return a.is_cuda and a.dtype != torch.float32


def token_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, softmax: Softmax) -> tuple[Tensor, ...]:
    """Return log softmax(hidden [N, D] @ weight [V, D].T) at targets [N], in fp32, and the entropies if asked for."""
    logprobs, entropies = _ChunkedHead.apply(hidden, weight, targets, softmax)
    return (logprobs, entropies) if softmax.with_entropy else (logprobs,)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
        parts = [
            normalise(matmul_fp32(rows, weight.T), ids, softmax) for rows, ids in in_chunks(weight, hidden, targets)
        ]
        logprobs, logsumexp, entropies = (torch.cat(part) for part in zip(*parts, strict=True))
        ctx.save_for_backward(hidden, weight, targets, logsumexp, entropies)
        ctx.softmax = softmax
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, *by_token = ctx.saved_tensors
        hidden_grads = []
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows, *rest in in_chunks(weight, hidden, *by_token, *upstream):
            grad = logit_gradient(matmul_fp32(rows, weight.T), *rest, softmax=ctx.softmax, dtype=weight.dtype)
            hidden_grads.append(grad @ weight)
            if weight_grad is not None:
                add_product_fp32(weight_grad, grad.T, rows)
            del grad  # or it would lie beside the next chunk's
        return torch.cat(hidden_grads), None if weight_grad is None else weight_grad.to(weight.dtype), None, None


def chunk_tokens(device: str, vocab_size: int) -> int:
    """Return a chunk's length. A tiny vocabulary gets longer ones, or launching would outlast computing."""
    return max(_CHUNK_TOKENS[device], _MIN_CHUNK_LOGITS[device] // vocab_size)


def in_chunks(weight: Tensor, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Yield the tensors' rows, a chunk of tokens at a time. The weight's vocabulary decides a chunk's length."""
    count = math.ceil(len(tensors[0]) / chunk_tokens(weight.device.type, len(weight)))
    for parts in zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True):
        yield [part.detach().clone() for part in parts]  # compiled code is specific to a view's offset and base


@compiled_by_rows
def normalise(logits: Tensor, targets: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor, Tensor]:
    """Return log p[target], the logsumexp, and the entropy or 0."""
    logits = softmax.apply_temperature(logits)
    # A whole row would be read twice, for its maximum and for its sum. A tile stays in registers for both.
    tile = 128 if logits.shape[1] % 128 == 0 else logits.shape[1]
    logsumexp = logits.unflatten(1, (-1, tile)).logsumexp(dim=-1).logsumexp(dim=-1)
    entropies = torch.zeros_like(logsumexp)
    if softmax.with_entropy:
        log_p = logits - logsumexp[:, None]
        entropies = -(log_p.exp() * log_p).sum(dim=-1)
    return logits.gather(1, targets[:, None])[:, 0] - logsumexp, logsumexp, entropies


@compiled_by_rows
def logit_gradient(
    logits: Tensor,
    targets: Tensor,
    logsumexp: Tensor,
    entropies: Tensor,
    logprob_grad: Tensor,
    entropy_grad: Tensor,
    *,
    softmax: Softmax,
    dtype: torch.dtype,
) -> Tensor:
    """Return the gradient of the logits. That of log p[target] is one_hot - p, and the entropy's is -p (log p + H)."""
    log_p = softmax.apply_temperature(logits) - logsumexp[:, None]
    p = log_p.exp() if softmax.with_entropy else log_p.exp_()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = (is_target.float() - p) * (logprob_grad[:, None] * softmax.scale)
    if softmax.with_entropy:
        gradient -= p * (log_p + entropies[:, None]) * (entropy_grad[:, None] * softmax.scale)
    return gradient.to(dtype)
