"""The gated delta rule. Each value head has a state S [key_dim, value_dim] in fp32, and for each token:

    S = exp(log_decay) S            forget a little
    S = S + beta k (v - S^T k)^T    move what S holds for k towards v
    output = S^T q

`step` is just that. `Scan.run` gives the same for whole sequences, 64 tokens at a time: in plain PyTorch, or on the
fast path by the kernels of the library fla. Several value heads may share a head of q and k.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minirl.model.architecture import DELTANET_CHUNK as CHUNK
from minirl.model.attention import uses_flash
from minirl.model.compiling import compiled_by_rows
from minirl.model.fla_scan import FlaScan, slow_scan_warnings
from minirl.utils.memory import to_device


def step(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Take one token of each of B sequences. Return their outputs [B, H, value_dim] and their new states."""
    q, k = (x.to(state.dtype).repeat_interleave(v.shape[1] // x.shape[1], dim=1)[..., None] for x in (q, k))
    state = state * log_decay.exp()[..., None, None]
    correction = beta[..., None] * (v - (state * k).sum(dim=-2))
    state = state + k * correction[..., None, :]
    return (state * q).sum(dim=-2).to(v.dtype), state


class Scan:
    """The rule for sequences of these lengths that lie end to end. An empty one leaves its state as it is."""

    def __init__(self, lengths: Sequence[int], origins: Sequence[int], device: torch.device) -> None:
        """Sequence i starts from `states[origins[i]]`, of the states that `run` is given."""
        self.uses_fla = uses_flash(device) and not slow_scan_warnings()
        self._origins = to_device(np.array(origins), device)
        kind = FlaScan if self.uses_fla else _Chunks
        self._chunks = kind(np.array(lengths), self._origins) if any(lengths) else None

    def run(
        self, states: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each token's output, and each sequence's last state."""
        if self._chunks is None:
            return v, states[self._origins]
        return self._chunks.run(states, q, k, v, log_decay, beta)


class _Chunks:
    """All sequences' first chunks, then all second chunks, and so on, with the longest sequence first in each round."""

    def __init__(self, lengths: np.ndarray, origins: Tensor) -> None:
        order, ends, device = np.argsort(-lengths, kind="stable"), np.cumsum(lengths), origins.device
        self._widths = [int((lengths > done).sum()) for done in range(0, lengths.max(), CHUNK)]
        sequences = np.concatenate([order[:width] for width in self._widths])
        firsts = (ends - lengths)[sequences] + CHUNK * np.arange(len(self._widths)).repeat(self._widths)
        tokens = firsts[:, None] + np.arange(CHUNK)
        tokens[tokens >= ends[sequences, None]] = ends[-1]  # a token of zeros, which leaves the state as it is
        places = np.argsort(tokens.ravel(), kind="stable")[: ends[-1]]
        self._tokens, self._places = to_device(tokens, device), to_device(places, device)
        self._origins, self._ranks = origins[to_device(order, device)], to_device(np.argsort(order), device)

    def run(
        self, states: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
        inputs = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (q, k, v, log_decay[..., None], beta[..., None]))
        parts = _within_chunks(*(x[self._tokens].transpose(1, 2).to(states.dtype).contiguous() for x in inputs))
        states, outputs, last_states = states[self._origins], [], []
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
