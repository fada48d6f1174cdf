"""The terms of the loss. Tensors hold one fp32 value for each sampled token: [N]."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from minirl.config import Average


def clipped_surrogate(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float = 0.2, high: float = 0.2
) -> Tensor:
    """max(-A r, -A clip(r, 1 - low, 1 + high)) with r = exp(l - l_old), as in PPO (Schulman et al., 2017)."""
    ratio = (logprobs - old_logprobs).exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high))


def sampler_correction(old_logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """min(exp(l_old - l_sampler), 2), with no gradient: truncated importance sampling (Ionides, 2008).

    It is 1 in exact arithmetic, and absorbs the rounding by which decoding and training differ.
    """
    return (old_logprobs - sampler_logprobs).detach().exp().clamp(max=2)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """exp(d) - d - 1 with d = l_ref - l (Schulman's k3), bounded so that one token cannot swamp a step."""
    difference = (reference_logprobs - logprobs).clamp(-20, 20)
    return (difference.expm1() - difference).clamp(max=10)


def token_weight(average: Average, lengths: Sequence[int], max_new_tokens: int) -> Callable[[int], float]:
    """From an episode's length to the weight of each of its tokens, given the lengths on all ranks.

    With these weights the loss is a plain sum, so no division into ranks or micro-batches changes it.
    """
    tokens, episodes = sum(lengths), len(lengths)
    return lambda length: (
        1
        / {
            "token": tokens,
            "sequence": episodes * length,
            "constant": episodes * max_new_tokens,
        }[average]
    )
