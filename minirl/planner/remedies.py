"""What would make a run fit that does not. Each remedy is tried on the planner before it is offered."""

import itertools
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from minirl.config import override
from minirl.model.sources import find_lora, with_adapters
from minirl.planner.plan import Plan, Setup
from minirl.planner.search import fits, leanest_plan

_MAX_WORLD_SIZE = 1024
_LORA_RANK = 32


def remedies(setup: Setup) -> list[str]:
    """Return changes of which any one makes the run fit."""
    found: list[str] = []
    for changes in _changes(setup):
        works = (text for text, changed in changes if fits(changed, leanest_plan(changed)))
        found += itertools.islice(works, 1)
    return found


def _changes(setup: Setup) -> Iterator[list[tuple[str, Setup]]]:
    """Yield each kind of change, as its description and its setup, from its mildest form on."""
    config = setup.config

    def setting(name: str, value: Any, **sizes: Any) -> tuple[str, Setup]:
        return f"--{name.replace('_', '-')} {value}", replace(setup, config=override(config, {name: value}), **sizes)

    def halves(number: int) -> list[int]:
        return [number >> times for times in range(1, 5) if number >> times > 1]

    yield _more_gpus(setup)
    if setup.samples:
        yield [setting("rollout.max_new_tokens", tokens) for tokens in halves(config.rollout.max_new_tokens)]
    if setup.samples and config.data.holds_out:
        if config.eval.max_new_tokens != "rollout":
            yield [setting("eval.max_new_tokens", tokens) for tokens in halves(config.eval.max_new_tokens)]
        fewer = [config.eval.samples >> times for times in range(1, config.eval.samples.bit_length())]
        yield [setting("eval.samples", samples) for samples in fewer]
    limit = "data.max_prompt_tokens" if setup.samples else "data.max_tokens"
    lower_limits = [tokens for tokens in halves(setup.longest_row) if tokens >= setup.median_row]
    yield [setting(limit, tokens, longest_row=tokens) for tokens in lower_limits]
    yield [setting("optim.state", "8bit")]
    yield from _smaller_weights(setup)
    if not config.run.keep_best:
        yield [setting("run.keep_checkpoints", 0)]
    yield [setting("system.memory_limit_gib", 0)]
    yield [setting("system.sharding", "full")]
    given = [field.name for field in fields(Plan)[1:] if getattr(config.system, field.name) != "auto"]
    yield from ([setting(f"system.{name}", "auto")] for name in given)
    if len(given) > 1:
        automatic = override(config, {f"system.{name}": "auto" for name in given})
        yield [(f"{', '.join(f'system.{name}' for name in given)} all at auto", replace(setup, config=automatic))]


def _more_gpus(setup: Setup) -> list[tuple[str, Setup]]:
    machine = setup.machine
    doublings = [machine.world_size << times for times in range(1, 11) if machine.device == "cuda"]
    larger = {n: replace(setup, machine=machine.with_world_size(n)) for n in doublings if n <= _MAX_WORLD_SIZE}
    return [(f"{n} such GPUs", changed) for n, changed in larger.items() if n % changed.shards == 0]


def _smaller_weights(setup: Setup) -> Iterator[list[tuple[str, Setup]]]:
    """Yield an 8-bit sampler, alone or on more GPUs, and LoRA, alone or with that sampler, which shards the base."""
    int8 = replace(setup, config=override(setup.config, {"rollout.weights": "int8"}))
    if setup.samples and int8.config != setup.config:
        with_more = [(f"--rollout.weights int8, on {gpus}", changed) for gpus, changed in _more_gpus(int8)]
        yield [("--rollout.weights int8", int8), *with_more]
    if not setup.config.lora.is_on:
        both = [(f"--lora.rank {_LORA_RANK} --rollout.weights int8", _with_lora(int8))] if setup.samples else []
        yield [(f"--lora.rank {_LORA_RANK}", _with_lora(setup)), *both]


def _with_lora(setup: Setup) -> Setup:
    config = override(setup.config, {"lora.rank": _LORA_RANK})
    lora, _ = find_lora(config)
    model_configs = {role: with_adapters(each, role, config, lora) for role, each in setup.model_configs.items()}
    return replace(setup, config=config, model_configs=model_configs)
