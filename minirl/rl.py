"""The RL loop. To change the algorithm, edit it.

A step has two halves. In the first, each rank samples and scores its own episodes and talks to no
one, so it does not matter how long they run. Then the ranks exchange episodes. In the second half
all of them hold the same data, and so they issue the same collectives.
"""

from collections.abc import Sequence

import torch

from minirl.config import Config
from minirl.data.episode import Episode
from minirl.data.prompts import Prompt
from minirl.engine.export import export
from minirl.engine.learner import Learner
from minirl.engine.ranks import Ranks
from minirl.engine.sharded import ShardedModel
from minirl.job import Job, open_job
from minirl.model.head import Softmax
from minirl.objectives.grpo import PolicyLoss, set_advantages
from minirl.report.clock import Clock
from minirl.report.console import say
from minirl.report.reporter import Reporter
from minirl.rollout.picking import episode_seed
from minirl.rollout.sampler import Capacity, Sampler


def train(config: Config, ranks: Ranks) -> None:
    with open_job(config, ranks) as job:
        policy, learner, sampler = _build(job, ranks)
        reporter = Reporter(job.folder, config.run, job.tokenizer, job.rewards)
        run, rollout = config.run, config.rollout

        def roll_out(prompts: Sequence[Prompt], group_size: int, purpose: str, step: int) -> list[Episode]:
            """Sample and score this rank's share, then exchange: every rank returns all the episodes."""
            own = ranks.share(
                [
                    Episode(group, episode_seed(run.seed, purpose, step, group, member), prompt.ids)
                    for group, prompt in enumerate(prompts)
                    for member in range(group_size)
                ]
            )
            with ranks.together():
                job.rewards.score(own, sampler.generate(own), prompts)
            return ranks.concatenate(own)

        def conclude(step: int, prompts: list[Prompt], episodes: list[Episode], measured: dict[str, float]) -> None:
            due = step in (0, run.steps) or (run.eval_every and step % run.eval_every == 0)
            held_out = roll_out(job.held_out.kept, 1, "eval", step) if due and job.held_out.kept else []
            with ranks.together():
                if ranks.is_first and (episodes or held_out):
                    reporter.step(step, prompts, episodes, measured, held_out)

        sampler.load(policy.whole_weights())
        conclude(0, [], [], {})
        for step in range(1, run.steps + 1):
            clock = Clock(ranks.device)
            prompts = job.train.for_step(step, rollout.prompts_per_step, run.seed)
            episodes = roll_out(prompts, rollout.group_size, "train", step)
            job.rewards.check_some_worked(episodes)
            clock.lap("rollout")

            set_advantages(episodes, config.reward.truncation_penalty)
            loss = PolicyLoss(episodes, config.loss, rollout.max_new_tokens)
            measured = learner.update(loss.episodes, loss)
            sampler.load(policy.whole_weights())
            clock.lap("update")

            conclude(step, prompts, episodes, measured | clock.metrics())

        dtype = ranks.dtype if run.export_dtype == "auto" else getattr(torch, run.export_dtype)
        export(policy.module, job.folder.model, job.source, job.tokenizer.end_ids, dtype, ranks)
        if ranks.is_first:
            say(f"The trained model is in {job.folder.model}")


def _build(job: Job, ranks: Ranks) -> tuple[ShardedModel, Learner, Sampler]:
    config, shape, plan = job.config, job.shape, job.plan
    softmax = Softmax(config.rollout.temperature, job.tokenizer.ids, shape.vocabulary, ranks.device)
    policy = ShardedModel(shape, job.weights, ranks, trained=True, checkpointed_blocks=plan.activation_checkpointing)
    reference = ShardedModel(shape, job.weights, ranks, trained=False) if config.loss.kl_coef else None
    learner = Learner(policy, reference, softmax, config.optim, plan, ranks)
    capacity = Capacity(plan.decode_batch, plan.kv_pool_tokens, plan.micro_batch_tokens, job.longest)
    sampler = Sampler(shape, config.rollout, softmax, job.tokenizer.end_ids, capacity, ranks.dtype)
    ranks.meet()  # loading and compiling take each rank its own time
    return policy, learner, sampler
