"""The delta rule for whole sequences, by the library fla. `_Chunks` in `delta_rule.py` is its plain twin.

fla's own entry point cannot be compiled. It would cut a layer into six graphs, and the host would take three times as
long to launch an update as the GPU takes to run it. So its two passes are operators here. They are not part of its
public interface, and so only one release will do.
"""

import functools
import importlib.metadata
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirl.model.architecture import DELTANET_CHUNK as CHUNK
from minirl.utils.memory import to_device

RELEASE = "0.6.2"  # as in pyproject.toml


def slow_scan_warnings() -> list[str]:
    """Return why the fast path cannot use fla's kernels on this GPU, or nothing if it can."""
    slower = "DeltaNet runs in compiled PyTorch, which is slower"
    if _installed_release() != RELEASE:
        return [f"{slower}. For its kernels: pip install fla-core=={RELEASE}"]
    triton = tuple(map(int, re.findall(r"\d+", importlib.import_module("triton").__version__)))
    if torch.cuda.get_device_capability()[0] == 9 and triton < (3, 7, 1):
        return [f"{slower}, since fla's gradients are wrong on this GPU with this Triton: pip install 'triton>=3.7.1'."]
    return []


@functools.cache
def _installed_release() -> str | None:
    """Return fla's version without importing it, since every run on a GPU asks, whatever its model."""
    return next((package.version for package in importlib.metadata.distributions(name="fla-core")), None)


class FlaScan:
    """This is `delta_rule.Scan` on the fast path."""

    def __init__(self, lengths: np.ndarray, origins: Tensor) -> None:
        counts = -(-lengths // CHUNK)
        chunks = [(sequence, chunk) for sequence, count in enumerate(counts) for chunk in range(count)]
        self._origins = origins
        self._cu_seqlens = to_device(np.cumsum([0, *lengths]), origins.device)
        self._chunks = to_device(np.ravel(chunks), origins.device)  # if fla listed them, it would wait for the GPU

    def run(
        self, states: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        inputs = (x.contiguous()[None] for x in (q, k, v, log_decay, beta))
        output, last_states, _, _ = _forward(*inputs, states, self._origins, self._cu_seqlens, self._chunks)
        return output[0], last_states


@torch.library.custom_op("minirl::fla_forward", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    states: Tensor,
    origins: Tensor,
    cu_seqlens: Tensor,
    chunks: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the outputs and the last states, and for the backward pass each chunk's decay and triangular inverse."""
    from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd

    where = {"cu_seqlens": cu_seqlens, "chunk_indices": chunks.view(-1, 2), "chunk_size": CHUNK}
    decay, output, inverse, last_states, *_ = chunk_gated_delta_rule_fwd(
        q, k, v, log_decay, beta, scale=1.0, initial_state=states[origins], output_final_state=True, **where
    )
    return output, last_states, decay, inverse


@torch.library.custom_op("minirl::fla_backward", mutates_args=())
def _backward(saved: list[Tensor], output_grad: Tensor, last_states_grad: Tensor) -> list[Tensor]:
    """Return the gradients of q, k, v, log_decay, beta and states, shaped as the first six tensors in `saved`."""
    from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd

    q, k, v, decay, beta, states, origins, cu_seqlens, chunks, inverse = saved
    where = {"cu_seqlens": cu_seqlens, "chunk_indices": chunks.view(-1, 2), "chunk_size": CHUNK}
    upstream = {"do": output_grad.contiguous(), "dht": last_states_grad.contiguous()}
    q_grad, k_grad, v_grad, beta_grad, log_decay_grad, first_states_grad, *_ = chunk_gated_delta_rule_bwd(
        q, k, v, decay, beta, inverse, scale=1.0, initial_state=states[origins], **upstream, **where
    )
    states_grad = torch.zeros_like(states).index_add_(0, origins, first_states_grad)
    gradients = q_grad, k_grad, v_grad, log_decay_grad, beta_grad, states_grad
    return [gradient.to(x.dtype) for gradient, x in zip(gradients, saved, strict=False)]


@_forward.register_fake
def _forward_shapes(*inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _, k, v, log_decay, _, states, origins, _, _ = inputs
    last_states = states.new_empty(origins.shape[0], *states.shape[1:])
    return torch.empty_like(v), last_states, torch.empty_like(log_decay), k.new_empty(*log_decay.shape, CHUNK)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    (q, k, v, _, *rest), (_, _, decay, inverse) = inputs, output
    ctx.save_for_backward(q, k, v, decay, *rest, inverse)


def _gradients(ctx: Any, output_grad: Tensor, last_states_grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(list(ctx.saved_tensors), output_grad, last_states_grad), None, None, None


_backward.register_fake(lambda saved, *_: [torch.empty_like(x) for x in saved[:6]])
_forward.register_autograd(_gradients, setup_context=_save)
