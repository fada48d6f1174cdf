"""Keeps all of a rank's episodes of several turns going at once.

When a turn ends, its episode leaves the batch, and the others decode on. Once it has its reply, it goes back to the
front of the sampler's queue, and finds its keys still in the cache, unless their room was needed.
"""

import contextlib
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence

from minirl.data.prompts import Prompt
from minirl.episode import Episode
from minirl.rollout.environment import Environment, Waiting
from minirl.sampler.scheduler import Scheduler
from minirl.utils.phases import phase


class Conversations:
    """One rollout's episodes, each of which waits for its start, for the sampler, or for a worker."""

    def __init__(
        self, environment: Environment, sampler: Scheduler, episodes: Sequence[Episode], prompts: Mapping[int, Prompt]
    ) -> None:
        self._environment, self._sampler, self._prompts = environment, sampler, prompts
        self._not_started = [episode for episode in episodes if not episode.finish]
        self._lives: dict[int, Waiting[None]] = {}  # by the episode's seed
        self._to_sample: list[Episode] = []
        self._with_workers: dict[int, Episode] = {}
        self._answered: queue.SimpleQueue[Episode] = queue.SimpleQueue()

    def generate(self, has_enough: Callable[[], bool]) -> Iterator[Episode]:
        """Yield each episode as it ends, as the sampler's `generate` does, with a reply after each turn."""
        environment, sampler = self._environment, self._sampler
        sampler.max_turn_tokens, sampler.expects_turns = environment.config.max_turn_tokens, True
        if environment.config.concurrency != "auto":  # partial rollouts must not hold an evaluation's places
            environment.close_all_but(self._not_started)
        while (self._not_started or self._lives) and not has_enough():
            self._start()
            self._send_to_sampler()
            yield from self._resume(sampler.advance())
            yield from self._resume(self._poll(wait=not sampler.is_busy))
        yield from self._resume(sampler.stop())
        while self._with_workers:  # a partial rollout is always left at a point where the assistant speaks
            yield from self._resume(self._poll(wait=True))

    def _start(self) -> None:
        waiting, self._not_started = self._not_started, []
        for episode in waiting:
            if self._environment.can_start(episode):
                prompt, max_new_tokens = self._prompts[episode.group], self._sampler.config.max_new_tokens
                self._lives[episode.seed] = self._environment.life(episode, prompt, max_new_tokens)
                self._resume([episode])
            else:
                self._not_started.append(episode)

    def _resume(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Let each episode's life go on until it has to wait again. Return the episodes that have ended."""
        for episode in episodes:
            try:
                future = next(self._lives[episode.seed])
            except StopIteration:
                del self._lives[episode.seed]
                self._sampler.forget(episode)
                continue
            if future:
                self._with_workers[episode.seed] = episode
                future.add_done_callback(lambda _, episode=episode: self._answered.put(episode))  # type: ignore[misc]
            else:
                self._to_sample.append(episode)
        return [episode for episode in episodes if episode.finish]

    def _send_to_sampler(self) -> None:
        """Queue the turns that can be sampled. A first turn waits for its group's resets, to share their prompt."""
        if not self._to_sample:
            return
        resetting = {episode.group for episode in self._with_workers.values() if not episode.completion_ids}
        episodes = self._to_sample
        self._to_sample = [episode for episode in episodes if not episode.completion_ids and episode.group in resetting]
        self._sampler.add((episode for episode in episodes if episode.completion_ids), first=True)
        self._sampler.add(e for e in episodes if not e.completion_ids and e.group not in resetting)

    def _poll(self, wait: bool) -> list[Episode]:
        """Return the episodes whose calls have been answered."""
        episodes = []
        if wait and self._with_workers:
            with phase("environment_wait"), contextlib.suppress(queue.Empty):
                episodes.append(self._answered.get(timeout=0.2))
        episodes += [self._answered.get() for _ in range(self._answered.qsize())]
        self._sampler.check_stop()  # a scheduler's signal also hits the workers, and would pass for their failure
        return [self._with_workers.pop(episode.seed) for episode in episodes]
