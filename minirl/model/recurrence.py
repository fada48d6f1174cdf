"""What DeltaNet knows of earlier tokens: the last few for its convolution, and its state. This is its `attention.py`.

In a pack, a group's prefix starts from nothing. Each of its suffixes then starts from the prefix's last tokens and its
last state, and autograd sums their gradients into those. Nothing else passes from one sequence to the next.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from minirl.model import delta_rule
from minirl.model.attention import uses_flash
from minirl.utils.memory import to_device

_NOTHING = -1  # the index of a row of zeros, which stands for the tokens before a sequence's start


class Recurrence(Protocol):
    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return, in fp32, each channel of x [T, C] convolved with its own causal filter in weight [C, conv_size]."""

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """Return the outputs [T, H, value_dim], as `delta_rule.py` defines them."""


class PackedRecurrence:
    """The recurrence for groups, each given as (the length of its prefix, the lengths of its suffixes)."""

    def __init__(self, groups: Sequence[tuple[int, Sequence[int]]], conv_size: int, device: torch.device) -> None:
        prefixes, suffixes, owners, windows, tails = [], [], [], [], []
        start = 0

        def follow(tail: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
            """Take the next tokens of the pack, which follow this tail. Return them and their own tail."""
            nonlocal start
            tokens, start = np.arange(start, start + length), start + length
            history = np.concatenate([tail, tokens])
            windows.append(history[np.arange(length)[:, None] + np.arange(conv_size)])
            return tokens, history[length:]

        for number, (prefix_length, suffix_lengths) in enumerate(groups):
            prefix, prefix_tail = follow(np.full(conv_size - 1, _NOTHING), prefix_length)
            prefixes.append(prefix)
            for length in suffix_lengths:
                suffix, tail = follow(prefix_tail, length)
                suffixes.append(suffix)
                tails.append(tail)
                owners.append(number)
        self._windows = to_device(np.concatenate(windows), device)
        self._tails = to_device(np.array(tails, np.int64).reshape(len(tails), conv_size - 1), device)
        self._prefixes, self._suffixes = _Pieces(prefixes, device), _Pieces(suffixes, device)
        self._owners = to_device(np.array(owners, np.int64), device)
        self._places = to_device(np.argsort(np.concatenate([*prefixes, *suffixes])), device)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        padded = F.pad(x.float(), (0, 0, 0, 1))
        terms = (padded[self._windows[:, tap]] * weight[:, tap] for tap in range(weight.shape[1]))
        return functools.reduce(torch.add, terms)

    @torch.compiler.disable
    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        # It is run again in the backward pass, since it would otherwise keep a state for each sequence or each chunk.
        return checkpoint(self.with_states, q, k, v, log_decay, beta, use_reentrant=False, preserve_rng_state=False)[0]

    def with_states(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and the last state of each suffix."""
        inputs = q, k, v, log_decay, beta
        empty = log_decay.new_zeros(self._prefixes.count, v.shape[1], k.shape[2], v.shape[2])
        in_prefixes, states = self._prefixes.run(inputs, empty)
        in_suffixes, states = self._suffixes.run(inputs, states[self._owners])
        return torch.cat([in_prefixes, in_suffixes]).index_select(0, self._places), states

    def tails(self, x: Tensor) -> Tensor:
        """Return the rows of x that each suffix's next token will be convolved with."""
        return F.pad(x, (0, 0, 0, 1))[self._tails]


class _Pieces:
    """Some runs of a pack's tokens, each with a state of its own. An empty one leaves that as it is."""

    def __init__(self, pieces: Sequence[np.ndarray], device: torch.device) -> None:
        self.count, lengths = len(pieces), [len(piece) for piece in pieces]
        self._scan = delta_rule.Scan(list(filter(None, lengths)), device) if any(lengths) else None
        self._filled = to_device(np.flatnonzero(lengths), device)
        self._tokens = to_device(np.concatenate([np.empty(0, np.int64), *pieces]), device)

    def run(self, inputs: Sequence[Tensor], states: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, log_decay, beta = (x.index_select(0, self._tokens) for x in inputs)
        if not self._scan:
            return v, states
        output, last_states = self._scan.run(q, k, v, log_decay, beta, states[self._filled])
        return output, states.index_copy(0, self._filled, last_states)


@dataclass
class PrefillRecurrence:
    """A packed recurrence that also leaves each sequence's tail and state in its seat of one layer's cache."""

    tails: Tensor  # [seats, conv_size - 1, C]
    states: Tensor  # [seats, H, key_dim, value_dim]
    packed: PackedRecurrence
    seats: Tensor  # one for each suffix

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        self.tails[self.seats] = self.packed.tails(x)
        return self.packed.convolve(x, weight)

    @torch.compiler.disable
    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        output, self.states[self.seats] = self.packed.with_states(q, k, v, log_decay, beta)
        return output


@dataclass
class DecodeRecurrence:
    """The recurrence for one new token of each sequence. It advances their seats of one layer's cache."""

    tails: Tensor
    states: Tensor
    seats: Tensor  # [B]

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        window = torch.cat([self.tails[self.seats], x[:, None]], dim=1)
        self.tails[self.seats] = window[:, 1:]
        return (window.float() * weight.T).sum(dim=1)

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        return _step_in_place(q, k, v, log_decay, beta, self.states, self.seats)


@torch.library.custom_op("minirl::delta_step", mutates_args=("states",))
def _step_in_place(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, seats: Tensor
) -> Tensor:
    """This is an operator, so that the compiler calls it as it is."""
    if not uses_flash(v.device):
        output, states[seats] = delta_rule.step(q, k, v, log_decay, beta, states[seats])
        return output.contiguous()
    from minirl.model import delta_kernel  # Triton comes only with torch's CUDA builds

    q, k, v, log_decay, beta, seats = (x.contiguous() for x in (q, k, v, log_decay, beta, seats))
    delta_kernel.step_in_place(output := torch.empty_like(v), q, k, v, log_decay, beta, states, seats)
    return output


_step_in_place.register_fake(lambda q, k, v, *_: v.new_empty(v.shape))
