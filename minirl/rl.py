"""The RL loop. An algorithm is a choice of its parts, named in `algorithms.py`. To go beyond those, edit it.

A step has two halves. In the first, each rank samples and scores its own episodes and talks to no one, so it does not
matter how long they run. Then the ranks exchange episodes. In the second half all of them hold the same data, so they
decide alike and issue the same collectives.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from minirl.config import Config
from minirl.data.prompts import Prompt, Prompts
from minirl.engine.learner import Learner, Scorer, score
from minirl.engine.ranks import Ranks
from minirl.episode import Episode, Episodes
from minirl.objectives.advantages import AdvantageInputs, Estimator, advantage_metrics, final_rewards, next_kl_coef
from minirl.objectives.losses import PolicyLoss, Surrogate, ValueLoss, mini_batches
from minirl.report.episodes import EpisodeLog
from minirl.rollout import evaluation, partial
from minirl.rollout.reward_model import RewardModelReader
from minirl.rollout.rollout import Functions, Rollouts, new_episodes, rollout
from minirl.run import Metrics, Run
from minirl.sampler.scheduler import Scheduler
from minirl.utils.phases import phase


@dataclass(frozen=True)
class State:
    """All that a step hands to the next, beside the weights and the optimizers. A checkpoint holds it whole.

    A field that you add is saved too. Give it a default, and a value of numbers, text, tensors, or lists, tuples and
    dicts of those, or `Episodes`. Replace a value and never change it in place, since another thread writes it.
    """

    prompts_drawn: int = 0
    """The place in the data."""
    kl_coef: float = 0.0
    """It starts as `loss.kl_coef`, and adapts if `loss.kl_target` is set."""
    partial_rollouts: Episodes = field(default_factory=Episodes.of)
    """With `rollout.extra_groups`, the groups that are still in flight."""


@dataclass(frozen=True)
class Parts:
    """What the loop works with. `build.py` makes them, and leaves out the models that the settings do not call for."""

    ranks: Ranks
    prompts: Prompts
    eval_prompts: list[Prompt]
    sampler: Scheduler
    functions: Functions
    compute_advantages: Estimator
    surrogate: Surrogate
    policy: Learner
    critic: Learner | None
    reference: Scorer | None
    teacher: Scorer | None
    reward_model: Scorer | None
    releases_sampler: bool
    """Whether the other models need the sampler's memory."""
    log: EpisodeLog


def train(run: Run, parts: Parts, config: Config) -> None:
    state = run.restore(State(kl_coef=config.loss.kl_coef))
    with phase("refresh"):
        parts.sampler.load(parts.policy.model.inference_weights())

    # On a signal or a `UserError`, this saves the last step that was finished.
    with run.steps(evaluate=lambda step: evaluate(parts, config, step)) as steps:
        for step in steps:
            state, metrics = train_step(parts, config, state, step)
            run.finish_step(state, metrics)  # log, evaluate, save


def train_step(parts: Parts, config: Config, state: State, step: int) -> tuple[State, Metrics]:
    """Sample, score and learn. A step's arrays can take a gigabyte, and as locals they are freed before the next's."""
    policy, critic, sampler = parts.policy, parts.critic, parts.sampler
    rollouts, state = collect(parts, config, state, step)
    episodes = rollouts.episodes
    if parts.releases_sampler:
        sampler.release()

    loss_config = replace(config.loss, kl_coef=state.kl_coef)
    # `score` runs a model with no gradient, and gives its output for each sampled token.
    ref_logprobs = score(parts.reference, episodes) if parts.reference else None
    teacher_logprobs = score(parts.teacher, episodes) if parts.teacher else None
    values = score(critic.model, episodes) if critic else None
    rewards = final_rewards(episodes, config.reward, config.rollout.max_new_tokens)
    inputs = AdvantageInputs(episodes, rewards, ref_logprobs, teacher_logprobs, values)
    if config.rescores_samples:  # an 8-bit sampler's log-probabilities are too coarse for a KL reward or a teacher
        inputs = replace(inputs, episodes=replace(episodes, logprobs=score(policy.model, episodes)))
    advantages, returns = parts.compute_advantages(inputs, loss_config)
    with phase("report"), parts.ranks.together():
        metrics = parts.log.training(step, rollouts, advantages)
    metrics |= advantage_metrics(inputs, returns, loss_config)

    batches = mini_batches(episodes, rollouts.kept_groups, advantages, config, step)
    policy_learns = step in policy.optimizer.active_steps  # it waits for `critic.solo_steps`
    # The old policy is the one that began the step, as the trainer computes it. The first update starts from
    # it, so only the later ones need a pass. (`episodes.logprobs` are the sampler's, and differ by rounding.)
    later_rows = sorted({row for batch in batches[1:] for row in batch.policy_rows})
    old_logprobs = score(policy.model, episodes, later_rows) if policy_learns and later_rows else None

    policy_updates, critic_updates = [], []
    for number, batch in enumerate(batches):
        if policy_learns:
            old = old_logprobs if number else None
            loss = PolicyLoss(batch, advantages, old, ref_logprobs, loss_config, parts.surrogate)
            policy_updates.append(policy.update(loss, step))
        if critic:
            assert values is not None and returns is not None
            value_loss = ValueLoss(batch, values, returns, config.critic.value_clip)
            critic_updates.append(critic.update(value_loss, step))
    with phase("refresh"):
        sampler.load(policy.model.inference_weights())

    metrics |= policy.metrics(policy_updates, step)
    if critic:
        metrics |= critic.metrics(critic_updates, step)
    metrics |= {"kl_coef": state.kl_coef, "prompts_drawn": state.prompts_drawn}
    state = replace(state, kl_coef=next_kl_coef(state.kl_coef, metrics.get("kl"), config))
    return state, metrics


def collect(parts: Parts, config: Config, state: State, step: int) -> tuple[Rollouts, State]:
    """Return a step's episodes, with their rewards and on every rank, and the state that follows them."""
    rewards, quota = parts.functions.rewards, config.rollout.prompts_per_step
    parts.functions.arguments.step = step - 1
    parts.functions.arguments.epoch = state.prompts_drawn / len(parts.prompts)
    sample_round = _partial_round if config.rollout.extra_groups else _plain_round

    episodes, prompts, state = sample_round(parts, config, state, step)
    rewards.check_some_worked(episodes.infos)

    # Dynamic sampling, as in DAPO: more rounds find groups to replace those whose rewards are all equal.
    for _ in range(config.rollout.extra_rounds):
        if len(rewards.informative_groups(episodes.infos, prompts)) >= quota:
            break
        more_episodes, more_prompts, state = sample_round(parts, config, state, step)
        episodes, prompts = Episodes.concatenate([episodes, more_episodes]), prompts | more_prompts

    informative = rewards.informative_groups(episodes.infos, prompts)
    kept = [group for group in episodes.rows_by_group() if group in informative]
    kept += [group for group in episodes.rows_by_group() if group not in informative]  # they fill what is left open
    episodes = replace(episodes, infos=rewards.settle_failures(episodes.infos, prompts))
    if state.partial_rollouts:
        state = replace(state, partial_rollouts=partial.carried_on(state.partial_rollouts))
    return Rollouts.keeping(set(kept[:quota]), episodes, prompts, needs_rewards=not parts.teacher), state


_Round = tuple[Episodes, dict[int, Prompt], State]  # finished groups, their prompts, and the state after them


def _plain_round(parts: Parts, config: Config, state: State, step: int) -> _Round:
    """Draw a step's number of prompts, and sample a group for each to its end."""
    groups = range(state.prompts_drawn, state.prompts_drawn + config.rollout.prompts_per_step)
    prompts = _draw(parts, config, groups)
    local_episodes = parts.ranks.share(new_episodes(prompts, config.rollout.group_size, config.run.seed, "train"))
    with phase("rollout"):
        episodes = sample_and_exchange(parts.sampler, parts.functions, parts.ranks, local_episodes, prompts)
    episodes = with_model_rewards(parts.functions.reward_model_reader, parts.reward_model, episodes, prompts)
    return episodes, prompts, replace(state, prompts_drawn=groups.stop)


def _partial_round(parts: Parts, config: Config, state: State, step: int) -> _Round:
    """Sample more groups than a step needs, return a step's worth that have finished, and keep the rest as state."""
    carried, ranks = state.partial_rollouts, parts.ranks
    flight = partial.InFlight.of(carried, state.prompts_drawn, config.rollout, steps_left=config.run.steps - step)
    flight = replace(flight, is_pinned=config.pins_groups)
    prompts = _draw(parts, config, flight.groups)
    quota = flight.quota(ranks.rank, ranks.world_size)
    new_prompts = {group: prompts[group] for group in flight.new_groups if group in quota.groups}
    local_rows = [row for row, group in enumerate(carried.groups) if group in quota.groups]
    with_local_routes = carried
    if parts.policy.model.replays:
        with phase("routes"):
            with_local_routes = ranks.fetch_routes(carried, local_rows)
    local_episodes = [with_local_routes[row] for row in local_rows]
    lost_groups = flight.lost_to_outage(carried, parts.functions.rewards.final_scorers)
    for episode in local_episodes:
        if episode.group in lost_groups:
            episode.start_again(prompts[episode.group].ids)
    local_episodes += new_episodes(new_prompts, config.rollout.group_size, config.run.seed, "train")

    if parts.functions.environment:
        parts.functions.environment.close_all_but(local_episodes)
    has_enough = quota.watch(local_episodes)
    with phase("rollout"):
        episodes = sample_and_exchange(parts.sampler, parts.functions, ranks, local_episodes, prompts, has_enough)
    finished, others = flight.split(episodes, carried, ranks.world_size)
    finished = with_model_rewards(parts.functions.reward_model_reader, parts.reward_model, finished, prompts)
    return finished, prompts, replace(state, prompts_drawn=flight.new_groups.stop, partial_rollouts=others)


def _draw(parts: Parts, config: Config, groups: Iterable[int]) -> dict[int, Prompt]:
    with phase("data"), parts.ranks.together():
        return parts.prompts.draw(groups, config.run.seed)


def sample_and_exchange(
    sampler: Scheduler,
    functions: Functions,
    ranks: Ranks,
    local_episodes: list[Episode],
    prompts: dict[int, Prompt],
    has_enough: Callable[[], bool] = lambda: False,
) -> Episodes:
    """Sample and score this rank's episodes alone, and then return those of all ranks."""
    with ranks.together(meet_in="exchange"):
        rollout(sampler, functions, local_episodes, prompts, has_enough)
    return ranks.exchange(Episodes.of(local_episodes))


def with_model_rewards(
    reader: RewardModelReader | None, model: Scorer | None, episodes: Episodes, prompts: dict[int, Prompt]
) -> Episodes:
    """Add the reward model's scores, if there is one. The ranks share the work of putting episodes in its tokens."""
    if not reader or not model:
        return episodes
    with phase("reward_model"):
        with model.ranks.together():
            local_ids = reader.encode([episodes[row] for row in model.ranks.share(range(len(episodes)))], prompts)
        inputs, rows, infos = reader.inputs(episodes.infos, model.ranks.all_gather_lists(local_ids))
        scores = score(model, inputs)
    return replace(episodes, infos=reader.add_scores(infos, rows, scores))


def evaluate(parts: Parts, config: Config, step: int) -> Metrics:
    """Sample for each held-out prompt, as the `eval` settings say."""
    ranks, functions, prompts = parts.ranks, parts.functions, dict(enumerate(parts.eval_prompts))
    rounds = []
    with evaluation.eval_settings(config, step, parts.sampler, functions):
        for local_episodes in evaluation.local_rounds(config, step, prompts, functions, ranks):
            episodes = sample_and_exchange(parts.sampler, functions, ranks, local_episodes, prompts)
            rounds.append(with_model_rewards(functions.reward_model_reader, parts.reward_model, episodes, prompts))
    episodes = Episodes.concatenate(rounds)
    episodes = replace(episodes, infos=functions.rewards.settle_failures(episodes.infos, prompts))
    teacher_logprobs = evaluation.score_at_eval_temperature(parts.teacher, episodes, config) if parts.teacher else None
    if parts.teacher and config.rescores_samples:
        episodes = replace(
            episodes, logprobs=evaluation.score_at_eval_temperature(parts.policy.model, episodes, config)
        )
    with phase("report"), ranks.together():
        return parts.log.evaluation(step, episodes, prompts, teacher_logprobs)
