"""Scores episodes with the reward functions, in worker processes, while decoding goes on.

A function with a `completion` parameter, or verl's `solution_str`, is called for each episode as it ends. Any other
is taken to have TRL's form, and is called with lists when the last of a group's episodes on this rank ends.
A failed episode gets the lowest reward. If it were left out, a completion could escape its reward by crashing it.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

from minirl.config import Config, RewardConfig
from minirl.data.prompts import Prompt
from minirl.episode import ENVIRONMENT, REWARD_MODEL, Episode, EpisodeInfo, by_group
from minirl.functions.arguments import Arguments
from minirl.functions.calls import Call, Failure, RewardResult, WorkerConfig, check_weighted
from minirl.functions.workers import Workers, result_of
from minirl.utils.errors import SharedError
from minirl.utils.names import numbered
from minirl.utils.secrets import Secrets

NO_SCORE = "no score"  # among an episode's failures
_Result = list[RewardResult | Failure] | Failure  # one for each episode of a call, or the call's own failure


class Rewards:
    """The reward functions and their workers."""

    def __init__(
        self, config: RewardConfig, arguments: Arguments, check_stop: Callable[[], None] = lambda: None
    ) -> None:
        """Start the workers. `check_stop` is called during every wait, and raises to end it."""
        self.specs, self._arguments, self._check_stop = config.functions, arguments, check_stop
        self.names, self.weights = _short_names(self.specs), config.weights or [1.0] * len(self.specs)
        self.drops_failures = config.on_failure == "drop"
        self.secrets = Secrets(config.arguments)
        program = WorkerConfig("reward.functions", self.specs, config.timeout_seconds, arguments=config.arguments)
        self._workers = Workers(program, config.workers if self.specs else 0, config.concurrency)
        self.signatures = self._workers.signatures
        self.code_hash = self._workers.code_hash
        self.on_instances = [number for number, each in enumerate(self.signatures) if arguments.needs_instance(each)]
        """The functions that name `environments`. The environment calls those, on the instance's worker."""

    def check(self) -> list[str]:
        """Refuse a data set that lacks a column which a function needs. Return warnings."""
        warnings = [each for found in map(self._arguments.check, self.specs, self.signatures) for each in found]
        return warnings + self._arguments.check_answers(dict(zip(self.specs, self.signatures, strict=True)))

    @property
    def capacity_settings(self) -> str:
        """The settings that bound how many calls of these functions run at once."""
        settings = {"reward.concurrency" if signature.is_async else "reward.workers" for signature in self.signatures}
        return " or ".join(sorted(settings))

    @property
    def final_scorers(self) -> set[str]:
        """The names, among scores and failures, of the environment and its instances, which cannot be asked again."""
        return {ENVIRONMENT, *(names[number] for number in self.on_instances for names in (self.specs, self.names))}

    def scorers(self, config: Config) -> list[str]:
        """Return the names, among an episode's scores, of all that add to its reward."""
        others = {ENVIRONMENT: config.environment.gives_rewards, REWARD_MODEL: config.reward.model}
        return [*self.names, *(name for name, setting in others.items() if setting)]

    def close(self) -> None:
        self._workers.close()

    def arguments(self, function: int, episodes: Sequence[Episode], prompt: Prompt) -> dict[str, Any]:
        return self._arguments.of(self.signatures[function], episodes, prompt)

    def call(self, function: int, episodes: Sequence[Episode], prompt: Prompt) -> Future[_Result]:
        return self._workers.submit(Call(function, self.arguments(function, episodes, prompt), len(episodes)))

    def result(self, future: Future[_Result]) -> _Result:
        return result_of(future, self._check_stop)

    def record(self, episode: Episode, function: int, score: RewardResult | Failure) -> None:
        name = self.names[function]
        score = check_weighted(score, self.weights[function])
        if isinstance(score, Failure):
            episode.failures[self.specs[function]] = score.reason
            return
        if score.value is not None:
            episode.scores[name] = score.value
        episode.scores |= {f"{name}/{key}": value for key, value in score.metrics.items()}
        episode.extras |= score.extras

    def total(self, info: EpisodeInfo) -> float | None:
        """Return the weighted sum of an episode's scores, or None if it has none or has failed."""
        weights = zip([ENVIRONMENT, *self.names], [1.0, *self.weights], strict=True)
        terms = [weight * info.scores[name] for name, weight in weights if name in info.scores]
        return sum(terms) if terms and not info.failures else None

    # The rest is given the episodes of all ranks, so that every rank decides alike.

    def check_some_worked(self, infos: Sequence[EpisodeInfo]) -> None:
        """Stop the run if a function, the environment or the reward model failed on every episode."""
        for name, reason in infos[0].failures.items():
            if all(name in info.failures for info in infos):
                what = f"The reward function {name}" if name in self.specs else name
                raise SharedError(f"{what} failed on all {len(infos)} completions.\n{reason}")

    def settle_failures(self, infos: Sequence[EpisodeInfo], prompts: Mapping[int, Prompt]) -> list[EpisodeInfo]:
        """Return a whole step's or evaluation's episodes with `reward.on_failure` applied."""
        infos = fail_unscored(infos, prompts)
        if self.drops_failures:
            return infos
        names = dict(zip(self.specs, self.names, strict=True))
        return give_lowest(infos, names | {ENVIRONMENT: ENVIRONMENT, REWARD_MODEL: REWARD_MODEL})

    def informative_groups(self, infos: Sequence[EpisodeInfo], prompts: Mapping[int, Prompt]) -> set[int]:
        """Return the groups whose rewards differ before any penalty, where a failure counts as lower than a score."""
        informative = set()
        for group in by_group(fail_unscored(infos, prompts)):
            rewards = {info.reward for info in group if not info.failures} - {None}
            ranks_a_failure = not self.drops_failures and any(info.failures for info in group)
            if len(rewards) > 1 or (rewards and ranks_a_failure):
                informative.add(group[0].group)
        return informative


class _PendingCall(NamedTuple):
    function: int
    episodes: list[Episode]
    future: Future[_Result]


class RewardCalls:
    """The calls for one rollout's episodes: `submit` each as it ends, and then `wait`."""

    def __init__(self, rewards: Rewards, episodes: Sequence[Episode], prompts: Mapping[int, Prompt]) -> None:
        """Partial rollouts may have ended, and been scored, in an earlier step.

        Such a group is scored anew if a call failed in it, or else an outage would outlast its cause.
        """
        self._rewards, self._episodes, self._prompts = rewards, episodes, prompts
        self._groups = {group[0].group: group for group in by_group(episodes)}
        self._calls: list[_PendingCall] = []
        final = rewards.final_scorers
        failed = {episode.group for episode in episodes if episode.failures.keys() - final}
        self._to_come = Counter(episode.group for episode in episodes if not episode.finish or episode.group in failed)
        for episode in episodes:
            if episode.finish and episode.group in failed:
                episode.scores = {name: x for name, x in episode.scores.items() if name.partition("/")[0] in final}
                episode.failures = {name: why for name, why in episode.failures.items() if name in final}
                self.submit(episode)

    def submit(self, episode: Episode) -> None:
        self._to_come[episode.group] -= 1
        for function, signature in enumerate(self._rewards.signatures):
            if function in self._rewards.on_instances:
                continue
            if not signature.takes_batch:
                self._calls.append(self._call(function, [episode]))
            elif not self._to_come[episode.group]:
                self._calls.append(self._call(function, self._groups[episode.group]))

    def wait(self) -> None:
        """Fill in the `scores`, `failures` and `reward` of the episodes that were submitted."""
        calls = [part for call in self._calls for part in self._split_if_failed(call)]
        for call in calls:
            result = self._rewards.result(call.future)
            results = [result] if isinstance(result, Failure) else result
            for episode, score in zip(call.episodes, results, strict=True):
                self._rewards.record(episode, call.function, score)
        for episode in self._episodes:
            episode.reward = self._rewards.total(episode)

    def _call(self, function: int, episodes: list[Episode]) -> _PendingCall:
        future = self._rewards.call(function, episodes, self._prompts[episodes[0].group])
        return _PendingCall(function, episodes, future)

    def _split_if_failed(self, call: _PendingCall) -> list[_PendingCall]:
        """Repeat a call that failed on several episodes for each alone, to find those at fault."""
        if len(call.episodes) == 1 or not isinstance(self._rewards.result(call.future), Failure):
            return [call]
        return [self._call(call.function, [episode]) for episode in call.episodes]


def fail_unscored(infos: Sequence[EpisodeInfo], prompts: Mapping[int, Prompt]) -> list[EpisodeInfo]:
    """Return the episodes, with each that nothing scored counted as failed if its peers were scored.

    Its peers are its group or, if it is alone in that, the episodes from its source. So a function that returns None
    for a wrong answer still teaches, and one that does not apply to a prompt leaves the whole group out.
    """
    group_sizes = Counter(info.group for info in infos)
    scored_groups = {info.group for info in infos if info.reward is not None}
    scored_sources = {prompts[group].row.source for group in scored_groups}

    def judged(info: EpisodeInfo) -> EpisodeInfo:
        if group_sizes[info.group] > 1:
            peers, peers_are_scored = "group", info.group in scored_groups
        else:
            peers, peers_are_scored = "source", prompts[info.group].row.source in scored_sources
        if peers_are_scored and info.reward is None and not info.failures:
            return info.failed(NO_SCORE, f"Every function returned None, though others of its {peers} were scored.")
        return info

    return [judged(info) for info in infos]


def give_lowest(infos: Sequence[EpisodeInfo], names: Mapping[str, str]) -> list[EpisodeInfo]:
    """Return the episodes, with the lowest reward that was scored, and at most 0, for each that failed.

    The scorer that failed gets its own lowest score in the same way, so that its mean falls too.
    `names` has each scorer's name among the scores, by its name among the failures.
    """
    scored = [info for info in infos if not info.failures]
    lowest_reward = min([0.0, *(info.reward for info in scored if info.reward is not None)])
    scores = {name: [info.scores[name] for info in scored if name in info.scores] for name in names.values()}
    lowest_scores = {name: min([0.0, *values]) for name, values in scores.items()}

    def lowered(info: EpisodeInfo) -> EpisodeInfo:
        own = {
            name: lowest_scores[name]
            for scorer, name in names.items()
            if scorer in info.failures or (NO_SCORE in info.failures and scores[name])
        }
        return replace(info, reward=lowest_reward, scores=info.scores | own)

    return [lowered(info) if info.failures else info for info in infos]


def _short_names(specs: Sequence[str]) -> list[str]:
    """Return the functions' names in metrics. A name that is already in use gets a number."""
    return numbered([ENVIRONMENT, *(spec.rpartition(":")[2] for spec in specs)])[1:]
