"""The words with which a run opens and closes: what it is about to do, and where it lost the most time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from minirl.algorithms import ALGORITHMS, model_settings
from minirl.checks import settings_warnings
from minirl.config import Config, defaults, flatten, unused_settings
from minirl.data.examples import Examples
from minirl.data.prompts import Prompts
from minirl.planner.plan import Plan, Setup, meta_model
from minirl.planner.search import MAX_DECODE_BATCH
from minirl.report import plans
from minirl.report.speed import Reading

_NOTABLE_SHARE = 0.05  # of the time


def introduction(
    setup: Setup,
    plan: Plan,
    train: Prompts | Examples,
    held_out: Prompts | Examples,
    start: str,
    warnings: list[str],
) -> str:
    """Return the opening lines, with these `warnings` and those about the settings. `start` names any checkpoint."""
    config, settings = setup.config, flatten(setup.config)
    trial = config.run.trial_steps > 0
    models = [
        f"{'random weights' if trial else settings[setting]} as the {role.replace('_', ' ')}"
        for role, setting in model_settings(config).items()
    ]
    run = "a trial on made-up rows, which saves nothing" if trial else config.run.dir
    notes = [note if train.is_whole else f"in a sample of the rows, {note}" for note in train.notes]
    notes += [f"of those held out, {note}" for note in held_out.notes]
    choices = [f"{name} = {value}" for name, value in plans.chosen(setup, plan).items()]
    lines = [
        f"method  {', '.join([config.algorithm, *_departures(config)])}",
        *(f"model   {model}" for model in models),
        *_about_lora(setup),
        "; ".join([f"data    {len(train)} {train.noun}, and {len(held_out)} held out", *notes]),
        f"ranks   {setup.machine.world_size} on {setup.machine.device}, each with {plans.peak(setup, plan)}",
        *([f"sampler {config.rollout.weights} weights; {plans.decoding(setup, plan)}"] if setup.samples else []),
        "system  " + ",\n        ".join(", ".join(choices[n : n + 4]) for n in range(0, len(choices), 4)),
        f"run     {run}" + (f", {start}" if start else ""),
    ]
    warnings = warnings + plans.context_warnings(setup) + plans.decoding_warnings(setup, plan)
    warnings += _settings_warnings(setup)
    return "\n".join([*lines, *(f"warning: {warning}" for warning in warnings)])


def _about_lora(setup: Setup) -> list[str]:
    if not (lora := setup.model_configs["policy"].lora):
        return []
    config, parameters = setup.config, meta_model(setup.model_configs["policy"]).parameters()
    count = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    start = f", from {config.lora.path}" if config.lora.path else ""
    return [f"lora    rank {lora.rank}, alpha {lora.alpha:g}: {count:,} parameters learn at {config.optim.lr:g}{start}"]


def _not_at_default(config: Config) -> dict[str, Any]:
    """Return the algorithm's default for each setting that has another value."""
    settings, usual = flatten(config), flatten(defaults(config.algorithm, config.lora.is_on))
    return {name: value for name, value in usual.items() if settings[name] != value}


def _departures(config: Config) -> list[str]:
    """Name the settings that make this run's method differ from the algorithm that it names."""
    defining = {name for method in ALGORITHMS.values() for name in method.settings}
    defining -= {"optim.lr", "run.epochs", *unused_settings(config)}
    changed = _not_at_default(config).items()
    return [f"{name} = {flatten(config)[name]} (default {default})" for name, default in changed if name in defining]


def _settings_warnings(setup: Setup) -> Iterator[str]:
    config, rollout = setup.config, setup.config.rollout
    groups = rollout.groups_in_flight if rollout.samples_ahead else rollout.prompts_per_step
    if setup.samples and rollout.extra_groups and groups < setup.machine.world_size:
        yield (
            "rollout.extra_groups gives each rank whole groups, and a step has fewer than there are ranks. "
            "Raise rollout.prompts_per_step, so that every rank samples."
        )
    unused = {name for name in unused_settings(config) if name not in config.kept and not name.startswith("system.")}
    if ignored := [name for name in _not_at_default(config) if name in unused]:
        yield f"these settings have no effect on this run: {', '.join(ignored)}."
    yield from settings_warnings(config)


class _Waste(NamedTuple):
    seconds: float
    """The most that the remedy could save."""
    what: str
    remedy: str


def largest_waste(totals: Reading, setup: Setup, plan: Plan, reward_capacity: str) -> str:
    """Say where the most time was lost. `reward_capacity` names the settings that bound concurrent reward calls."""
    waste = max(_wastes(totals, setup, plan, reward_capacity))
    if (share := waste.seconds / totals["seconds"]) < _NOTABLE_SHARE:
        return f"Little time was wasted: no setting would save {_NOTABLE_SHARE:.0%} of it."
    return f"The largest waste, up to {share:.0%} of the steps' time, was {waste.what}. {waste.remedy}."


def _wastes(totals: Reading, setup: Setup, plan: Plan, reward_capacity: str) -> Iterator[_Waste]:
    work = "rollout.prompts_per_step" if setup.samples else "data.tokens_per_step"
    yield _Waste(totals["rank_wait_seconds"], "waiting for other ranks", f"A higher {work} evens out their work")
    if recomputed := min(plan.activation_checkpointing / setup.model_configs["policy"].num_layers, 1):
        seconds = totals["backward_seconds"] * recomputed / (setup.model_configs["policy"].passes_to_learn + recomputed)
        yield _Waste(seconds, "computing activations again", "If memory allows, lower system.activation_checkpointing")
    if plan.optimizer_state == "host":
        remedy = 'If memory allows, set system.optimizer_state = "card"'
        yield _Waste(totals["optimizer_seconds"], "keeping Adam's state on the host", remedy)
    if not setup.samples:
        return
    if plan.sampler_memory == "release":
        remedy = 'If memory allows, set system.sampler_memory = "keep"'
        yield _Waste(totals["refresh_seconds"], "setting the sampler up again", remedy)
    remedy = f"Raise {reward_capacity}, or lower reward.timeout_seconds if calls run into it"
    yield _Waste(totals["reward_wait_seconds"], "waiting for rewards", remedy)
    remedy = "Raise environment.workers, or environment.concurrency if it is async"
    yield _Waste(totals["environment_wait_seconds"], "waiting for the environment", remedy)
    seconds = totals["prefill_seconds"] * min(totals["evicted_tokens"] / (totals["prefill_tokens"] or 1), 1)
    remedy = "If memory allows, raise system.kv_pool_tokens"
    yield _Waste(seconds, "computing keys again that the KV cache had no room for", remedy)
    yield _thin_batch(totals, setup, plan)


def _thin_batch(totals: Reading, setup: Setup, plan: Plan) -> _Waste:
    """Compare the mean decode batch with one that holds all that a rank has in flight, throughout."""
    rollout = setup.config.rollout
    share = rollout.groups_in_flight * rollout.group_size / setup.machine.world_size
    full = min(share, MAX_DECODE_BATCH[setup.machine.device])
    batch = totals["decode_rows"] / (totals["decode_steps"] or 1)
    held_back = {limit: totals[f"held_back_by_{limit}"] for limit in ("decode_batch", "kv_pool_tokens")}
    limit = max(held_back, key=lambda limit: held_back[limit])
    if sum(held_back.values()) > totals["decode_steps"] / 3:
        remedy = f"Others were waiting, so if memory allows, raise system.{limit}"
    else:  # more partial rollouts would fill the batch too, but they cost accuracy on GSM8K
        remedy = "A higher rollout.prompts_per_step samples more in the time that the longest completion takes"
    what = f"decoding a batch that held {batch:.1f} sequences on average, of {full:.0f}"
    return _Waste(totals["decode_seconds"] * (1 - batch / full), what, remedy)
