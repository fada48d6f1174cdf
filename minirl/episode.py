"""The records that flow through the loops. Sampled text is never encoded again: its ids are what is trained on.

While a rank samples an episode, it is an `Episode`, with lists. From the exchange on, all of a step's episodes are one
`Episodes`, whose tokens lie end to end in flat arrays, as does every value that is computed for them.
"""

import copy
import functools
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from minirl.routes import Routes, Routing
from minirl.utils.memory import to_device

ENVIRONMENT, REWARD_MODEL = "environment", "reward.model"  # names among an episode's scores and failures
TOKEN_FIELDS = ("prompt_ids", "completion_ids", "sampled", "logprobs", "entropies")
_Info = TypeVar("_Info", bound="EpisodeInfo")


@dataclass
class EpisodeInfo:
    """What is known of an episode, apart from its tokens."""

    group: int
    """The prompt that it answers. In training, that is how many prompts the run had drawn before."""
    seed: int
    """With a token's position, this decides the noise that samples the token."""
    _: KW_ONLY
    group_seed: int = 0
    """What an environment's `reset` gets as `seed`."""
    first_observation: str = ""
    """What `reset` added to the prompt."""
    prompt_routes_hash: int = 0
    """With routing replay, two samplers may have routed one prompt differently. This tells such episodes apart."""
    finish: Literal["stop", "length"] | None = None
    """Whether it came to its end, or a limit on tokens or turns cut it off. It is None until either happens."""
    carried_at: list[int] = field(default_factory=list)
    """Its length each time that a step left it as a partial rollout. Older weights sampled the tokens before."""
    turns: list[dict[str, Any]] = field(default_factory=list)
    """With an environment, the messages that have followed the prompt."""
    turn_rewards: list[float] = field(default_factory=list)
    """The environment's reward for each of the assistant's turns."""
    state: Any = None
    """What the environment asked to be given with the next turn."""
    reward: float | None = None
    """It is None if no function applied, or if one failed and the episode has not been given the lowest reward."""
    scores: dict[str, float] = field(default_factory=dict)
    """Each function's own score, before its weight, and the numbers that it logged, by name."""
    extras: dict[str, Any] = field(default_factory=dict)
    """What the functions logged for `samples.jsonl`."""
    failures: dict[str, str] = field(default_factory=dict)
    """What went wrong, by reward function."""

    @property
    def turns_taken(self) -> int:
        return sum(message["role"] == "assistant" for message in self.turns)

    def failed(self, scorer: str, reason: str) -> Self:
        """Return a copy that has this failure, and so no reward."""
        return replace(self, reward=None, failures=self.failures | {scorer: reason})


@dataclass
class Episode(EpisodeInfo):
    """One attempt at a prompt. The sampler and the environment add to it, and the reward functions score it."""

    prompt_ids: list[int]
    completion_ids: list[int] = field(default_factory=list)
    """They end with the end token or the stop string, if there was one."""
    sampled: list[bool] = field(default_factory=list)
    """For each completion token, whether the policy chose it. An observation's tokens are not trained on."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's log-probability of each sampled token."""
    entropies: list[float] = field(default_factory=list)
    """The entropy of the sampler's distribution at each sampled token."""
    routes: Routes | None = field(default=None, repr=False)
    """With routing replay, the experts that the sampler has used."""

    def start_again(self, prompt_ids: list[int]) -> None:
        """Forget all that has happened in the episode. It keeps its seeds, and so its noise."""
        blank = Episode(self.group, self.seed, prompt_ids, group_seed=self.group_seed)
        vars(self).update(vars(blank), carried_at=[0] * len(self.carried_at))

    @property
    def length(self) -> int:
        """The number of sampled tokens."""
        return operator.countOf(self.sampled, True)

    @property
    def last_turn(self) -> list[int]:
        """The tokens since the last observation."""
        if False not in self.sampled:
            return self.completion_ids
        return self.completion_ids[len(self.sampled) - self.sampled[::-1].index(False) :]


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of different lengths, end to end: row i is `values[offsets[i] : offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: Sequence[int] | np.ndarray) -> Self:
        return cls(values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    @classmethod
    def of(cls, rows: Iterable[Sequence[float] | np.ndarray], dtype: Any) -> Self:
        arrays = [np.asarray(row, dtype) for row in rows]
        return cls.from_lengths(np.concatenate([np.empty(0, dtype), *arrays]), [len(row) for row in arrays])

    @classmethod
    def zeros(cls, lengths: np.ndarray, dtype: Any) -> Self:
        return cls.from_lengths(np.zeros(lengths.sum(), dtype), lengths)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        lengths = np.concatenate([part.lengths for part in parts])
        return cls.from_lengths(np.concatenate([part.values for part in parts]), lengths)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        """Return a view of one row."""
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def select(self, rows: Iterable[int]) -> Self:
        return self.of((self[row] for row in rows), self.values.dtype)


@dataclass(frozen=True, eq=False)
class Sequences:
    """What a model runs on, with a row for each sequence. It gives an output for each sampled token."""

    groups: list[int]
    """Each sequence's group. Those of it that share their prompt, all but the last token, compute that once."""
    prompt_ids: Ragged
    completion_ids: Ragged
    sampled: Ragged
    """For each completion token, whether the policy chose it, or in SFT should have."""

    @classmethod
    def scored_at_end(cls, groups: Iterable[Sequence[np.ndarray]]) -> "Sequences":
        """Return groups of token ids whose only output is at each one's last token, as a reward model's is.

        Their prompts end with the first token in which they differ. An output belongs to the token that it predicts,
        so each sequence gets one token more, which is never read.
        """
        numbers, prompts, completions = [], [], []
        for number, group in enumerate(groups):
            shared = min(shared_length(group), min(map(len, group)) - 1)
            numbers += [number] * len(group)
            prompts += [ids[: shared + 1] for ids in group]
            completions += [np.append(ids[shared + 1 :], 0) for ids in group]
        is_last = Ragged.of((np.arange(len(ids)) == len(ids) - 1 for ids in completions), bool)
        return Sequences(numbers, Ragged.of(prompts, np.int32), Ragged.of(completions, np.int32), is_last)

    def __len__(self) -> int:
        return len(self.groups)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The number of sampled tokens in each sequence."""
        return np.array([np.count_nonzero(self.sampled[row]) for row in range(len(self))], np.int64)

    def rows_by_group(self, rows: Iterable[int] | None = None) -> dict[int, list[int]]:
        """Return these rows, or all, under their groups."""
        found: dict[int, list[int]] = {}
        for row in range(len(self)) if rows is None else rows:
            found.setdefault(self.groups[row], []).append(row)
        return found

    def rows_by_prompt(self, rows: Iterable[int] | None = None) -> list[list[int]]:
        """Return these rows, or all, in lists that have the same group and share their prompt."""
        found: dict[Hashable, list[int]] = {}
        for row in range(len(self)) if rows is None else rows:
            found.setdefault(self._prompt_key(row), []).append(row)
        return list(found.values())

    def _prompt_key(self, row: int) -> Hashable:
        return self.groups[row], self.prompt_ids[row][:-1].tobytes()


@dataclass(frozen=True, eq=False)
class Episodes(Sequences):
    """Many episodes, as flat arrays. `episodes[row]` gives a copy of one, as an `Episode`."""

    logprobs: Ragged
    entropies: Ragged
    infos: list[EpisodeInfo]
    routes: list[Routes | None]
    """These alone are not exchanged. Each is on one rank, and `Ranks.fetch_routes` brings it to another."""

    @classmethod
    def of(cls, episodes: Sequence[Episode] = ()) -> Self:
        return cls(
            [episode.group for episode in episodes],
            Ragged.of((episode.prompt_ids for episode in episodes), np.int32),
            Ragged.of((episode.completion_ids for episode in episodes), np.int32),
            Ragged.of((episode.sampled for episode in episodes), bool),
            Ragged.of((episode.logprobs for episode in episodes), np.float32),
            Ragged.of((episode.entropies for episode in episodes), np.float32),
            [EpisodeInfo(**_info_fields(episode)) for episode in episodes],
            [episode.routes for episode in episodes],
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        infos = [info for part in parts for info in part.infos]
        tokens = {name: Ragged.concatenate([getattr(part, name) for part in parts]) for name in TOKEN_FIELDS}
        routes = [each for part in parts for each in part.routes]
        return cls(groups=[info.group for info in infos], infos=infos, routes=routes, **tokens)

    @classmethod
    def from_columns(cls, infos: list[EpisodeInfo], tokens: dict[str, Ragged]) -> Self:
        """Return episodes that have these `TOKEN_FIELDS`, and no routes."""
        return cls(groups=[info.group for info in infos], infos=infos, routes=[None] * len(infos), **tokens)

    def to_bytes(self) -> tuple[Any, np.ndarray]:
        """Return a small header, and all the tokens' values as one array of bytes. `from_bytes` undoes this."""
        columns: list[Ragged] = [getattr(self, name) for name in TOKEN_FIELDS]
        header = self.infos, [(column.offsets, column.values.dtype) for column in columns]
        return header, np.concatenate([column.values.view(np.uint8) for column in columns])

    @classmethod
    def from_bytes(cls, header: Any, payload: np.ndarray) -> Self:
        infos, layouts = header
        tokens, start = {}, 0
        for name, (offsets, dtype) in zip(TOKEN_FIELDS, layouts, strict=True):
            tokens[name] = Ragged(np.frombuffer(payload.data, dtype, count=offsets[-1], offset=start), offsets)
            start += tokens[name].values.nbytes
        return cls.from_columns(infos, tokens)

    def __getitem__(self, row: int) -> Episode:
        tokens = {name: getattr(self, name)[row].tolist() for name in TOKEN_FIELDS}
        return Episode(**_info_fields(self.infos[row]), **tokens, routes=copy.deepcopy(self.routes[row]))

    def select(self, rows: Sequence[int]) -> Self:
        if list(rows) == list(range(len(self))):
            return self
        tokens = {name: getattr(self, name).select(rows) for name in TOKEN_FIELDS}
        lists: dict[str, Any] = {
            name: [getattr(self, name)[row] for row in rows] for name in ("groups", "infos", "routes")
        }
        return replace(self, **lists, **tokens)

    def _prompt_key(self, row: int) -> Hashable:
        return super()._prompt_key(row), self.infos[row].prompt_routes_hash


@dataclass(frozen=True)
class MicroBatch:
    """The sequences of one forward pass, on the device. `engine/packing.py` makes it."""

    rows: list[int]
    """Its sequences, in packed order. Filler has none, and has to count for nothing."""
    layout: list[tuple[int, list[int]]]
    """For each group, the length of its shared prefix, and those of its sequences' own parts."""
    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    output_index: Tensor  # [N]: the packed tokens from which a sampled token is predicted
    targets: Tensor  # [N]: those sampled tokens
    episode_index: Tensor  # [N]: which of the packed sequences each belongs to
    episode_lengths: Tensor  # [N]: how many sampled tokens that sequence has
    routing: Routing | None = None  # the routes to replay

    def take(self, values: Ragged) -> Tensor:
        """From a value for each sampled token of all sequences, return this micro-batch's [N], in fp32."""
        if not self.rows:
            return torch.zeros_like(self.targets, dtype=torch.float32)
        own = np.concatenate([values[row] for row in self.rows], dtype=np.float32)
        return to_device(own, self.targets.device)


def shared_length(sequences: Sequence[np.ndarray]) -> int:
    """Return the number of tokens with which all the sequences begin."""
    shortest = min(map(len, sequences))
    starts = np.stack([ids[:shortest] for ids in sequences])
    return int(np.flatnonzero((starts != starts[0]).any(axis=0)).min(initial=shortest))


def _info_fields(info: EpisodeInfo) -> dict[str, Any]:
    return {each.name: copy.copy(getattr(info, each.name)) for each in fields(EpisodeInfo)}


def by_group(episodes: Iterable[_Info]) -> list[list[_Info]]:
    groups: dict[int, list[_Info]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())
