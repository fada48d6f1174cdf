"""The terms of the losses. Tensors hold one fp32 value for each sampled token: [N]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minirl.config import Average


def clipped_surrogate(
    log_ratio: Tensor, advantages: Tensor, low: float, high: float, dual: float
) -> tuple[Tensor, Tensor]:
    """max(-A r, -A clip(r, 1 - low, 1 + high)), as in PPO (Schulman et al., 2017), and where a clip took effect.

    With `dual`, the loss is at most -dual A where A < 0 (Ye et al., 2020).
    """
    ratio = log_ratio.exp()
    losses = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high))
    if dual:
        losses = torch.where(advantages < 0, torch.minimum(losses, -dual * advantages), losses)
    return losses, losses != -advantages * ratio


def capped_weight_surrogate(
    log_ratio: Tensor, logprobs: Tensor, advantages: Tensor, cap: float
) -> tuple[Tensor, Tensor]:
    """-sg(min(r, cap)) A l, as in CISPO (MiniMax, 2025), and where the cap took effect."""
    ratio = log_ratio.detach().exp()
    return -ratio.clamp(max=cap) * advantages * logprobs, ratio > cap


def episode_means(values: Tensor, owners: Tensor, lengths: Tensor) -> Tensor:
    """Each token gets the mean over its episode. `owners` numbers each token's episode, and `lengths` is its length."""
    return torch.zeros_like(values).index_add(0, owners, values).index_select(0, owners) / lengths


def sampler_correction(old_logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """min(exp(l_old - l_sampler), 2), with no gradient: truncated importance sampling (Ionides, 2008).

    It absorbs the rounding by which decoding and training differ, and the older weights behind a carried token.
    """
    return (old_logprobs - sampler_logprobs).detach().exp().clamp(max=2)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """exp(d) - d - 1 with d = l_ref - l (Schulman's k3), bounded so that one token cannot swamp a step."""
    difference = (reference_logprobs - logprobs).clamp(-20, 20)
    return (difference.expm1() - difference).clamp(max=10)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """max((V - return)^2, (clip(V, V_old - clip, V_old + clip) - return)^2) / 2, and where the clip took effect."""
    plain, clipped = ((v - returns).square() for v in (values, values.clamp(old_values - clip, old_values + clip)))
    return 0.5 * torch.maximum(plain, clipped), clipped > plain


def preference_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """-log sigmoid(chosen - rejected) for each pair of scores (Bradley and Terry, 1952)."""
    return -F.logsigmoid(chosen - rejected)


def token_weights(average: Average, lengths: Tensor, tokens: int, episodes: int, max_new_tokens: int) -> Tensor | float:
    """From the length of each token's episode, and the counts over the whole mini-batch on all ranks.

    With these weights the loss is a plain sum, so no division into ranks or micro-batches changes it.
    """
    if average == "sequence":
        return 1 / (episodes * lengths)
    return 1 / (tokens if average == "token" else episodes * max_new_tokens)
