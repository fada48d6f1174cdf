"""The gated delta rule. Each value head has a state S [key_dim, value_dim] in fp32, and for each token:

    S = exp(log_decay) S            forget a little
    S = S + beta k (v - S^T k)^T    move what S holds for k towards v
    output = S^T q

`step` is just that. `Scan.run` gives the same for whole sequences, 64 tokens at a time: in plain PyTorch, or on the
fast path by the kernels of the library fla. Several value heads may share a head of q and k.
"""

import functools
import importlib.util
import re
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minirl.model.architecture import DELTANET_CHUNK as CHUNK
from minirl.model.attention import uses_flash
from minirl.model.compiling import compiled_by_rows
from minirl.utils.memory import to_device


def step(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Take one token of each of B sequences. Return their outputs [B, H, value_dim] and their new states."""
    q, k = (x.to(state.dtype).repeat_interleave(v.shape[1] // x.shape[1], dim=1)[..., None] for x in (q, k))
    state = state * log_decay.exp()[..., None, None]
    correction = beta[..., None] * (v - (state * k).sum(dim=-2))
    state = state + k * correction[..., None, :]
    return (state * q).sum(dim=-2).to(v.dtype), state


def slow_scan_warnings() -> list[str]:
    """Return why the fast path cannot use fla's kernels on this GPU, or nothing if it can."""
    slower = "DeltaNet runs in compiled PyTorch, which is slower"
    if not importlib.util.find_spec("fla"):
        return [f"{slower}. For its kernels: pip install fla-core, or in a clone, pip install '.[deltanet]'."]
    triton = tuple(map(int, re.findall(r"\d+", importlib.import_module("triton").__version__)))
    if torch.cuda.get_device_capability()[0] == 9 and triton < (3, 7, 1):
        return [f"{slower}, since fla's gradients are wrong on this GPU with this Triton: pip install 'triton>=3.7.1'."]
    return []


class Scan:
    """The rule for sequences of these lengths, none empty, that lie end to end."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths, self._device = np.array(lengths), device
        self._uses_fla = uses_flash(device) and not slow_scan_warnings()
        self._bounds = torch.from_numpy(np.cumsum([0, *lengths]))

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each token's output, and each sequence's last state, given the `states` that they start from."""
        if not self._uses_fla:
            return self._chunks.run(q, k, v, log_decay, beta, states)
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        output, states = chunk_gated_delta_rule(
            *(x[None] for x in (q, k, v, log_decay, beta)),
            scale=1.0,
            initial_state=states,
            output_final_state=True,
            cu_seqlens=self._bounds_on_device,
            cu_seqlens_cpu=self._bounds,  # or it would wait for the GPU
        )
        return output[0], states

    @functools.cached_property
    def _bounds_on_device(self) -> Tensor:
        return to_device(self._bounds, self._device)

    @functools.cached_property
    def _chunks(self) -> "_Chunks":
        return _Chunks(self._lengths, self._device)


class _Chunks:
    """All sequences' first chunks, then all second chunks, and so on, with the longest sequence first in each round."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        order, ends = np.argsort(-lengths, kind="stable"), np.cumsum(lengths)
        self._widths = [int((lengths > done).sum()) for done in range(0, lengths.max(), CHUNK)]
        sequences = np.concatenate([order[:width] for width in self._widths])
        firsts = (ends - lengths)[sequences] + CHUNK * np.arange(len(self._widths)).repeat(self._widths)
        tokens = firsts[:, None] + np.arange(CHUNK)
        tokens[tokens >= ends[sequences, None]] = ends[-1]  # a token of zeros, which leaves the state as it is
        places = np.argsort(tokens.ravel(), kind="stable")[: ends[-1]]
        self._tokens, self._places = to_device(tokens, device), to_device(places, device)
        self._order, self._ranks = to_device(order, device), to_device(np.argsort(order), device)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
        inputs = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (q, k, v, log_decay[..., None], beta[..., None]))
        parts = _within_chunks(*(x[self._tokens].transpose(1, 2).to(states.dtype).contiguous() for x in inputs))
        states, outputs, last_states = states[self._order], [], []
        for width, *own in zip(self._widths, *(part.split(self._widths) for part in parts), strict=True):
            states, ended = states.split([width, len(states) - width])
            output, states = _from_state(states.clone(), *(part.clone() for part in own))
            outputs.append(output.to(v.dtype))
            last_states.append(ended)
        output = torch.cat(outputs).transpose(1, 2).flatten(0, 1)[self._places]
        return output, torch.cat([states, *reversed(last_states)])[self._ranks]


@compiled_by_rows
def _within_chunks(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
    """Work out all that does not depend on the state S at a chunk's start. Each input is [chunks, H, CHUNK, :].

    A token's correction depends on those before it, linearly. Solved for all at once, they are `u - w S`.
    """
    so_far = log_decay.cumsum(dim=-2)
    is_causal = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=q.device).tril()
    decay_between = (so_far - so_far.mT).masked_fill(~is_causal, -torch.inf).exp()
    overlaps = (beta * k) @ k.mT * decay_between
    targets = beta * torch.cat([v, k * so_far.exp()], dim=-1)
    solved = torch.linalg.solve_triangular(overlaps, targets, upper=False, unitriangular=True)
    u, w = solved.split([v.shape[-1], k.shape[-1]], dim=-1)
    whole = so_far[..., -1:, :]
    return u, w, q * so_far.exp(), q @ k.mT * decay_between, k * (whole - so_far).exp(), whole.exp()


@compiled_by_rows
def _from_state(
    state: Tensor, u: Tensor, w: Tensor, q: Tensor, scores: Tensor, k: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a chunk's outputs and its last state."""
    corrections = u - w @ state
    return q @ state + scores @ corrections, decay * state + k.mT @ corrections
