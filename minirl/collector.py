"""The first half of an RL step: from prompts to episodes that have their rewards and are on every rank.

It goes in rounds. In a round each rank works alone, and then all exchange what they have.
"""

import functools
from collections.abc import Sequence

from minirl.algorithms import Role
from minirl.data.episode import Episode, by_group
from minirl.data.prompts import Prompt, Prompts
from minirl.engine.learner import score
from minirl.engine.ranks import Ranks
from minirl.engine.sharded import ShardedModel
from minirl.job import Job
from minirl.progress import computing, progress
from minirl.rollout.picking import episode_seed
from minirl.rollout.sampler import Capacity, Sampler

_SEED_STREAMS = {"rollout": "train", "evaluation": "eval"}


class Collector:
    def __init__(self, job: Job[Prompts], models: dict[Role, ShardedModel], ranks: Ranks) -> None:
        assert job.rewards
        self.rewards, self._job, self._models, self._ranks = job.rewards, job, models, ranks
        plan, policy = job.plan, models["policy"]
        capacity = Capacity(plan.decode_batch, plan.kv_pool_tokens, plan.micro_batch_tokens, job.setup.longest)
        with progress.shown_by(computing()):
            end_ids = [] if job.config.run.trial_steps else job.tokenizer.end_ids
            self._sampler = Sampler(
                policy.shape, job.config.rollout, policy.softmax, end_ids, capacity, plan.torch_dtype
            )
            ranks.meet()  # loading and compiling take each rank its own time
        self.refresh()

    def refresh(self) -> None:
        """Give the sampler the policy's weights."""
        self._sampler.load(self._models["policy"].whole_weights())

    def make_room(self) -> None:
        """Free the sampler's memory until the next `refresh`, if the plan needs it."""
        if self._job.plan.sampler_memory == "release":
            self._sampler.release()

    def for_training(self, step: int, drawn: int) -> tuple[list[Prompt], list[Episode], list[Episode]]:
        """The prompts that follow the first `drawn`, all the episodes sampled for them, and those to train on.

        With `rollout.extra_rounds`, groups whose rewards differ take the place of those whose rewards do not.
        """
        config, wanted = self._job.config.rollout, self._job.config.rollout.prompts_per_step
        prompts: list[Prompt] = []
        sampled: list[Episode] = []
        for _ in range(1 + config.extra_rounds):
            first = len(prompts)
            prompts += self._job.train.draw(drawn + first, wanted, self._job.config.run.seed)
            sampled += self._round("rollout", step, prompts, first, config.group_size)
            self.rewards.check_some_worked(sampled)
            groups = sorted(by_group(sampled), key=_rewards_differ, reverse=True)[:wanted]
            if all(map(_rewards_differ, groups)):
                break
        kept = {group[0].group for group in groups}
        return prompts, sampled, [episode for episode in sampled if episode.group in kept]

    def for_evaluation(self, step: int) -> list[Episode]:
        return self._round("evaluation", step, self._job.held_out.kept, 0, 1)

    def _round(self, phase: str, step: int, prompts: Sequence[Prompt], first: int, group_size: int) -> list[Episode]:
        """For `prompts[first:]`. A group's number is its prompt's."""
        progress.enter(phase, step)
        ranks, seed = self._ranks, self._job.config.run.seed
        own = ranks.share(
            [
                Episode(group, episode_seed(seed, _SEED_STREAMS[phase], step, group, member), prompts[group].ids)
                for group in range(first, len(prompts))
                for member in range(group_size)
            ]
        )
        with ranks.together(phase_after="exchange"):
            self.rewards.score(own, self._sampler.generate(own), prompts)
        episodes = ranks.concatenate(own)
        if self.rewards.model:
            self.rewards.model.add_scores(episodes, functools.partial(score, self._models["reward_model"]))
        return episodes


def _rewards_differ(group: Sequence[Episode]) -> bool:
    return len({episode.reward for episode in group} - {None}) > 1
