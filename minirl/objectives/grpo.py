"""GRPO (Shao et al., 2024), put together from its parts.

As in TRL, and unlike the paper, the loss is averaged over all tokens by default and the KL term is
off. There is one update in a step, so l_old is the policy's own log-probability, with no gradient.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from minirl.config import LossConfig
from minirl.data.episode import Episode, by_group
from minirl.data.packing import MicroBatch
from minirl.objectives.advantages import group_z_scores
from minirl.objectives.losses import clipped_surrogate, kl_estimate, sampler_correction, token_weight


def set_advantages(episodes: Sequence[Episode], truncation_penalty: float) -> None:
    """An episode with no reward is left out of its group, and gets no advantage."""
    for group in by_group(episode for episode in episodes if episode.reward is not None):
        rewards = torch.tensor([episode.reward for episode in group], dtype=torch.float64)
        cut_off = torch.tensor([episode.finish == "length" for episode in group], dtype=torch.float64)
        advantages = group_z_scores(rewards - truncation_penalty * cut_off)
        for episode, advantage in zip(group, advantages.tolist(), strict=True):
            episode.advantage = advantage


class PolicyLoss:
    """The objective of one update, over the episodes of all ranks."""

    def __init__(self, episodes: Sequence[Episode], config: LossConfig, max_new_tokens: int) -> None:
        counted = [
            episode
            for episode in episodes
            if episode.advantage is not None and (config.truncated == "keep" or episode.finish != "length")
        ]
        self._kl_coef = config.kl_coef
        self._weight = token_weight(config.average, [len(episode.logprobs) for episode in counted], max_new_tokens)
        # With no advantage and no KL term an episode has no gradient, and only counts in the divisor.
        # One always stays, so that the sampler is checked against the trainer in every step.
        self.episodes = [episode for episode in counted if episode.advantage or config.kl_coef] or counted[:1]
        self._tokens = sum(len(episode.logprobs) for episode in self.episodes) or 1

    def __call__(self, batch: MicroBatch, logprobs: Tensor, reference_logprobs: Tensor | None) -> dict[str, Tensor]:
        advantages = batch.per_token([episode.advantage or 0.0 for episode in batch.episodes])
        weights = batch.per_token(
            [0.0 if episode.advantage is None else self._weight(len(episode.logprobs)) for episode in batch.episodes]
        )
        shares = (weights > 0) / self._tokens  # for means over the trained tokens, which a filler's are not

        old_logprobs = logprobs.detach()
        losses = clipped_surrogate(logprobs, old_logprobs, advantages)
        losses = losses * sampler_correction(old_logprobs, batch.sampler_logprobs)
        terms = {"logprob_gap": (shares * (old_logprobs - batch.sampler_logprobs).abs()).sum()}
        if reference_logprobs is not None:
            kl = kl_estimate(logprobs, reference_logprobs)
            losses = losses + self._kl_coef * kl
            terms["kl"] = (shares * kl).sum()
        return {"loss": (weights * losses).sum(), **terms}
