"""A token's route is the experts that it went through, in each layer of a mixture of experts.

The sampler and the trainer round differently, so their routers would disagree on close calls, and then give different
log-probabilities. With routing replay (Ma et al., 2025), the sampler records its routes, and the trainer follows them.
Routes take hundreds of bytes a token, so they stay on the rank that sampled them until another asks for them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirl.utils.memory import to_device

UNKNOWN = -1  # in place of an expert, this lets the router choose


@dataclass(frozen=True)
class Routes:
    """An episode's routes, as `RouteFormat` writes them. The newest token has none, since it has not been fed."""

    prefix: bytes
    """Those of the prompt, all but its last token. The episodes of a group share this object."""
    suffix: bytearray
    """Those of the tokens that follow."""


@dataclass(frozen=True)
class RouteFormat:
    layers: int
    """The number of layers that have experts."""
    top_k: int
    num_experts: int

    @property
    def token_bytes(self) -> int:
        return self.layers * self.top_k * self._dtype.itemsize

    def encode(self, experts: np.ndarray) -> bytes:
        """Return the routes [T, layers, top_k] as bytes, token by token."""
        return experts.astype(self._dtype).tobytes()

    def replaying(self, pieces: Iterable[tuple[bytes | bytearray, int]], device: torch.device) -> "Routing":
        """Return the routing for some runs of tokens, each given as the routes that are known and its length."""
        parts = []
        for known, length in pieces:
            parts.append(np.frombuffer(known, self._dtype))
            parts.append(np.full(length * self.layers * self.top_k - len(parts[-1]), UNKNOWN, np.int16))
        given = np.concatenate(parts, dtype=np.int16, casting="unsafe")
        return Routing(to_device(given.reshape(-1, self.layers, self.top_k), device))

    @property
    def _dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.num_experts - 1)


class Routing:
    """The routes of one forward pass: those that it is `given` [T, layers, top_k], and the routers' own choices.

    It counts the layers as they run, so it serves only once.
    """

    def __init__(self, given: Tensor | None = None) -> None:
        self.given = given
        self._chosen: list[Tensor] = []

    def run(self, layer: Callable[..., tuple[Tensor, Tensor]], *inputs: Any) -> Tensor:
        """Run the next layer that has experts, and return its hidden states."""
        given = None if self.given is None else self.given[:, len(self._chosen)].long()
        hidden, chosen = layer(*inputs, given)
        self._chosen.append(chosen)
        return hidden

    @property
    def chosen(self) -> Tensor:
        return torch.stack(self._chosen, dim=1)

    @property
    def taken(self) -> Tensor:
        """The routes that the tokens went by."""
        return self.chosen if self.given is None else follow(self.given, self.chosen)

    def counts(self) -> dict[str, Tensor]:
        """Count the experts that were given, and those of them that the router would not have chosen."""
        if self.given is None:
            return {}
        is_given = self.given != UNKNOWN
        is_chosen = (self.given[..., None] == self.chosen[..., None, :]).any(dim=-1)
        return {"experts_given": is_given.sum().float(), "experts_not_chosen": (is_given & ~is_chosen).sum().float()}


def follow(given: Tensor, chosen: Tensor) -> Tensor:
    return torch.where(given == UNKNOWN, chosen, given)


def with_routing_mismatch(sums: dict[str, float]) -> dict[str, float]:
    """Put the metric in place of any sums of `Routing.counts`."""
    sums = dict(sums)
    given, not_chosen = sums.pop("experts_given", 0), sums.pop("experts_not_chosen", 0)
    return sums | ({"routing_mismatch": not_chosen / given} if given else {})
