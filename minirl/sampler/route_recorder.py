"""The sampler's half of routing replay: it keeps each episode's routes. `routes.py` explains them.

An episode may be prefilled again after a preemption, a tool's reply or a step. It then follows its own routes, so all
of its tokens have been sampled after the very routes that the trainer is given.
"""

import contextlib
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from minirl.episode import Episode
from minirl.routes import RouteFormat, Routes, Routing
from minirl.sampler.prefill import Chunk


class RouteRecorder:
    def __init__(self, route_format: RouteFormat, device: torch.device) -> None:
        self._format, self._device = route_format, device

    def admit(self, group: Sequence[Episode]) -> None:
        """Give episodes that are about to share their prefix the same routes for it."""
        prefix = next((episode.routes.prefix for episode in group if episode.routes), b"")
        for episode in group:
            episode.routes = Routes(prefix, episode.routes.suffix if episode.routes else bytearray())

    @contextlib.contextmanager
    def prefill(self, chunks: Sequence[Chunk]) -> Iterator[Routing]:
        """Give a prefill its routing, and then keep the routes of any new tokens, for which it waits."""
        known, lengths = list(map(self._known, chunks)), [len(chunk.tokens) for chunk in chunks]
        routing = self._format.replaying(zip(known, lengths, strict=True), self._device)
        yield routing
        if sum(map(len, known)) < sum(lengths) * self._format.token_bytes:
            taken = np.split(routing.taken.cpu().numpy(), np.cumsum(lengths[:-1]))
            for chunk, old, experts in zip(chunks, known, taken, strict=True):
                _append(chunk, self._format.encode(experts)[len(old) :])

    def decoded(self, episode: Episode, experts: np.ndarray) -> None:
        """Keep the routes [steps, layers * top_k] of those steps whose tokens the episode has just been given."""
        assert episode.routes
        steps = len(episode.completion_ids) - len(episode.routes.suffix) // self._format.token_bytes
        episode.routes.suffix.extend(self._format.encode(experts[:steps]))

    def _known(self, chunk: Chunk) -> bytes | bytearray:
        """Return the routes of as many of the chunk's first tokens as have any."""
        (extent, episode), size = next(iter(chunk.owners.items())), self._format.token_bytes
        assert episode.routes
        first, routes = chunk.first_position, episode.routes
        part, first = (routes.prefix, first) if _is_in_prefix(chunk) else (routes.suffix, first - extent.prefix.length)
        return part[first * size : (first + len(chunk.tokens)) * size]


def _is_in_prefix(chunk: Chunk) -> bool:
    return chunk.first_position < next(iter(chunk.owners)).prefix.length


def _append(chunk: Chunk, new: bytes) -> None:
    episodes = list(chunk.owners.values())
    routes = episodes[0].routes
    assert routes
    if not _is_in_prefix(chunk):
        routes.suffix.extend(new)
        return
    prefix = routes.prefix + new
    prefix_hash = zlib.crc32(prefix)
    for episode in episodes:
        assert episode.routes
        episode.routes, episode.prompt_routes_hash = Routes(prefix, episode.routes.suffix), prefix_hash
