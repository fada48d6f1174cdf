"""Between an episode's turns its keys and any state stay in the cache, so that the next turn prefills only the reply.

They only take room that nothing else wants. No sequence waits for it, or is preempted.
"""

from dataclasses import replace
from typing import NamedTuple

from minirl.episode import Episode
from minirl.sampler.kv_cache import CompletionExtent


class _Kept(NamedTuple):
    extent: CompletionExtent
    prompt_ids: list[int]
    completion_ids: list[int]


class KeptKeys:
    def __init__(self) -> None:
        self._by_seed: dict[int, _Kept] = {}  # oldest first

    def __len__(self) -> int:
        return len(self._by_seed)

    @property
    def extents(self) -> list[CompletionExtent]:
        return [kept.extent for kept in self._by_seed.values()]

    def keep(self, episode: Episode, extent: CompletionExtent) -> None:
        """Hold on to the extent of an episode whose turn has just ended."""
        # A row decodes on for a few steps after its end, and at its limit it then overwrites its last slot.
        length = min(len(episode.completion_ids), extent.max_length - 1)
        extent.prefix.cached = extent.prefix.length
        at_rest = replace(extent, max_length=length, length=length, cached=length)
        self._by_seed[episode.seed] = _Kept(at_rest, episode.prompt_ids, episode.completion_ids[:length])

    def find(self, episode: Episode) -> CompletionExtent | None:
        """Return the extent that has this episode's first tokens. One that has started again has other tokens."""
        kept = self._by_seed.get(episode.seed)
        if not kept or kept.prompt_ids != episode.prompt_ids:
            return None
        return kept.extent if kept.completion_ids == episode.completion_ids[: kept.extent.length] else None

    def forget(self, episode: Episode) -> None:
        self._by_seed.pop(episode.seed, None)

    def evict_oldest(self) -> CompletionExtent:
        return self._by_seed.pop(next(iter(self._by_seed))).extent

    def clear(self) -> None:
        self._by_seed.clear()
