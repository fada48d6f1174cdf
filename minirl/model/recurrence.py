"""What DeltaNet knows of earlier tokens: the last few for its convolution, and its state. This is its `attention.py`.

In a pack, a group's prefix starts from nothing. Each of its suffixes then starts from the prefix's last tokens and its
last state, and autograd sums their gradients into those. Nothing else passes from one sequence to the next.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from minirl.model import delta_rule
from minirl.model.attention import Groups, uses_flash
from minirl.utils.memory import to_device


class Recurrence(Protocol):
    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return each channel of x [T, C] convolved with its own causal filter in weight [C, conv_size]."""

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """Return the outputs [T, H, value_dim], as `delta_rule.py` defines them."""


class PackedRecurrence:
    """The recurrence for groups, each given as (the length of its prefix, the lengths of its suffixes)."""

    def __init__(self, groups: Groups, conv_size: int, device: torch.device) -> None:
        prefixes, suffixes, owners, windows = [], [], [], []
        start, tail_size = 0, conv_size - 1
        for number, (prefix_length, suffix_lengths) in enumerate(groups):
            prefixes.append(np.arange(start, start + prefix_length))
            # `convolve` puts rows of zeros before the pack, which stand for what comes before any prefix.
            prefix_windows, tail = _windows(np.arange(-tail_size, 0), prefixes[-1])
            windows.append(prefix_windows[:tail_size])
            start += prefix_length
            for length in suffix_lengths:
                suffixes.append(np.arange(start, start + length))
                windows.append(_windows(tail, suffixes[-1][:tail_size])[0])
                owners.append(number)
                start += length
        # [:, conv_size]: for each sequence's first few tokens, those that it reads, itself last. Below 0 are zeros.
        self._first_windows = to_device(np.concatenate(windows), device)
        order = np.concatenate([*prefixes, *suffixes])
        self._order, self._places = to_device(order, device), to_device(np.argsort(order), device)
        self._prefix_tokens = sum(map(len, prefixes))
        # Each scan gets an empty sequence more, because a count of 1 would compile the layers again.
        self._prefixes = delta_rule.Scan([*map(len, prefixes), 0], [0] * (len(prefixes) + 1), device)
        self._suffixes = delta_rule.Scan([*map(len, suffixes), 0], [*owners, 0], device)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """Convolve the pack as if it were one sequence, and then replace each sequence's first few tokens' results.

        To gather every token's window would be simpler, but its backward pass is several times as slow.
        """
        tail_size, windows = weight.shape[1] - 1, self._first_windows
        rows = F.pad(x, (0, 0, tail_size, 0))
        whole = _filter([rows[tap : tap + len(x)] for tap in range(tail_size + 1)], weight)
        gathered = rows.index_select(0, windows.flatten() + tail_size).unflatten(0, windows.shape)
        firsts = _filter(gathered.unbind(dim=1), weight)
        return whole.index_copy(0, windows[:, -1], firsts)

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        return (self._scan if self._suffixes.uses_fla else self._recomputed_scan)(q, k, v, log_decay, beta)

    def _scan(self, *inputs: Tensor) -> Tensor:
        """Take all the prefixes, and then all the suffixes."""
        _, k, v, log_decay, _ = inputs
        sizes = [self._prefix_tokens, len(v) - self._prefix_tokens]
        parts = [_Permutation.apply(x, self._order, self._places).split(sizes) for x in inputs]
        of_prefixes, of_suffixes = zip(*parts, strict=True)
        nothing = log_decay.new_zeros(1, v.shape[1], k.shape[2], v.shape[2])
        in_prefixes, states = self._prefixes.run(nothing, *of_prefixes)
        in_suffixes, _ = self._suffixes.run(states, *of_suffixes)
        return _Permutation.apply(torch.cat([in_prefixes, in_suffixes]), self._places, self._order)

    @torch.compiler.disable
    def _recomputed_scan(self, *inputs: Tensor) -> Tensor:
        """The plain scan would keep a state for each chunk, so it keeps nothing and runs again in the backward pass."""
        return checkpoint(self._scan, *inputs, use_reentrant=False, preserve_rng_state=False)


class _Permutation(torch.autograd.Function):
    """This is `x[order]`. Its backward pass gathers too, where autograd's own would scatter and add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x[order]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream[0][ctx.saved_tensors[0]], None, None


def _windows(tail: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Given the rows of some tokens and of the tail before them, return the rows that each reads, and the new tail."""
    history = np.concatenate([tail, tokens])
    return history[np.arange(len(tokens))[:, None] + np.arange(len(tail) + 1)], history[len(tokens) :]


def _filter(taps: Iterable[Tensor], weight: Tensor) -> Tensor:
    """Return a convolution, given what each of its taps reads, [T, C] each. It is added up in fp32."""
    return functools.reduce(torch.add, (x.float() * weight[:, tap] for tap, x in enumerate(taps))).to(weight.dtype)


class SeatedRuns:
    """The indices for a prefill's runs of tokens. Each goes on from the first of its seats, and ends in all of them."""

    def __init__(
        self, lengths: list[int], seats: Sequence[Sequence[int]], tail_size: int, device: torch.device
    ) -> None:
        first_seats = [own[0] for own in seats]
        self.scan = delta_rule.Scan(lengths, first_seats, device)
        self.first_seats = to_device(np.array(first_seats), device)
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
        return _filter((rows[self.runs.windows[:, tap]] for tap in range(weight.shape[1])), weight)

    @torch.compiler.disable
    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        output, states = self.runs.scan.run(self.states, q, k, v, log_decay, beta)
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
        return _filter(window.unbind(dim=1), weight)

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
