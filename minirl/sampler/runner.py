"""The model runner is the sampler's device half: its copy of the model, prefill, and decoding from CUDA graphs.

All that a decode step reads lies in tensors that the step itself advances, so steps are queued with no word
from the host, and nothing here waits for the GPU. A row that has ended decodes on, harmlessly, in its own
extent.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minirl.model.attention import GatheredAttention, keys_seen_after, uses_flash
from minirl.model.compiling import DECODING_OPTIONS, compile_layers
from minirl.model.head import matmul_fp32
from minirl.model.inference import InferenceModel
from minirl.model.mixing import for_decoding, for_prefill
from minirl.routes import Routing
from minirl.sampler.kv_cache import KVCache
from minirl.sampler.prefill import Chunk
from minirl.sampler.sampling import SamplingParams, sample_tokens
from minirl.sampler.seats import Seats
from minirl.utils.memory import Released, to_device, to_host
from minirl.utils.phases import phase
from minirl.utils.private_torch import mark_static

MAX_STEPS = 8  # in one call of `decode`
_COMPILE_PREFILL_FROM = 4096  # tokens. A run whose prefills are all shorter would never win the compiling back


class Cursor(NamedTuple):
    """Where a sequence stands in the KV cache. The first four fields are its span, as `DecodeAttention` takes it."""

    prefix_start: int
    prefix_length: int
    start: int
    length: int
    last_offset: int
    """`length` stops here, so that a row which decodes past its end stays in its extent."""
    seed: int
    seat: int


class Runner:
    def __init__(self, model: InferenceModel, cache: KVCache, seats: Seats, params: SamplingParams, batch: int) -> None:
        """The runner decodes up to `batch` sequences."""
        self._model = model
        self._cache = cache
        self._seats = seats
        self.params = params
        """They may be replaced while no sequence runs."""
        self._captured_with = params  # this also keeps alive the tensors that the graphs read
        self._device = device = cache.tensors[0].device
        self.layers = self._model.module.model.layers
        compile_layers(self.layers, device, DECODING_OPTIONS)
        for tensor in cache.tensors:
            mark_static(tensor)

        self._padding = Cursor(0, 0, start=cache.padding_slot, length=0, last_offset=0, seed=0, seat=cache.padding_seat)
        self.uses_graphs = uses_flash(device)
        self._batch_sizes = _graph_batch_sizes(batch) if self.uses_graphs else list(range(1, batch + 1))
        self._cursors = torch.tensor([self._padding] * self._batch_sizes[-1], device=device)
        routes = model.model_config.route_format
        values = 3 + (routes.layers * routes.top_k if routes else 0)
        self._outputs = torch.zeros(self._batch_sizes[-1], MAX_STEPS, values, device=device)  # of the latest steps
        self._released: Released | None = None
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        if self.uses_graphs:
            self._graph_pool = torch.cuda.graph_pool_handle()
            self._graph_stream = torch.cuda.Stream()
            self._capture(warm_up=True)
            torch.cuda.empty_cache()  # no other stream could use what the warm-up has left

    def release(self) -> None:
        """Give up the memory of its own weights and the KV cache, until the next `load`."""
        self._released = Released([*self._model.own_tensors(), *self._cache.tensors])

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Copy the weights in place, because the graphs hold their addresses. After a release, capture new graphs."""
        released, self._released = self._released, None
        if released:
            released.reclaim(zeroed=True)
        self._model.load(weights)
        if released and self.uses_graphs:
            self._capture(warm_up=False)

    def prepare(self) -> None:
        """Make the decode steps follow `params`, if their values have changed."""
        if self.params[1:] != self._captured_with[1:]:
            self._captured_with = self.params
            # The warm-up takes real steps, which would carry the last rollout's cursors beyond their extents.
            self._cursors[:] = self._cursors.new_tensor(self._padding)
            if self.uses_graphs:
                self._capture(warm_up=True)

    @torch.no_grad()
    def prefill(self, chunks: Sequence[Chunk], routing: Routing | None = None) -> int:
        """Run the chunks, and put their keys in the KV cache. Return the FLOPs that this took."""
        columns = [(x.tokens, np.arange(x.first_position, len(x.slots)), x.slots[x.first_position :]) for x in chunks]
        tokens, positions, slots = (to_device(np.concatenate(row), self._device) for row in zip(*columns, strict=True))
        lengths, seats = [len(x.tokens) for x in chunks], [[extent.seat for extent in x.owners] for x in chunks]
        attention = GatheredAttention(lengths, [chunk.slots for chunk in chunks], self._device)
        mixing = for_prefill(self._cache.layers, attention, slots, seats)
        compiled = self.uses_graphs and len(tokens) >= _COMPILE_PREFILL_FROM
        with torch.compiler.set_stance("default" if compiled else "force_eager"):
            self._model.module.model(tokens, positions, mixing, routing)
        keys_seen = sum(keys_seen_after(chunk.first_position, len(chunk.tokens)) for chunk in chunks)
        return round(self._model.model_config.flops(len(tokens), 0, keys_seen))

    def feed(self, tokens: dict[int, int]) -> None:
        """Set the tokens that decoding starts from. They are keyed by the first slot of their extent."""
        starts, ids = to_device(np.array([list(tokens), list(tokens.values())]), self._device)
        self._cache.next_tokens[starts] = ids

    def decode(self, cursors: Sequence[Cursor], steps: int) -> Callable[[], Tensor]:
        """Queue the steps. Calling the result waits for their values [B, steps, :].

        Those are the new token, its log-probability and the entropy, and then any route of the token that was fed.
        """
        size = next(size for size in self._batch_sizes if size >= len(cursors))
        padding = [self._padding] * (size - len(cursors))
        padded = np.fromiter(itertools.chain(*cursors, *padding), np.int64)
        self._cursors[:size] = to_device(padded.reshape(size, -1), self._device)
        step = self._graphs[size].replay if self.uses_graphs else functools.partial(self._step, size)
        for _ in range(steps):
            step()
        return to_host(self._outputs[: len(cursors), -steps:].contiguous())

    @torch.no_grad()
    def _step(self, size: int) -> None:
        """Sample one token for each of the first `size` cursors, and advance them."""
        _, prefix_lengths, starts, lengths, last_offsets, seeds, seats = self._cursors[:size].unbind(dim=1)
        positions = prefix_lengths + lengths
        spans = self._cursors[:size, :4].clone()  # compiled code is specific to a view's offset and base
        attention, routing = for_decoding(self._cache.layers, spans, self._seats.to_advance(seats)), Routing()
        hidden = self._model.decode(self._cache.next_tokens[starts], positions, attention, routing)
        logits = matmul_fp32(self._model.module.head_input(hidden), self._model.module.head_weight.T)
        tokens, logprobs, entropies = sample_tokens(logits, seeds, positions, self._captured_with)
        self._cache.next_tokens[starts] = tokens
        self._seats.freeze_ended(seats, tokens)
        torch.minimum(lengths + 1, last_offsets, out=lengths)
        newest = torch.stack([tokens.float(), logprobs, entropies], dim=1)  # fp32 is exact for ids below 2^24
        if self._model.model_config.route_format:
            newest = torch.cat([newest, routing.taken.flatten(1).float()], dim=1)
        self._outputs[:size] = torch.cat([self._outputs[:size, 1:], newest[:, None]], dim=1)

    def _capture(self, warm_up: bool) -> None:
        """Capture a CUDA graph for each batch size. The largest goes first, so that the others fit in its memory."""
        self._graph_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._graph_stream), phase("capturing") as capturing:
            for size in reversed(self._batch_sizes):
                if warm_up:
                    self._step(size)  # compiling and tuning must not happen during a capture
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")  # NCCL's threads use CUDA
                self._step(size)
                graph.capture_end()
                self._graphs[size] = graph
                capturing.tick()
        torch.cuda.current_stream().wait_stream(self._graph_stream)


def _graph_batch_sizes(batch: int) -> list[int]:
    """Return sizes that reach `batch`, and lie so close together that little of a batch is padding."""
    sizes = [*range(8, 32, 8), *range(32, 128, 16), *range(128, 512, 32), *range(512, batch + 512, 64)]
    return sizes[: bisect.bisect_left(sizes, batch) + 1]
