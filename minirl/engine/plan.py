"""Chooses the `system` settings that were left automatic, by rules of thumb.

The choice is a function of the settings, the model's shape and the least free memory of any rank,
so all ranks make the same one. It does not promise that the run fits.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from minirl.config import Config, Gather, Reduce, Sharding
from minirl.errors import UserError
from minirl.model.architecture import Architecture
from minirl.model.head import CHUNK_TOKENS
from minirl.model.transformer import LanguageModel

_USABLE = 0.9  # of free memory; the rest is for NCCL and fragmentation
_MOST_MICRO_BATCH_TOKENS = {"cuda": 16384, "cpu": 2048}  # beyond these, larger is no faster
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
    shape: Architecture,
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

    size, references = dtype.itemsize, int(config.loss.kl_coef > 0)
    parameters = sum(weight.numel() for weight in LanguageModel.on_meta(shape).parameters())
    spare = _USABLE * free_bytes
    spare -= parameters * ((16 + size * references) / shards + size)  # shards with Adam's state; the sampler's copy
    spare -= shape.vocabulary * (CHUNK_TOKENS[device_type] * 8 + shape.width * 12)  # the head's buffers

    decode_batch = choose("decode_batch", min(math.ceil(episodes / ranks), _MOST_DECODE_BATCH[device_type]))
    slot_bytes = 2 * shape.blocks * shape.kv_heads * shape.head_width * size
    kv_pool_tokens = choose("kv_pool_tokens", max(longest, min(decode_batch * longest, int(spare / 2 / slot_bytes))))
    if kv_pool_tokens < longest:
        raise UserError(
            f"system.kv_pool_tokens is {kv_pool_tokens}, but the longest prompt and "
            f"rollout.max_new_tokens need {longest}."
        )
    spare -= kv_pool_tokens * slot_bytes

    gather = choose("gather", "update" if parameters * size < spare / 3 else "block")
    spare -= parameters * size * (gather == "update")
    reduce = choose("reduce", "update" if parameters * 4 < spare / 3 else "micro_batch")
    spare -= parameters * 4 * (reduce == "update")

    block_bytes = size * (8 * shape.width + 4 * shape.mlp_width)  # what a block keeps for a token's backward pass
    needed = max(longest, choose("micro_batch_tokens", 1024))
    checkpointed = choose("activation_checkpointing", 0 if needed * shape.blocks * block_bytes < spare else "all")
    checkpointed = shape.blocks if checkpointed == "all" else min(checkpointed, shape.blocks)
    token_bytes = (shape.blocks - checkpointed + 2) * block_bytes + checkpointed * shape.width * size
    fitting = max(1024, int(spare / token_bytes) // 1024 * 1024)
    micro_batch_tokens = choose("micro_batch_tokens", min(fitting, _MOST_MICRO_BATCH_TOKENS[device_type]))
    return Plan(config.system.sharding, gather, reduce, micro_batch_tokens, checkpointed, decode_batch, kv_pool_tokens)
