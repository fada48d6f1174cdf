"""How much better an episode, or a token, did than was to be expected.

Rewards and values for tokens are [B, L], with zeros after each episode's end.
"""

import torch
from torch import Tensor


def group_mean(rewards: Tensor) -> Tensor:
    """R - mean over each group's rewards [..., size], as in Dr. GRPO (Liu et al., 2025)."""
    # Equal rewards carry no signal, but their mean can differ from them by a rounding error.
    flat = rewards.amax(dim=-1, keepdim=True) == rewards.amin(dim=-1, keepdim=True)
    return (rewards - rewards.mean(dim=-1, keepdim=True)).masked_fill(flat, 0.0)


def z_score(rewards: Tensor) -> Tensor:
    """(R - mean) / (std + 1e-4), as in GRPO (Shao et al., 2024)."""
    return group_mean(rewards) / (_variance(rewards).sqrt() + 1e-4)


def leave_one_out(rewards: Tensor) -> Tensor:
    """R minus the mean of the others, as in RLOO (Ahmadian et al., 2024)."""
    return group_mean(rewards) * rewards.shape[-1] / max(rewards.shape[-1] - 1, 1)


def gae(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """A_t = d_t + gamma lambda A_t+1, with d_t = reward_t + gamma V_t+1 - V_t (Schulman et al., 2016).

    With no values and lambda = 1, that is the discounted return.
    """
    advantages = (rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values).T.contiguous()
    for t in reversed(range(len(advantages) - 1)):
        advantages[t].add_(advantages[t + 1], alpha=gamma * gae_lambda)
    return advantages.T


def whiten(x: Tensor) -> Tensor:
    """(x - mean) / sqrt(variance + 1e-8) over x [N]."""
    return group_mean(x) / (_variance(x) + 1e-8).sqrt()


def explained_variance(values: Tensor, returns: Tensor) -> float | None:
    """1 - Var(return - V) / Var(return): 1 for a perfect critic, and 0 for a constant one."""
    return None if returns.max() == returns.min() else 1 - float((returns - values).var() / returns.var())


def _variance(x: Tensor) -> Tensor:
    return x.var(dim=-1, keepdim=True) if x.shape[-1] > 1 else torch.zeros_like(x)
