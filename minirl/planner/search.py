"""Chooses the `system` settings that were left automatic: the fastest plan that fits.

The choice is a function of the `Setup` alone. No choice changes the maths beyond rounding.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from minirl.config import Dtype, EvalConfig, Kernels, Tenure
from minirl.model.architecture import AttentionSpec
from minirl.planner.footprint import evaluation_bytes, footprint, sampling_peak
from minirl.planner.plan import ENOUGH_TOKENS, Plan, Setup
from minirl.planner.timing import step_seconds
from minirl.rollout.evaluation import check_size
from minirl.utils.errors import UserError
from minirl.utils.memory import GIB

_MICRO_BATCH_TOKENS = {"cuda": (1024, 2048, 3072, 4096, 6144, 8192, 12288, ENOUGH_TOKENS), "cpu": (512, 1024, 2048)}
MAX_DECODE_BATCH = {"cuda": 1024, "cpu": 64}
_EVALUATION_BATCH = 64
_YOUNG_TOKENS = 1024  # under any limit, a batch is wide enough to fill the KV cache with completions this long
_CACHE_SHARES = (0, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 7 / 8, 1)  # of the sequences that could run at once


def make_plan(setup: Setup) -> Plan:
    """Return the fastest plan that fits, or if none does, the one that comes nearest."""
    _refuse_the_impossible(setup)
    if setup.samples and setup.config.data.holds_out:
        check_size(max(setup.eval_prompts, 1), setup.config.eval.samples)
    if not fits(setup, leanest := leanest_plan(setup)):
        return leanest
    # Where memory allows, training is planned as if `eval` were not set, so that it does not even round differently.
    for_training = replace(setup, config=replace(setup.config, eval=EvalConfig()), eval_prompts=0)
    if setup.samples and fits(for_training, lean := leanest_plan(for_training)):
        for plan in _with_room_to_evaluate(setup, _fastest(for_training, lean)):
            if fits(setup, plan):
                return plan
    return _fastest(setup, leanest)


def _with_room_to_evaluate(setup: Setup, plan: Plan) -> list[Plan]:
    """Return a plan for training with each KV cache that could also serve a longer evaluation, largest first."""
    if setup.longest_sampled == setup.longest or setup.config.system.kv_pool_tokens != "auto":
        return [plan]
    # A cache that makes training's sequences wait stays as it is, since a larger one would batch them differently.
    holds_a_batch = plan.kv_pool_tokens >= min(setup.episodes, plan.decode_batch) * setup.longest
    shares = reversed(_CACHE_SHARES) if holds_a_batch else [0]
    sizes = (max(1, round(share * plan.decode_batch)) * setup.longest_sampled for share in shares)
    return [replace(plan, kv_pool_tokens=max(plan.kv_pool_tokens, size)) for size in sizes]


def _fastest(setup: Setup, leanest: Plan) -> Plan:
    """Return the fastest plan that fits, given that the `leanest` does."""

    def cost(plan: Plan) -> tuple[float, int, int]:
        """A wider batch also speeds up evaluation, and a larger cache those partial rollouts that outrun the mean."""
        cache_tokens = plan.kv_pool_tokens if setup.config.rollout.extra_groups else 0
        return sum(step_seconds(setup, plan).values()), -plan.decode_batch, -cache_tokens

    # Of equally fast plans, the leaner comes first. Checkpointing only slows one down, so few need trying.
    best, best_cost = leanest, (math.inf, 0, 0)
    for least_cost, plan in sorted(((cost(plan), plan) for plan in _candidates(setup)), key=lambda pair: pair[0]):
        if least_cost >= best_cost:
            break
        if (fitting := _checkpointed_to_fit(setup, plan)) and cost(fitting) < best_cost:
            best, best_cost = fitting, cost(fitting)
    return best


def plan_to_sample(setup: Setup, section: str = "rollout") -> Plan:
    """Return the plan with the largest sampler that fits, for when nothing is trained.

    A reward model stays beside the sampler if there is room, and otherwise the two take turns. Errors name the
    `max_new_tokens` of this `section`.
    """
    _refuse_the_impossible(setup, f"{section}.max_new_tokens")
    if (needed := evaluation_bytes(setup)) > setup.machine.host_bytes:
        raise UserError(
            f"The completions could take {needed / GIB:.1f} GiB of host memory on each rank, and there are "
            f"{setup.machine.host_bytes / GIB:.1f}. Lower --samples or --{section}.max-new-tokens."
        )
    lean = next(_candidates(setup, lean=True))
    lean = replace(lean, micro_batch_tokens=_MICRO_BATCH_TOKENS[setup.machine.device][2])
    given = setup.config.system.sampler_memory
    tenures: list[Tenure] = ["keep", "release"] if given == "auto" else [given]
    for (batch, cache_tokens), tenure in itertools.product(reversed(_sampler_sizes(setup)), tenures):
        plan = replace(lean, decode_batch=batch, kv_pool_tokens=cache_tokens, sampler_memory=tenure)
        if (needed := sampling_peak(setup, plan)) <= setup.available_bytes:
            return plan
    raise UserError(
        f"Sampling needs {needed / GIB:.1f} GiB on each rank, and {setup.available_bytes / GIB:.1f} are free. "
        "Each rank holds the whole model, and the keys of at least one sequence."
    )


def leanest_plan(setup: Setup) -> Plan:
    return min(_candidates(setup, lean=True), key=lambda plan: sum(shortfall(setup, plan)))


def shortfall(setup: Setup, plan: Plan) -> tuple[float, float]:
    """Return the bytes that each GPU lacks, and those that each rank lacks on its host."""
    needs = footprint(setup, plan)
    host = sum(needs.host.values())
    if setup.machine.device == "cpu":
        host += needs.peak
    return max(needs.peak - setup.available_bytes, 0), max(host - setup.machine.host_bytes, 0)


def fits(setup: Setup, plan: Plan) -> bool:
    return not any(shortfall(setup, plan))


def _candidates(setup: Setup, lean: bool = False) -> Iterator[Plan]:
    """Yield the plans that the settings leave open, with the least checkpointing. If `lean`, yield only the leanest."""
    system, machine = setup.config.system, setup.machine

    def options(given: Any, leanest_first: list[Any]) -> list[Any]:
        if given != "auto":
            return [given]
        return leanest_first[:1] if lean else leanest_first

    def places(given: Any, matters: bool = True) -> list[Any]:
        if given != "auto":
            return [given]
        return ["card", "host"] if matters and machine.device == "cuda" else ["card"]  # either may be the leaner

    dtype, attention = _dtype_and_attention(setup)
    checkpointing = _checkpointing(setup)[-1 if lean else 0]
    may_keep_logits = attention == "flash" and setup.can_keep_logits("policy")
    budgets = sorted({max(tokens, setup.indivisible) for tokens in _MICRO_BATCH_TOKENS[machine.device]})
    choices = itertools.product(
        options(system.gather, ["block", "update"]),
        options(system.reduce, ["micro_batch", "update"] if setup.reduces else ["update"]),
        options(system.micro_batch_tokens, budgets),
        options("auto", _sampler_sizes(setup)),
        options(system.sampler_memory, ["release", "keep"] if setup.samples else ["keep"]),
        places(system.optimizer_state),
        places(system.frozen_models, matters=bool(setup.frozen_models)),
        options(system.head_logits, ["recompute", "keep"] if may_keep_logits else ["recompute"]),
    )
    for gather, reduce, tokens, sampler, *rest in choices:
        yield Plan(system.sharding, dtype, attention, gather, reduce, tokens, checkpointing, *sampler, *rest)


def _sampler_sizes(setup: Setup) -> list[tuple[int, int]]:
    """Return the choices of (decode_batch, kv_pool_tokens), smallest first."""
    system = setup.config.system
    if not setup.samples:
        return [(1, 1)]
    episodes = max(setup.episodes, _EVALUATION_BATCH) if setup.config.data.holds_out else setup.episodes
    max_batch = min(episodes, MAX_DECODE_BATCH[setup.machine.device])
    if system.decode_batch != "auto":
        max_batch = system.decode_batch
    sizes = set()
    for share, limit in itertools.product(_CACHE_SHARES, [max_batch, min(max_batch, setup.episodes)]):
        at_full_length = max(1, round(share * limit))
        cache_tokens = at_full_length * setup.longest
        # The KV cache holds more sequences while they are short.
        young_slots = min(setup.longest_row + _YOUNG_TOKENS, setup.slots_per_sequence)
        while_young = max(2 * at_full_length, cache_tokens // young_slots)
        batch = min(max_batch, while_young) if system.decode_batch == "auto" else max_batch
        cache_tokens = max(cache_tokens, setup.longest_sampled)
        sizes.add((batch, cache_tokens if system.kv_pool_tokens == "auto" else system.kv_pool_tokens))
    return sorted(sizes)


def _checkpointing(setup: Setup) -> range:
    """Return the numbers of layers that may be checkpointed."""
    given = setup.config.system.activation_checkpointing
    num_layers = max(setup.model_configs[role].num_layers for role in setup.learners)
    count = min(given, num_layers) if isinstance(given, int) else num_layers
    return range(0 if given == "auto" else count, count + 1)


def _checkpointed_to_fit(setup: Setup, plan: Plan) -> Plan | None:
    """Return the plan with the least activation checkpointing that fits, if any does."""
    counts = _checkpointing(setup)

    def fits_with(count: int) -> bool:
        return fits(setup, replace(plan, activation_checkpointing=count))

    if not fits_with(counts[-1]):
        return None
    return replace(plan, activation_checkpointing=counts[bisect.bisect_left(counts, True, key=fits_with)])


def _dtype_and_attention(setup: Setup) -> tuple[Dtype, Kernels]:
    """Return the two choices that follow from the kind of GPU, and not from its memory."""
    system, machine = setup.config.system, setup.machine
    dtype: Dtype = "bfloat16" if machine.has_bf16 else "float16"
    if system.dtype != "auto":
        dtype = system.dtype
    elif machine.device == "cpu":
        dtype = "float32"
    mixers = {layer.mixer for model in setup.model_configs.values() for layer in model.distinct_layers}
    head_dims = {mixer.head_dim for mixer in mixers if isinstance(mixer, AttentionSpec)}
    heads_suit_flash = all(head_dim % 8 == 0 and head_dim <= 256 for head_dim in head_dims)
    can_flash = machine.device == "cuda" and machine.has_flash and dtype != "float32" and heads_suit_flash
    return dtype, "flash" if can_flash and system.attention != "portable" else "portable"


def _refuse_the_impossible(setup: Setup, length_setting: str = "") -> None:
    system = setup.config.system
    if setup.machine.world_size % setup.shards:
        raise UserError(
            f'system.sharding = "hybrid" needs nodes of one size, but {setup.shards} does not divide the GPUs. '
            "Set it to full."
        )
    if system.dtype == "bfloat16" and not setup.machine.has_bf16:
        raise UserError("system.dtype is bfloat16, which takes an A100 or a newer GPU. Set it to auto.")
    if system.attention == "flash" and _dtype_and_attention(setup)[1] != "flash":
        raise UserError(
            "system.attention is flash, which takes an A100 or a newer NVIDIA GPU, a 16-bit system.dtype, "
            "and a head_dim that is a multiple of 8, up to 256. Set it to auto."
        )
    if setup.samples and system.kv_pool_tokens != "auto" and system.kv_pool_tokens < setup.longest_sampled:
        raise UserError(
            f"system.kv_pool_tokens is {system.kv_pool_tokens}, but the longest prompt and "
            f"{length_setting or setup.length_setting()} need {setup.longest_sampled}. "
            f"Raise it to {setup.longest_sampled}, or set it to auto."
        )
