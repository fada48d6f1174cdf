"""The sampler's device half: its copy of the model, prefill, and decoding from CUDA graphs.

All that a decode step reads lies in one tensor that the step itself advances, so several steps can
be queued with no word from the host. A row that has ended decodes on, harmlessly, in its own extent.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from minirl.memory import Released
from minirl.model.architecture import Architecture
from minirl.model.attention import DecodeAttention, Extents, PackedAttention, PrefillAttention, uses_flash
from minirl.model.compiling import compile_blocks
from minirl.model.head import product
from minirl.model.transformer import LanguageModel, on_meta
from minirl.progress import progress
from minirl.rollout.kv_pool import KVPool
from minirl.rollout.picking import Picker


class Cursor(NamedTuple):
    """Where a sequence stands."""

    token: int
    position: int
    last_position: int
    start: int
    seed: int


class Runner:
    def __init__(self, shape: Architecture, pool: KVPool, picker: Picker, batch: int, longest: int) -> None:
        """Decodes up to `batch` sequences of up to `longest` tokens, in the pool's dtype and on its device."""
        keys = pool.blocks[0][0]
        self._pool, self._picker, self._longest, self._device = pool, picker, longest, keys.device
        self._model = cast(LanguageModel, on_meta(shape))
        self._model.to(keys.dtype).to_empty(device=keys.device).requires_grad_(False)
        for weight in self._model.parameters():
            weight.zero_()
        self._model.model.fuse_projections()
        compile_blocks(self._model.model.layers, keys.device)
        progress.tick_through(self._model.model.layers)
        for tensor in itertools.chain(*pool.blocks):
            torch._dynamo.mark_static(tensor)

        self._padding = Cursor(token=0, position=0, last_position=0, start=pool.scratch, seed=0)
        self.uses_graphs = uses_flash(keys.device)
        self._sizes = _graph_sizes(batch) if self.uses_graphs else list(range(1, batch + 1))
        self._cursors = torch.tensor([self._padding] * self._sizes[-1], device=keys.device)
        self._released: Released | None = None
        self._replays: dict[int, Callable[[], Tensor]] = {}
        if self.uses_graphs:
            self._graph_memory, self._graph_stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            self._capture()
            torch.cuda.empty_cache()  # no other stream could use what the warm-up has left

    def release(self) -> None:
        """Give up the memory of the weights and the pool, until the next `load`."""
        self._released = Released([*self._model.parameters(), *itertools.chain(*self._pool.blocks)])

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Copies in place, because the graphs hold the addresses. After a release those are new, and so the graphs."""
        released, self._released = self._released, None
        if released:
            released.reclaim()
            torch._foreach_zero_(list(itertools.chain(*self._pool.blocks)))
        own = dict(self._model.named_parameters())
        for name, weight in weights:
            own[name].copy_(weight.detach())
        if released and self.uses_graphs:
            self._capture()

    @torch.no_grad()
    def prefill(self, prefixes: Sequence[tuple[list[int], list[int]]]) -> None:
        """For each (tokens, starts): run the tokens once, and put their keys in the extent at every start."""
        tokens, positions, rows, slots = [], [], [], []
        end = 0
        for ids, starts in prefixes:
            offsets = np.arange(len(ids))
            tokens.append(np.array(ids))
            positions.append(offsets)
            rows += [end + offsets] * len(starts)
            slots += [start + offsets for start in starts]
            end += len(ids)
        packed = PackedAttention([(len(ids), []) for ids, _ in prefixes], self._device)
        copies = self._tensor(rows), self._tensor(slots)
        attention = [PrefillAttention(keys, values, packed, *copies) for keys, values in self._pool.blocks]
        with torch.compiler.set_stance("force_eager"):  # too small a part of a step to repay compiling
            self._model.model(self._tensor(tokens), self._tensor(positions), attention)

    def decode(self, cursors: Sequence[Cursor], steps: int) -> Tensor:
        """Queue decode steps. Gives [B, 3, steps]: each row's tokens, log-probabilities and entropies."""
        size = next(size for size in self._sizes if size >= len(cursors))
        padded = [*cursors, *[self._padding] * (size - len(cursors))]
        self._cursors[:size] = torch.from_numpy(np.array(padded, np.int64))
        step = self._replays[size] if self.uses_graphs else functools.partial(self._step, size)
        return torch.stack([step() for _ in range(steps)], dim=-1)[: len(cursors)]

    @torch.no_grad()
    def _step(self, size: int) -> Tensor:
        tokens, positions, last_positions, starts, seeds = self._cursors[:size].unbind(dim=1)
        extents = Extents(starts, positions, self._longest)
        attention = [DecodeAttention(keys, values, extents) for keys, values in self._pool.blocks]
        hidden = self._model.model(tokens, positions, attention)
        picked, logprobs, entropies = self._picker(product(hidden, self._model.head_weight.T), seeds, positions)
        tokens.copy_(picked)
        positions.copy_(torch.minimum(positions + 1, last_positions))
        return torch.stack([picked.float(), logprobs, entropies], dim=1)  # fp32 is exact for ids below 2^24

    def _capture(self) -> None:
        """One graph for each size. The largest goes first, so that the others fit in its memory."""
        self._graph_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._graph_stream):
            for size in reversed(self._sizes):
                if size not in self._replays:
                    self._step(size)  # compiling and tuning must not happen during a capture
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(self._graph_memory, capture_error_mode="thread_local")  # NCCL's threads use CUDA
                output = self._step(size)
                graph.capture_end()
                self._replays[size] = functools.partial(_replay, graph, output)
                progress.tick()
        torch.cuda.current_stream().wait_stream(self._graph_stream)

    def _tensor(self, parts: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(self._device)


def _replay(graph: torch.cuda.CUDAGraph, output: Tensor) -> Tensor:
    graph.replay()
    return output.clone()


def _graph_sizes(batch: int) -> list[int]:
    """8, 16, 24, 32, 48, 64, 80, ...: close enough together that little of a batch is padding."""
    sizes = [8]
    while sizes[-1] < batch:
        sizes.append(sizes[-1] + (8 if sizes[-1] < 32 else 16 if sizes[-1] < 128 else 32))
    return sizes
