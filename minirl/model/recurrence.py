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
        prefixes, suffixes, owners, windows = [], [], [], []
        start = 0
        for number, (prefix_length, suffix_lengths) in enumerate(groups):
            prefixes.append(np.arange(start, start + prefix_length))
            prefix_windows, tail = _windows(np.full(conv_size - 1, _NOTHING), prefixes[-1])
            windows.append(prefix_windows)
            start += prefix_length
            for length in suffix_lengths:
                suffixes.append(np.arange(start, start + length))
                windows.append(_windows(tail, suffixes[-1])[0])
                owners.append(number)
                start += length
        self._windows = to_device(np.concatenate(windows), device)
        self._prefixes, self._suffixes = _Pieces(prefixes, device), _Pieces(suffixes, device)
        self._owners = to_device(np.array(owners, np.int64), device)
        self._places = to_device(np.argsort(np.concatenate([*prefixes, *suffixes])), device)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return _convolve(F.pad(x, (0, 0, 0, 1)), self._windows, weight)

    @torch.compiler.disable
    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        # It is run again in the backward pass, since it would otherwise keep a state for each sequence or each chunk.
        return checkpoint(self._delta_rule, q, k, v, log_decay, beta, use_reentrant=False, preserve_rng_state=False)

    def _delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        inputs = q, k, v, log_decay, beta
        empty = log_decay.new_zeros(self._prefixes.count, v.shape[1], k.shape[2], v.shape[2])
        in_prefixes, states = self._prefixes.run(inputs, empty)
        in_suffixes, _ = self._suffixes.run(inputs, states[self._owners])
        return torch.cat([in_prefixes, in_suffixes]).index_select(0, self._places)


def _windows(tail: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Given the rows of some tokens and of the tail before them, return the rows that each reads, and the new tail."""
    history = np.concatenate([tail, tokens])
    return history[np.arange(len(tokens))[:, None] + np.arange(len(tail) + 1)], history[len(tokens) :]


def _convolve(rows: Tensor, windows: Tensor, weight: Tensor) -> Tensor:
    rows = rows.float()
    return functools.reduce(torch.add, (rows[windows[:, tap]] * weight[:, tap] for tap in range(weight.shape[1])))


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


class SeatedRuns:
    """The indices for a prefill's runs of tokens. Each goes on from the first of its seats, and ends in all of them."""

    def __init__(
        self, lengths: list[int], seats: Sequence[Sequence[int]], tail_size: int, device: torch.device
    ) -> None:
        self.scan = delta_rule.Scan(lengths, device)
        self.first_seats = to_device(np.array([own[0] for own in seats]), device)
        self.all_seats = to_device(np.concatenate(seats), device)
        owners = np.arange(len(seats)).repeat(list(map(len, seats)))
        self.owners = to_device(owners, device)
        # The convolution reads the new tokens' rows, followed by those of the runs' old tails.
        tokens = np.split(np.arange(sum(lengths)), np.cumsum(lengths[:-1]))
        old_tails = sum(lengths) + np.arange(len(lengths) * tail_size).reshape(len(lengths), tail_size)
        windows, new_tails = zip(*map(_windows, old_tails, tokens), strict=True)
        self.windows = to_device(np.concatenate(windows), device)
        self.new_tails = to_device(np.stack(new_tails)[owners], device)


@dataclass
class PrefillRecurrence:
    """The recurrence for runs of new tokens. It advances their sequences' seats of one layer's cache."""

    tails: Tensor  # [seats, conv_size - 1, C]
    states: Tensor  # [seats, H, key_dim, value_dim]
    runs: SeatedRuns

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        rows = torch.cat([x, self.tails[self.runs.first_seats].flatten(0, 1)])
        self.tails[self.runs.all_seats] = rows[self.runs.new_tails]
        return _convolve(rows, self.runs.windows, weight)

    @torch.compiler.disable
    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        output, states = self.runs.scan.run(q, k, v, log_decay, beta, self.states[self.runs.first_seats])
        self.states[self.runs.all_seats] = states[self.runs.owners]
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
