"""Builds a run's models, optimizers and sampler from what `prepare.py` has read and planned, and starts its loop."""

from dataclasses import replace
from typing import Any

from minirl import rl, supervised
from minirl.algorithms import UPDATE_PHASES, Role
from minirl.engine.frozen_base import StartingPolicy, load_whole_base
from minirl.engine.learner import Learner, Scorer
from minirl.engine.optimizer import Optimizer
from minirl.engine.ranks import Ranks
from minirl.engine.sharded import ShardedModel
from minirl.model.head import Softmax
from minirl.prepare import Job
from minirl.report.episodes import EpisodeLog
from minirl.run import Run
from minirl.sampler.scheduler import Scheduler
from minirl.utils.phases import computing, phase
from minirl.watchdog.progress import progress


def build_and_train(job: Job[Any], ranks: Ranks) -> None:
    config = job.config
    ranks.mesh(job.plan.sharding)  # NCCL spins while it waits to connect, which must not count as computing
    with phase("building", probe=computing()):
        models = _sharded_models(job, ranks)
        learners = {role: _learner(job, model) for role, model in models.items() if role in UPDATE_PHASES}
        sampler = None if config.method.is_supervised else _sampler(job, models["policy"])
        reference: Scorer | None = models.get("reference")
        if job.setup.runs_on_the_policy("reference"):
            reference = StartingPolicy(models["policy"], job.start("reference"), _softmax(job, "reference", ranks))
        counts = [model.counts for model in models.values()] + ([sampler.counts] if sampler else [])
        run = Run(job, ranks, learners, counts)
        ranks.barrier()  # loading and compiling take each rank its own time

    if not sampler:
        supervised.train(run, learners["policy"], reference, job.train, job.held_out.sample, config)
        return
    assert job.functions and job.objectives
    parts = rl.Parts(
        ranks=ranks,
        prompts=job.train,
        eval_prompts=job.held_out.sample,
        sampler=sampler,
        functions=job.functions,
        compute_advantages=job.objectives.estimator,
        surrogate=job.objectives.surrogate,
        policy=learners["policy"],
        critic=learners.get("critic"),
        reference=reference,
        teacher=models.get("teacher"),
        reward_model=models.get("reward_model"),
        releases_sampler=job.plan.sampler_memory == "release",
        log=EpisodeLog(run.reporter, config, job.tokenizer, job.functions.rewards),
    )
    rl.train(run, parts, config)


def _sharded_models(job: Job[Any], ranks: Ranks) -> dict[Role, ShardedModel]:
    models: dict[Role, ShardedModel] = {}
    for role, source in job.sources.items():  # the policy is first
        if job.setup.runs_on_the_policy(role):
            continue
        softmax, whole_base = _softmax(job, role, ranks), None
        if job.setup.has_policys_whole_base(role):
            whole_base = models["policy"].whole_base
        elif job.setup.has_whole_base(role):
            whole_base = load_whole_base(source.model_config, job.start(role), job.plan.torch_dtype, ranks.device)
        model = models[role] = ShardedModel(role, source.model_config, softmax, job.plan.parallel, ranks, whole_base)
        model.replays = job.setup.replayed_routes if role == "policy" else None
        progress.follow_layers(model.module.model.layers)
        if not job.is_restored(role):
            model.load(job.start(role))
    return models


def _softmax(job: Job[Any], role: Role, ranks: Ranks) -> Softmax:
    config, vocab_size = job.config, job.sources[role].model_config.vocab_size
    if config.method.is_supervised:  # over ids that cannot be decoded too, since other samplers do not rule them out
        return Softmax(1.0, range(vocab_size), vocab_size, ranks.device)
    with_entropy = role == "policy" and config.has_entropy_bonus
    return Softmax(config.rollout.temperature, job.sources["policy"].token_ids, vocab_size, ranks.device, with_entropy)


def _learner(job: Job[Any], model: ShardedModel) -> Learner:
    config, first_step = job.config, 1
    optim = config.optim
    if model.role == "critic":
        optim = replace(optim, lr=config.critic.lr, warmup_steps=config.critic.warmup_steps)
    elif "critic" in job.sources:
        first_step += config.critic.solo_steps
    steps = range(first_step, config.run.steps + 1)
    return Learner(model, Optimizer(model, optim, steps, job.plan.optimizer_state))


def _sampler(job: Job[Any], policy: ShardedModel) -> Scheduler:
    config, plan = job.config, job.plan
    end_ids = [] if config.run.trial_steps else job.tokenizer.end_ids
    sampler = Scheduler(
        policy.model_config,
        config.rollout,
        policy.softmax,
        end_ids,
        plan.capacity,
        plan.torch_dtype,
        progress.check_stop,
        job.tokenizer.text,
        policy.whole_base if job.setup.sampler_shares_base else None,
    )
    progress.follow_layers(sampler.layers)
    return sampler
