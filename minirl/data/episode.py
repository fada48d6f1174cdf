"""The record that goes from the sampler to the learner. It holds tokens: text is never encoded again."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Episode:
    group: int
    """Which of the step's prompts it answers."""
    seed: int
    """With a token's position, decides the noise that picks it."""
    prompt_ids: list[int]
    completion_ids: list[int] = field(default_factory=list)
    """Ends with the end token, if there was one."""
    sampled: list[bool] = field(default_factory=list)
    """For each completion token, whether the policy chose it. Only those are trained on."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's, one for each sampled token."""
    entropy: float = 0.0
    """Summed over the sampled tokens."""
    finish: Literal["stop", "length"] | None = None
    reward: float | None = None
    """None if a reward function failed, or if none applied."""
    failures: dict[str, str] = field(default_factory=dict)
    """What went wrong, by reward function."""
    advantage: float | None = None


def by_group(episodes: Iterable[Episode]) -> list[list[Episode]]:
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())
