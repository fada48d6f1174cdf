"""The record that goes from the sampler, or from the data, to the learner. Sampled text is never encoded again."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor


@dataclass
class Episode:
    group: int
    """Which prompt it answers. In training, that is how many the run had drawn before."""
    seed: int
    """With a token's position, decides the noise that picks it."""
    prompt_ids: list[int]
    completion_ids: list[int] = field(default_factory=list)
    """Ends with the end token, if there was one."""
    sampled: list[bool] = field(default_factory=list)
    """For each completion token, whether the policy chose it, or in SFT should. Only those are trained on."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's, one for each sampled token."""
    entropy: float = 0.0
    """Summed over the sampled tokens."""
    carried_at: list[int] = field(default_factory=list)
    """Its length each time that a step ended without training on it. Older weights sampled the tokens before."""
    finish: Literal["stop", "length"] | None = None
    reward: float | None = None
    """None if a reward function failed, or if none applied."""
    failures: dict[str, str] = field(default_factory=dict)
    """What went wrong, by reward function."""
    reward_model_ids: list[int] = field(default_factory=list)
    """The conversation in a reward model's own tokens."""
    advantage: float | None = None
    """The mean of its tokens'. None leaves it out of the loss."""
    per_token: dict[str, Tensor] = field(default_factory=dict)
    """A value for each sampled token, on the host: "advantage", "return", and each model's output under its role."""

    @property
    def length(self) -> int:
        """In sampled tokens."""
        return self.sampled.count(True)

    def copy(self) -> "Episode":
        """One that can grow without changing this one."""
        return Episode(**{name: copy.copy(value) for name, value in vars(self).items()})

    def fail(self, scorer: str, reason: str) -> None:
        self.reward, self.failures[scorer] = None, reason


def common_length(sequences: Sequence[Sequence[object]]) -> int:
    """Of what all the sequences start with."""
    differences = (place for place, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
    return next(differences, min(map(len, sequences)))


def to_score(group: int, sequences: Sequence[list[int]]) -> list[Episode]:
    """A group whose only outputs are at each sequence's last token. It shares what the sequences start with.

    An output belongs to the token that it predicts, so each sequence gets one more, which is never read.
    """
    shared = min(common_length(sequences), min(map(len, sequences)) - 1)
    return [
        Episode(group, 0, ids[: shared + 1], [*ids[shared + 1 :], 0], [False] * (len(ids) - shared - 1) + [True])
        for ids in sequences
    ]


def by_group(episodes: Iterable[Episode]) -> list[list[Episode]]:
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())
