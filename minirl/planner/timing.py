"""A rough estimate of a step's seconds, which is how the planner tells the faster of two plans.

It takes a usual step, in which prompts have their full length, and completions half of theirs but for the
longest. No transfer is taken to overlap with arithmetic. The speeds are fixed, so that all ranks and
`minirl plan` come to the same choice.
"""

import math
from typing import NamedTuple

from minirl.algorithms import UPDATE_PHASES, Role
from minirl.planner.collectives import Collective, in_a_step
from minirl.planner.plan import Plan, Setup

# An A100 80 GB, in a node of eight with a 200 Gb/s link for each. These are assumptions, not measurements.
FLOPS = 0.55 * 312e12
MEMORY_SPEED = 0.75 * 2.0e12  # bytes a second, as are the next three
NVLINK_SPEED = 0.75 * 300e9
NETWORK_SPEED = 0.75 * 25e9  # for each GPU
HOST_SPEED = 0.5 * 32e9
_LAUNCH_SECONDS = 5e-4  # the fixed cost of one layer's pass on the host
_LAYER_SECONDS = 1e-4  # and on the GPU
_DECODE_LAYER_SECONDS = 5e-5
_HOP_SECONDS = 5e-6  # from one rank of a collective's ring to the next
_CAPTURE_SECONDS = 1.0


class _Pass(NamedTuple):
    """A model goes through episodes `times` in a step. The micro-batches and tokens are one rank's, each time."""

    role: Role
    learns: bool
    times: int
    micro_batches: int
    tokens: float


def step_seconds(setup: Setup, plan: Plan) -> dict[str, float]:
    passes = _passes(setup, plan).values()
    return {
        "sampling": _sampling_seconds(setup, plan) if setup.samples else 0,
        "arithmetic": sum(work.times * _arithmetic_seconds(setup, plan, work) for work in passes),
        "traffic": sum(count * _collective_seconds(setup, row) for row, count in traffic(setup, plan)),
        "host copies": sum(work.times * _host_bytes(setup, plan, work) for work in passes) / HOST_SPEED,
    }


def traffic(setup: Setup, plan: Plan) -> list[tuple[Collective, int]]:
    """Return the collectives of weights and gradients, each with how often a step issues it."""
    passes = _passes(setup, plan) | {"refresh": _Pass("policy", False, 1, 0, 0)}
    return [
        (row, work.times * row.count * (work.micro_batches if row.per_micro_batch else 1))
        for row in in_a_step(setup, plan)
        if row.bytes and (work := passes.get(row.phase))
    ]


def _passes(setup: Setup, plan: Plan) -> dict[str, _Pass]:
    """Return a step's passes, by phase."""
    if not setup.samples:
        tokens = setup.step_tokens / setup.machine.world_size
        return {"update": _Pass("policy", True, 1, math.ceil(tokens / plan.micro_batch_tokens), tokens)}
    optim, groups = setup.config.optim, setup.config.rollout.prompts_per_step
    scoring = _balanced(setup, groups, plan.scoring_tokens)
    update = _balanced(setup, math.ceil(groups / optim.mini_batches), plan.micro_batch_tokens)
    scorers = [role for role in setup.model_configs if role != "policy" or setup.scores_the_policy]
    passes: dict[str, _Pass] = {role: _Pass(role, False, 1, *scoring) for role in scorers}
    return passes | {UPDATE_PHASES[role]: _Pass(role, True, optim.updates_per_step, *update) for role in setup.learners}


def _balanced(setup: Setup, groups: int, budget: int) -> tuple[int, float]:
    """Return a rank's micro-batches and tokens after `packing.balance`. Each piece of a group repeats the prompt."""
    group_size, world_size = setup.config.rollout.group_size, setup.machine.world_size
    prompt, completion = setup.longest_row, setup.config.rollout.max_new_tokens / 2
    piece_episodes = min(
        math.ceil(group_size / math.ceil(world_size / groups)), max(1, (budget - prompt) // completion)
    )
    pieces = groups * math.ceil(group_size / piece_episodes)
    piece_tokens = prompt + completion * groups * group_size / pieces
    local_pieces = math.ceil(pieces / world_size)
    return min(local_pieces, math.ceil(local_pieces * piece_tokens / budget)), local_pieces * piece_tokens


def _sampling_seconds(setup: Setup, plan: Plan) -> float:
    model_config, rollout, itemsize = setup.model_configs["policy"], setup.config.rollout, plan.torch_dtype.itemsize
    running = max(1, min(setup.episodes, plan.decode_batch, plan.kv_pool_tokens // setup.slots_per_sequence))
    decode_steps = rollout.max_new_tokens * (1 + setup.episodes / running) / 2  # the last to start may be the longest
    reading_weights = setup.sampler_bytes(itemsize) / MEMORY_SPEED
    keys_seen = setup.episodes * rollout.max_new_tokens / 2 * (setup.longest_row + rollout.max_new_tokens / 4)
    prefilled = math.ceil(setup.episodes / min(running, rollout.group_size)) * setup.longest_row
    state_bytes = setup.episodes * rollout.max_new_tokens * model_config.state_bytes(itemsize)  # read and written
    seconds = (
        decode_steps * (reading_weights + model_config.num_layers * _DECODE_LAYER_SECONDS)
        + (state_bytes + keys_seen * model_config.kv_elements * itemsize) / MEMORY_SPEED
        + model_config.flops(prefilled, 0, keys_seen=prefilled * setup.longest_row / 2) / FLOPS
    )
    steps_served = rollout.groups_in_flight / rollout.prompts_per_step  # more than 1 with partial rollouts
    return seconds / steps_served + (_CAPTURE_SECONDS if plan.sampler_memory == "release" else 0)


def _arithmetic_seconds(setup: Setup, plan: Plan, work: _Pass) -> float:
    model_config = setup.model_configs[work.role]
    forwards = 1.0  # the work, counted in forward passes
    sizes = setup.sizes[work.role]
    moved = 6 * sizes.sharded.total if plan.gather == "block" else 0  # bytes within the GPU, in each micro-batch
    if work.learns:
        forwards = model_config.passes_to_learn + min(plan.activation_checkpointing / model_config.num_layers, 1)
        reduces_each = setup.reduces and plan.reduce == "micro_batch"
        moved = 2 * moved + (20 if reduces_each else 10) * sizes.trainable.total  # to add up the gradient
    layer_passes = forwards * model_config.num_layers
    per_micro_batch = layer_passes * _LAYER_SECONDS + moved / MEMORY_SPEED
    flops = work.tokens * model_config.flops(1, 1, keys_seen=setup.longest / 2) * forwards
    if work.learns and plan.head_logits == "recompute":
        flops += work.tokens * model_config.flops(0, 1, keys_seen=0)
    on_gpu = flops / FLOPS + work.micro_batches * per_micro_batch
    return max(on_gpu, work.micro_batches * layer_passes * _LAUNCH_SECONDS)


def _collective_seconds(setup: Setup, row: Collective) -> float:
    """Return the time in a ring. One that leaves a node can use all of its links, unless each GPU has its own ring."""
    machine, size = setup.machine, row.bytes or 0
    if row.kind == "all-reduce":
        members = machine.world_size // setup.shards
        return 2 * (members - 1) * (size / members / NETWORK_SPEED + _HOP_SECONDS)
    members = setup.shards
    speed = NVLINK_SPEED if members <= machine.ranks_per_node else NETWORK_SPEED * machine.ranks_per_node
    return (members - 1) * (size / members / min(speed, NVLINK_SPEED) + _HOP_SECONDS)


def _host_bytes(setup: Setup, plan: Plan, work: _Pass) -> float:
    """Return the bytes that a pass copies from the host. Adam's moments go back while others come."""
    sizes = setup.sizes[work.role]
    if work.learns and plan.optimizer_state == "host":
        return sizes.trainable.total / setup.shards * (8 if setup.config.optim.state == "float32" else 2)
    if work.role in setup.frozen_models and plan.frozen_models == "host":
        return sizes.sharded.total / setup.shards * plan.torch_dtype.itemsize
    return 0
