"""From logits to a token, by Gumbel-max: add noise to every logit and take the largest.

The noise is a hash of the episode's seed, the position and the token id. No generator has a state,
so what an episode samples does not depend on its batch or its rank.
"""

import hashlib

import torch
from torch import Tensor

from minirl.config import RolloutConfig
from minirl.model.compiling import compiled_by_rows
from minirl.model.head import IMPOSSIBLE, Softmax


def episode_seed(*identity: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=8).digest(), signed=True)


class Picker:
    def __init__(self, config: RolloutConfig, softmax: Softmax) -> None:
        vocabulary = len(softmax.unknown)
        self.softmax = softmax
        self.greedy = config.temperature == 0
        self.top_k = min(config.top_k, vocabulary)
        self.top_p = config.top_p
        self.token_salts = _scramble(~torch.arange(vocabulary, device=softmax.unknown.device))

    def __call__(self, logits: Tensor, seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For logits [B, V]: tokens [B], their log-probabilities before any cut, and the entropies."""
        floors = None
        if not self.greedy and (self.top_k or self.top_p < 1):
            floors = self._floors(logits)
        return _pick(logits, _scramble(seeds + _scramble(positions)), floors, self)

    def _floors(self, logits: Tensor) -> Tensor:
        """The lowest logit [B] that top-k keeps, and then top-p among those. Ties with it stay in."""
        logits = logits.masked_fill(self.softmax.unknown, -torch.inf)
        ranked = logits.topk(self.top_k).values if self.top_k else logits.sort(descending=True).values
        if self.top_p == 1:
            return ranked[:, -1].contiguous()
        mass = (ranked * self.softmax.scale).softmax(dim=-1).cumsum(dim=-1)
        return ranked.gather(1, (mass[:, :-1] < self.top_p).sum(dim=-1, keepdim=True))[:, 0].clone()


@compiled_by_rows
def _pick(logits: Tensor, keys: Tensor, floors: Tensor | None, picker: Picker) -> tuple[Tensor, Tensor, Tensor]:
    tempered = picker.softmax.temper(logits)
    scores = tempered if picker.greedy else tempered + gumbel(_scramble(keys[:, None] + picker.token_salts))
    if floors is not None:
        scores = scores.masked_fill(logits < floors[:, None], IMPOSSIBLE)
    tokens = scores.argmax(dim=-1)

    shifted = tempered - tempered.amax(dim=-1, keepdim=True)
    odds = shifted.exp()
    total = odds.sum(dim=-1)
    entropies = total.log() - (odds * shifted).sum(dim=-1) / total
    return tokens, shifted.gather(1, tokens[:, None])[:, 0] - total.log(), entropies


def gumbel(bits: Tensor) -> Tensor:
    """Gumbel noise -log(-log(1 - u)) from 64 random bits. It is finite for all of them.

    Large noise comes from u near 0, where floats are dense, so rare tokens keep their true chances.
    """
    uniform = (bits & (2**63 - 1)).float() * 2.0**-63
    return -(-(-uniform.clamp(2.0**-64, 1 - 2.0**-24)).log1p()).log()


def _scramble(x: Tensor) -> Tensor:
    """SplitMix64's finaliser (Steele et al., 2014) on int64. The masks make the shifts unsigned."""
    x = (x ^ ((x >> 30) & (2**34 - 1))) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ ((x >> 27) & (2**37 - 1))) * (0x94D049BB133111EB - 2**64)
    return x ^ ((x >> 31) & (2**33 - 1))
