"""Chooses the `system` settings that were left automatic, by rules of thumb.

The choice is a function of the settings, the models' shapes and the least free memory of any rank,
so all ranks make the same one. It does not promise that the run fits.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from minirl.algorithms import UPDATE_PHASES, Role, is_supervised
from minirl.config import Config, Gather, Reduce, Sharding
from minirl.errors import UserError
from minirl.model.architecture import Architecture
from minirl.model.head import CHUNK_TOKENS
from minirl.model.transformer import on_meta

_USABLE = 0.9  # of free memory; the rest is for NCCL and fragmentation
_MOST_MICRO_BATCH_TOKENS = {"cuda": 16384, "cpu": 2048}  # beyond these, larger is no faster
_LEAST_MICRO_BATCH_TOKENS = {"cuda": 4096, "cpu": 1024}  # below these, checkpointing to get larger ones is faster
_POOL_SHARE = 0.5  # of what the models leave
_MOST_DECODE_BATCH = {"cuda": 512, "cpu": 64}


@dataclass(frozen=True)
class Plan:
    """The settings in `SystemConfig` that decide memory and traffic, each with a definite value."""

    sharding: Sharding
    gather: Gather
    reduce: Reduce
    micro_batch_tokens: int
    activation_checkpointing: int
    decode_batch: int
    kv_pool_tokens: int


def make_plan(
    config: Config,
    shapes: dict[Role, Architecture],
    *,
    longest: int,
    episodes: int,
    ranks: int,
    shards: int,
    free_bytes: int,
    device_type: str,
    dtype: torch.dtype,
) -> Plan:
    """For rollouts of up to `episodes` episodes over all ranks, each of up to `longest` tokens."""

    def choose(name: str, automatic: Any) -> Any:
        given = getattr(config.system, name)
        return automatic if given == "auto" else given

    size, policy, samples = dtype.itemsize, shapes["policy"], not is_supervised(config)
    parameters = {role: sum(weight.numel() for weight in on_meta(shape).parameters()) for role, shape in shapes.items()}
    learners = [role for role in shapes if role in UPDATE_PHASES]
    largest, largest_learner = max(parameters.values()), max(parameters[role] for role in learners)
    # Shards with Adam's state; the gradients of one model at a time; the sampler's copy; the head's buffers.
    spare = (
        _USABLE * free_bytes - sum(n * (12 if role in learners else size) for role, n in parameters.items()) / shards
    )
    spare -= largest_learner * 4 / shards + parameters["policy"] * size * samples
    spare -= policy.vocabulary * (CHUNK_TOKENS[device_type] * 8 + policy.width * 12)

    decode_batch = kv_pool_tokens = 1
    if samples:
        decode_batch = choose("decode_batch", min(math.ceil(episodes / ranks), _MOST_DECODE_BATCH[device_type]))
        slot_bytes = 2 * policy.blocks * policy.kv_heads * policy.head_width * size
        roomy = min(decode_batch * longest, int(spare * _POOL_SHARE / slot_bytes))
        if (kv_pool_tokens := choose("kv_pool_tokens", max(longest, roomy))) < longest:
            raise UserError(
                f"system.kv_pool_tokens is {kv_pool_tokens}, but the longest prompt and "
                f"rollout.max_new_tokens need {longest}."
            )
        spare -= kv_pool_tokens * slot_bytes

    gather = choose("gather", "update" if largest * size < spare / 3 else "block")
    spare -= largest * size * (gather == "update")
    reduce = choose("reduce", "update" if largest_learner * 4 < spare / 3 else "micro_batch")
    spare -= largest_learner * 4 * (reduce == "update")

    def token_bytes(checkpointed: int) -> int:
        """What the backward pass keeps for a token."""
        return size * max(
            (max(shape.blocks - checkpointed, 0) + 2) * (8 * shape.width + 4 * shape.mlp_width)
            + min(checkpointed, shape.blocks) * shape.width
            for shape in (shapes[role] for role in learners)
        )

    blocks = max(shapes[role].blocks for role in learners)
    needed = max(longest, choose("micro_batch_tokens", _LEAST_MICRO_BATCH_TOKENS[device_type]))
    checkpointed = choose("activation_checkpointing", 0 if needed * token_bytes(0) < spare else "all")
    checkpointed = blocks if checkpointed == "all" else min(checkpointed, blocks)
    fitting = max(1024, int(spare / token_bytes(checkpointed)) // 1024 * 1024)
    micro_batch_tokens = choose("micro_batch_tokens", min(fitting, _MOST_MICRO_BATCH_TOKENS[device_type]))
    return Plan(config.system.sharding, gather, reduce, micro_batch_tokens, checkpointed, decode_batch, kv_pool_tokens)
