"""How much better each sampled token did than was to be expected.

The formulas come first. Below them, each value of `loss.advantage` is a function in `ESTIMATORS`. Every rank runs it on
the episodes of all ranks, on the host and in fp64, so means and variances span the whole step.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from minirl.config import Config, LossConfig, RewardConfig
from minirl.episode import EpisodeInfo, Episodes, Ragged

_OVERLONG_FROM = 0.8  # of `max_new_tokens`
_GAE_BATCH = 8
_LOG_SMALLEST_DISCOUNT = math.log(1e-200)  # well within fp64's range


def group_mean(rewards: Tensor) -> Tensor:
    """Subtract its group's mean from each reward in [..., size], as Dr. GRPO does (Liu et al., 2025)."""
    centred = rewards - rewards.mean(dim=-1, keepdim=True)
    # Equal rewards carry no signal, but their mean can differ from them by a rounding error.
    all_equal = rewards.amax(dim=-1, keepdim=True) == rewards.amin(dim=-1, keepdim=True)
    return centred.masked_fill(all_equal, 0.0)


def z_score(rewards: Tensor) -> Tensor:
    """Return (R - mean) / (std + 1e-4) over each group in [..., size], as GRPO does (Shao et al., 2024)."""
    std = rewards.std(dim=-1, keepdim=True) if rewards.shape[-1] > 1 else 0.0
    return group_mean(rewards) / (std + 1e-4)


def leave_one_out(rewards: Tensor) -> Tensor:
    """Subtract the mean of its group's other rewards from each in [..., size], as RLOO does (Ahmadian et al., 2024)."""
    size = rewards.shape[-1]
    return group_mean(rewards) * size / max(size - 1, 1)


def gae(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Return A_t = delta_t + gamma lambda A_t+1, with delta_t = r_t + gamma V_t+1 - V_t (Schulman et al., 2016).

    Rewards and values are [B, L], with zeros after each episode's end. With zero values and lambda = 1, the result
    is the discounted return.
    """
    deltas = rewards - values
    deltas[:, :-1] += gamma * values[:, 1:]
    return _discounted_sums(deltas.double(), gamma * gae_lambda).to(deltas.dtype)


def _discounted_sums(x: Tensor, discount: float) -> Tensor:
    """Return the sum of discount^(u - t) x_u over u >= t, for each t in [B, L]."""
    if discount == 0:
        return x
    if discount == 1:
        return x.flip(1).cumsum(1).flip(1)
    # Weighted by discount^u, that is a plain running sum. It goes in chunks over which the weights cannot underflow.
    size = max(1, int(abs(_LOG_SMALLEST_DISCOUNT / math.log(discount))))
    sums: list[Tensor] = []
    for chunk in reversed(x.split(size, dim=1)):
        weights = torch.arange(chunk.shape[1], dtype=x.dtype, device=x.device).mul_(math.log(discount)).exp_()
        later = discount**size * sums[0][:, :1] if sums else 0.0
        sums.insert(0, (_discounted_sums(chunk * weights, 1) + later) / weights)
    return torch.cat(sums, dim=1)


def whiten_(x: Tensor) -> Tensor:
    """Change x [N] to (x - mean) / sqrt(variance + 1e-8), in place, since a step's tokens can be millions."""
    if not len(x) or x.min() == x.max():
        return x.zero_()
    variance = x.var()
    return x.sub_(x.mean()).div_((variance + 1e-8).sqrt())


def final_rewards(episodes: Episodes, config: RewardConfig, max_new_tokens: int) -> Tensor:
    """Return each episode's reward [B] as it is trained on: less the penalties, and with the failures ranked last.

    With `reward.whiten` they are then whitened. The overlong penalty is DAPO's (Yu et al., 2025).
    """
    rewards = np.array([info.reward or 0.0 for info in episodes.infos])
    is_cut_off = np.array([info.finish == "length" for info in episodes.infos])
    share_of_limit = episodes.completion_ids.lengths / max_new_tokens
    overlong = np.maximum(0, (share_of_limit - _OVERLONG_FROM) / (1 - _OVERLONG_FROM))
    rewards = rewards - config.truncation_penalty * is_cut_off - config.overlong_penalty * overlong
    ranked = torch.tensor(_with_failures_last(episodes.infos, rewards.tolist()), dtype=torch.float64)
    return whiten_(ranked) if config.whiten else ranked


def _with_failures_last(infos: Sequence[EpisodeInfo], rewards: Sequence[float]) -> list[float]:
    """Keep each failed episode at or below every scored one, which the penalties may have lowered.

    Where it then ties with all the scored episodes of its group, nothing would tell it from them, so it gets 1 less.
    """
    scored: defaultdict[int, set[float]] = defaultdict(set)
    for info, reward in zip(infos, rewards, strict=True):
        if not info.failures:
            scored[info.group].add(reward)
    lowest, ranked = min(map(min, scored.values()), default=math.inf), []
    for info, reward in zip(infos, rewards, strict=True):
        if info.failures:
            reward = min(reward, lowest)
            if scored[info.group].issubset({reward}):
                reward -= 1
        ranked.append(reward)
    return ranked


@dataclass(frozen=True)
class AdvantageInputs:
    """All that an estimator can go by. A model gives a value for each sampled token, or None if the run lacks it."""

    episodes: Episodes
    """Their `logprobs` are the sampler's, or the trainer's in place of those of an 8-bit sampler."""
    rewards: Tensor
    """[B]: from `final_rewards`."""
    ref_logprobs: Ragged | None = None
    teacher_logprobs: Ragged | None = None
    values: Ragged | None = None


Estimate = tuple[Ragged, Ragged | None]  # each sampled token's advantage, and its return if there is a critic
Estimator = Callable[[AdvantageInputs, LossConfig], Estimate]


def total_rewards(inputs: AdvantageInputs, config: LossConfig) -> Tensor:
    """Return each episode's reward [B], with the KL terms of all its tokens if those are in the reward."""
    rewards = inputs.rewards
    if not config.has_kl_penalty:
        return rewards
    return rewards + rewards.new_tensor([_kl_rewards(inputs, row, config).sum() for row in range(len(rewards))])


def _within_groups(compare: Callable[[Tensor], Tensor]) -> Estimator:
    """Return an estimator that compares the total rewards in each group. An episode's tokens all get the same."""

    def estimate(inputs: AdvantageInputs, config: LossConfig) -> Estimate:
        episodes, totals = inputs.episodes, total_rewards(inputs, config)
        groups, advantages = episodes.rows_by_group().values(), torch.empty_like(totals)
        for size in set(map(len, groups)):  # sizes differ only where episodes with no reward were left out
            rows = torch.tensor([group for group in groups if len(group) == size])
            advantages[rows] = compare(totals[rows])
        return Ragged.from_lengths(advantages.numpy().repeat(episodes.lengths), episodes.lengths), None

    return estimate


def _whitened_gae(inputs: AdvantageInputs, config: LossConfig) -> Estimate:
    """Estimate as PPO does, from a critic's values (Schulman et al., 2017)."""
    assert inputs.values is not None
    advantages = _gae_of_episodes(inputs, inputs.values, config.gae_lambda, config)
    returns = Ragged.zeros(advantages.lengths, np.float32)
    np.add(advantages.values, inputs.values.values, out=returns.values)
    whiten_(torch.from_numpy(advantages.values))
    return advantages, returns


def _whitened_returns(inputs: AdvantageInputs, config: LossConfig) -> Estimate:
    """Estimate as REINFORCE++ does, with no critic (Hu, 2025)."""
    advantages = _gae_of_episodes(inputs, Ragged.zeros(inputs.episodes.lengths, np.float32), 1.0, config)
    whiten_(torch.from_numpy(advantages.values))
    return advantages, None


def _teachers_preference(inputs: AdvantageInputs, config: LossConfig) -> Estimate:
    """Give each token its log-probability under the teacher less that under the sampler (Agarwal et al., 2024)."""
    assert inputs.teacher_logprobs is not None
    advantages = Ragged.zeros(inputs.episodes.lengths, np.float64)
    for row in range(len(advantages)):
        kl_rewards = _kl_rewards(inputs, row, config)
        advantages[row][:] = kl_rewards + inputs.teacher_logprobs[row] - inputs.episodes.logprobs[row]
    return advantages, None


ESTIMATORS: dict[str, Estimator] = {
    "z_score": _within_groups(z_score),
    "group_mean": _within_groups(group_mean),
    "leave_one_out": _within_groups(leave_one_out),
    "gae": _whitened_gae,
    "whitened_return": _whitened_returns,
    "teacher": _teachers_preference,
}


def _gae_of_episodes(inputs: AdvantageInputs, values: Ragged, gae_lambda: float, config: LossConfig) -> Ragged:
    lengths, final = inputs.episodes.lengths, inputs.rewards.tolist()
    advantages = Ragged.zeros(lengths, np.float64)
    # Episodes of like length go together, a few at a time. So little is padding, and it all stays in the CPU's cache.
    by_length = np.argsort(lengths).tolist()
    for first in range(0, len(by_length), _GAE_BATCH):
        rows = by_length[first : first + _GAE_BATCH]
        rewards, padded_values = np.zeros((2, len(rows), lengths[rows[-1]]))
        for place, row in enumerate(rows):
            rewards[place, : lengths[row]] = _kl_rewards(inputs, row, config)
            rewards[place, lengths[row] - 1] += final[row]
            padded_values[place, : lengths[row]] = values[row]
        padded = gae(torch.from_numpy(rewards), torch.from_numpy(padded_values), config.gamma, gae_lambda).numpy()
        for place, row in enumerate(rows):
            advantages[row][:] = padded[place, : lengths[row]]
    return advantages


def _kl_rewards(inputs: AdvantageInputs, row: int, config: LossConfig) -> np.ndarray:
    """Return -kl_coef (l_sampler - l_ref) for an episode's sampled tokens, or zeros if rewards have no KL term."""
    logprobs = inputs.episodes.logprobs[row]
    if not config.has_kl_penalty:
        return np.zeros(len(logprobs))
    assert inputs.ref_logprobs is not None
    return -config.kl_coef * np.subtract(logprobs, inputs.ref_logprobs[row], dtype=np.float64)


def advantage_metrics(inputs: AdvantageInputs, returns: Ragged | None, config: LossConfig) -> dict[str, float | None]:
    """Return how far the policy is from the other models. With no episodes there is nothing to measure."""
    metrics: dict[str, float | None] = {}
    if inputs.ref_logprobs and config.has_kl_penalty:
        metrics["kl"] = mean_kl(inputs.episodes.logprobs, inputs.ref_logprobs)
    if inputs.teacher_logprobs:
        metrics["teacher_kl"] = mean_kl(inputs.episodes.logprobs, inputs.teacher_logprobs)
    if inputs.values and returns:
        values = torch.from_numpy(inputs.values.values)
        metrics["explained_variance"] = explained_variance(values, torch.from_numpy(returns.values))
    return metrics


def mean_kl(logprobs: Ragged, other_logprobs: Ragged) -> float:
    """Estimate the KL divergence from another model, as the mean of l - l_other over the sampled tokens."""
    return float(logprobs.values.mean(dtype=np.float64) - other_logprobs.values.mean(dtype=np.float64))


def explained_variance(values: Tensor, returns: Tensor) -> float | None:
    """Return 1 - Var(return - V) / Var(return), which is 1 for a perfect critic and 0 for a constant one."""
    if returns.max() == returns.min():
        return None
    mean_error = returns.mean() - values.mean()
    chunks = zip(
        returns.split(2**20), values.split(2**20), strict=True
    )  # all at once, the errors would be a large copy
    squares = sum((target - value - mean_error).square().sum().item() for target, value in chunks)
    return 1 - squares / (len(returns) - 1) / returns.var().item()


def next_kl_coef(kl_coef: float, kl: float | None, config: Config) -> float:
    """Return the KL weight for the next step, by the proportional controller of Ziegler et al. (2019)."""
    if not config.loss.kl_target or kl is None:
        return kl_coef
    error = min(max(-0.2, kl / config.loss.kl_target - 1), 0.2)
    episodes_per_step = config.rollout.prompts_per_step * config.rollout.group_size
    return kl_coef * (1 + error * min(episodes_per_step / config.loss.kl_horizon, 1))
