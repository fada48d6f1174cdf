"""Partial rollouts: more groups are in flight than a step needs, and those that it leaves go on in a later one.

The groups go to the ranks in turn, oldest first, unless they have to stay with an environment's instances. A rank stops
by counting, never by the clock, and needs no word from the others. `rollout.extra_groups` chooses what it waits for:

- With a number, its share of a step's groups, and among them all that may not be carried again. The sequences that it
  leaves unfinished are prefilled again in the next step.
- With `"auto"`, all of its groups. One round thus samples for several, and the following ones only hand groups out.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from minirl.config import RolloutConfig
from minirl.episode import EpisodeInfo, Episodes, by_group


@dataclass(frozen=True)
class Quota:
    """What one rank has to finish in a round."""

    groups: frozenset[int]
    """The groups that it samples."""
    count: int
    """How many of them it gives to this round."""
    due_below: int
    """The groups with lower numbers have to finish, however many others have."""

    def watch(self, episodes: Sequence[EpisodeInfo]) -> Callable[[], bool]:
        """Return a function that says whether the rank's episodes, as they are by then, meet the quota."""
        members = _members(episodes)
        due = [group for group in self.groups if group < self.due_below]
        return lambda: all(_has_finished(members[group]) for group in due) and len(self.finished(members)) == self.count

    def finished(self, members: Mapping[int, Sequence[EpisodeInfo]]) -> list[int]:
        """Return the finished groups, oldest first, up to this rank's quota."""
        return [group for group in sorted(self.groups) if _has_finished(members[group])][: self.count]


@dataclass(frozen=True)
class InFlight:
    """The groups of one round, over all ranks."""

    groups: list[int]
    """Oldest first."""
    new_groups: range
    """Those of them whose prompts are drawn in this round."""
    prompts_per_step: int
    due_below: int
    is_pinned: bool = False
    """Whether a group stays on its rank from round to round."""

    @classmethod
    def of(cls, carried: Episodes, prompts_drawn: int, config: RolloutConfig, steps_left: int) -> Self:
        """Top the `carried` groups up with new ones. Towards the run's end those are fewer, so that none is left over.

        A round draws prompts up to the number `groups_done + groups_in_flight`, and what it drew is due
        `max_staleness` rounds later. That limit rises by a step's groups in each round, so no more fall due.
        With 4 groups a step, 8 extra and a staleness of 2, round 1 draws groups 0 to 11, of which 0 to 3 are due in
        it, 4 to 7 in round 2, and 8 to 11 in round 3.

        With `"auto"`, all of a round's groups are due, and it draws none while the oldest carried ones can fill it.
        """
        carried_groups, per_step = sorted(set(carried.groups)), config.prompts_per_step
        if config.samples_ahead and len(carried_groups) >= per_step:
            no_groups = range(prompts_drawn, prompts_drawn)
            return cls(carried_groups[:per_step], no_groups, per_step, due_below=prompts_drawn)
        groups_done = prompts_drawn - len(carried_groups)
        in_flight = min(config.groups_in_flight, per_step * (1 + steps_left))
        new_groups = range(prompts_drawn, max(prompts_drawn, groups_done + in_flight))
        if config.samples_ahead:
            due_below = new_groups.stop
        else:
            due_below = groups_done + config.groups_in_flight - per_step * config.max_staleness
        return cls([*carried_groups, *new_groups], new_groups, per_step, due_below)

    def lost_to_outage(self, carried: Episodes, final_scorers: Collection[str]) -> set[int]:
        """Return the groups that have to start again, since each episode failed in a scorer that cannot be asked twice.

        A step that has only such groups stops the run, and would do so after every resume. Too few to fill a step keep
        their failures, from which the policy is meant to learn.
        """
        members = _members(carried.infos)
        lost = {
            group
            for group in members.keys() & self.groups
            if all(info.finish and info.failures.keys() & final_scorers for info in members[group])
        }
        return lost if len(lost) >= self.prompts_per_step else set()

    def quota(self, rank: int, world_size: int) -> Quota:
        return self._quotas(world_size)[rank]

    def _quotas(self, world_size: int) -> list[Quota]:
        counts = [len(range(rank, self.prompts_per_step, world_size)) for rank in range(world_size)]
        shares = self._fixed_shares(counts) if self.is_pinned else None
        shares = shares or [self.groups[rank::world_size] for rank in range(world_size)]
        return [Quota(frozenset(share), count, self.due_below) for share, count in zip(shares, counts, strict=True)]

    def _fixed_shares(self, counts: list[int]) -> list[list[int]] | None:
        """Give each rank the same places in every `prompts_per_step` numbers, as many as it finishes in a round.

        Return None if some rank could then not meet its quota, as after a change in the number of ranks.
        """
        shares: list[list[int]] = [[] for _ in counts]
        for group in self.groups:
            shares[group % self.prompts_per_step % len(counts)].append(group)
        due = [sum(group < self.due_below for group in share) for share in shares]
        return shares if all(due[rank] <= count <= len(shares[rank]) for rank, count in enumerate(counts)) else None

    def split(self, episodes: Episodes, carried: Episodes, world_size: int) -> tuple[Episodes, Episodes]:
        """From all ranks' episodes, return the groups that fill the quotas, and the others, both oldest first.

        The others include those of the `carried` groups that had no part in this round.
        """
        members = _members(episodes.infos)
        if left_out := [row for row, group in enumerate(carried.groups) if group not in members]:
            episodes = Episodes.concatenate([episodes, carried.select(left_out)])
        finished = {group for quota in self._quotas(world_size) for group in quota.finished(members)}
        rows = sorted(range(len(episodes)), key=episodes.groups.__getitem__)
        return (
            episodes.select([row for row in rows if episodes.groups[row] in finished]),
            episodes.select([row for row in rows if episodes.groups[row] not in finished]),
        )


def carried_on(episodes: Episodes) -> Episodes:
    """Note in each episode that a step has ended without it, and how long it was by then."""
    pairs = zip(episodes.infos, episodes.lengths.tolist(), strict=True)
    return replace(episodes, infos=[replace(info, carried_at=[*info.carried_at, length]) for info, length in pairs])


def _members(episodes: Sequence[EpisodeInfo]) -> dict[int, list[EpisodeInfo]]:
    return {group[0].group: group for group in by_group(episodes)}


def _has_finished(group: Sequence[EpisodeInfo]) -> bool:
    return all(episode.finish for episode in group)
