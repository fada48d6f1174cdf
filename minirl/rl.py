"""The RL loop. To change the algorithm, edit it.

A step has two halves. In the first, each rank samples and scores its own episodes and talks to no
one, so it does not matter how long they run. Then the ranks exchange episodes. In the second half
all of them hold the same data, and so they issue the same collectives.
"""

import contextlib
from collections.abc import Sequence

from minirl.config import Config
from minirl.data.episode import Episode
from minirl.data.prompts import Prompt
from minirl.engine.checkpoints import Checkpoints
from minirl.engine.export import export
from minirl.engine.learner import Learner
from minirl.engine.ranks import Ranks
from minirl.engine.sharded import ShardedModel
from minirl.errors import SharedError, Stopped
from minirl.job import Job, open_job
from minirl.model.head import Softmax
from minirl.objectives.grpo import PolicyLoss, set_advantages
from minirl.progress import computing, progress
from minirl.report.clock import Clock
from minirl.report.console import say
from minirl.report.reporter import Metrics, Reporter, summarise, summarise_held_out
from minirl.rollout.picking import episode_seed
from minirl.rollout.sampler import Capacity, Sampler

_SEED_STREAMS = {"rollout": "train", "evaluation": "eval"}


def train(config: Config, ranks: Ranks) -> None:
    with open_job(config, ranks) as job:
        if job is None:
            return
        with progress.shown_by(computing()):
            learner, sampler, checkpoints = _build(job, ranks)
        with progress.catching_stop_signals():
            _loop(job, ranks, learner, sampler, checkpoints)
            checkpoints.finish()
            export(learner.policy.module, job.folder.model, job.source, job.tokenizer.end_ids, job.export_dtype, ranks)
        if ranks.is_first:
            say(f"The trained model is in {job.folder.model}")


def _loop(job: Job, ranks: Ranks, learner: Learner, sampler: Sampler, checkpoints: Checkpoints) -> None:
    config, run = job.config, job.config.run
    reporter = Reporter(job.folder, run, job.tokenizer, job.rewards)

    def roll_out(phase: str, step: int, prompts: Sequence[Prompt], group_size: int) -> list[Episode]:
        """Sample and score this rank's share, then exchange: every rank returns all the episodes."""
        progress.enter(phase, step)
        own = ranks.share(
            [
                Episode(group, episode_seed(run.seed, _SEED_STREAMS[phase], step, group, member), prompt.ids)
                for group, prompt in enumerate(prompts)
                for member in range(group_size)
            ]
        )
        with ranks.together(phase_after="exchange"):
            job.rewards.score(own, sampler.generate(own), prompts)
        return ranks.concatenate(own)

    def take_step(step: int) -> Metrics:
        clock = Clock(ranks.device)
        prompts = job.train.for_step(step, config.rollout.prompts_per_step, run.seed)
        episodes = roll_out("rollout", step, prompts, config.rollout.group_size)
        job.rewards.check_some_worked(episodes)
        set_advantages(episodes, config.reward.truncation_penalty)
        clock.lap("rollout")

        progress.enter("report")
        with ranks.together():
            if ranks.is_first:
                reporter.log_episodes(step, prompts, episodes)
            checkpoints.release_state()

        loss = PolicyLoss(episodes, config.loss, config.rollout.max_new_tokens)
        measured = learner.update(loss.episodes, loss)
        sampler.load(learner.policy.whole_weights())
        clock.lap("update")
        return {"step": step, **summarise(episodes), **measured, **clock.metrics()}

    def conclude(step: int, metrics: Metrics) -> None:
        held_out = []
        if job.held_out.kept and (step == 0 or due(step, run.eval_every)) and "eval_reward" not in metrics:
            held_out = roll_out("evaluation", step, job.held_out.kept, 1)
            metrics |= summarise_held_out(held_out)
        progress.enter("report")
        with ranks.together():
            if ranks.is_first:
                reporter.log_step(metrics, held_out)
            checkpoints.check()
        if step and (due(step, run.save_every) or (run.keep_best and held_out)):
            checkpoints.save(metrics)

    def due(step: int, every: int) -> bool:
        return step == run.steps or (every > 0 and step % every == 0)

    # `metrics` always describes the step after which the weights stand, so they can be saved at any time.
    metrics: Metrics = dict(job.resumed.metrics) if job.resumed else {"step": 0}
    try:
        sampler.load(learner.policy.whole_weights())
        conclude(metrics["step"], metrics)
        for step in range(metrics["step"] + 1, run.steps + 1):
            metrics = take_step(step)
            conclude(step, metrics)
    except Stopped:
        checkpoints.save_before_leaving(metrics)
        raise
    except SharedError:
        if metrics["step"]:
            with contextlib.suppress(SharedError):  # the first error is the one to show
                checkpoints.save_before_leaving(metrics)
        raise


def _build(job: Job, ranks: Ranks) -> tuple[Learner, Sampler, Checkpoints]:
    config, shape, plan = job.config, job.shape, job.plan
    softmax = Softmax(config.rollout.temperature, job.tokenizer.ids, shape.vocabulary, ranks.device)
    policy = ShardedModel(shape, plan, ranks, trained=True)
    reference = ShardedModel(shape, plan, ranks, trained=False) if config.loss.kl_coef else None
    learner = Learner(policy, reference, softmax, config.optim, plan, ranks)
    checkpoints = Checkpoints(job.folder, config.run, learner.optimizer, job.source, job.blank_manifest, ranks)
    if reference:
        reference.load(job.weights)  # the starting model, also in a resumed run
    if job.resumed:
        checkpoints.restore(job.resumed)
    else:
        policy.load(job.weights)
    capacity = Capacity(plan.decode_batch, plan.kv_pool_tokens, plan.micro_batch_tokens, job.longest)
    sampler = Sampler(shape, config.rollout, softmax, job.tokenizer.end_ids, capacity, ranks.dtype)
    ranks.meet()  # loading and compiling take each rank its own time
    return learner, sampler, checkpoints
