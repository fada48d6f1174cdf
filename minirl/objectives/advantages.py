"""How much better an episode was than its peers."""

import torch
from torch import Tensor


def group_z_scores(rewards: Tensor) -> Tensor:
    """(R - mean) / (std + 1e-4) over one group's rewards [size], as in GRPO (Shao et al., 2024)."""
    # Equal rewards carry no signal, but their mean can differ from them by a rounding error.
    if rewards.max() == rewards.min():
        return torch.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std() + 1e-4)
