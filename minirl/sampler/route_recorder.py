"""The sampler's half of routing replay: it keeps each episode's routes. `routes.py` explains them.

An episode is prefilled again after a preemption, a tool's reply or a step. It then follows its own routes, so all of
its tokens have been sampled after the very routes that the trainer is given.
"""

import contextlib
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from minirl.episode import Episode
from minirl.routes import RouteFormat, Routes, Routing

_Groups = Sequence[Sequence[Episode]]  # of a prefill, in its order


class RouteRecorder:
    def __init__(self, route_format: RouteFormat, device: torch.device) -> None:
        self._format, self._device = route_format, device

    @contextlib.contextmanager
    def prefill(self, groups: _Groups) -> Iterator[Routing]:
        """Give a prefill its routing, and then keep the routes of any new tokens, for which it waits."""
        pieces, size = _pieces(groups), self._format.token_bytes
        routing = self._format.replaying(pieces, self._device)
        yield routing
        routes = [known for known, _ in pieces]
        if any(len(known) < length * size for known, length in pieces):
            ends = np.cumsum([length for _, length in pieces])
            routes = [self._format.encode(part) for part in np.split(routing.taken.cpu().numpy(), ends[:-1])]
        remaining = iter(routes)
        for group in groups:
            prefix = bytes(next(remaining))
            prefix_hash = zlib.crc32(prefix)
            for episode in group:
                episode.routes, episode.prompt_routes_hash = Routes(prefix, bytearray(next(remaining))), prefix_hash

    def decoded(self, episode: Episode, experts: np.ndarray) -> None:
        """Keep the routes [steps, layers * top_k] of those steps whose tokens the episode has just been given."""
        assert episode.routes
        steps = len(episode.completion_ids) - len(episode.routes.suffix) // self._format.token_bytes
        episode.routes.suffix.extend(self._format.encode(experts[:steps]))


def _pieces(groups: _Groups) -> list[tuple[bytes | bytearray, int]]:
    """Return the known routes and the length of each group's prefix, and then of each of its suffixes."""
    pieces: list[tuple[bytes | bytearray, int]] = []
    for group in groups:
        first = group[0]
        pieces.append((first.routes.prefix if first.routes else b"", len(first.prompt_ids) - 1))
        pieces += [(each.routes.suffix if each.routes else b"", len(each.completion_ids)) for each in group]
    return pieces
