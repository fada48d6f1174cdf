import dataclasses

import pytest
import torch

from minirl.config import Config, SystemConfig
from minirl.engine.plan import make_plan
from tests import tiny


@pytest.fixture
def plan(folder):
    sizes = dict(vocabulary=152064, width=3584, mlp_width=18944, blocks=28, heads=28, kv_heads=4, head_width=128)
    qwen_7b = dataclasses.replace(tiny.shape_of(folder), **sizes)

    def plan(gib, **system):
        machine = dict(ranks=8, shards=8, free_bytes=gib * 2**30, device_type="cuda", dtype=torch.bfloat16)
        return make_plan(
            Config(system=SystemConfig(**system)), {"policy": qwen_7b}, longest=5000, episodes=256, **machine
        )

    return plan


def test_less_memory_gives_leaner_choices(plan):
    large, small = plan(400), plan(48)
    assert (large.gather, large.reduce, large.activation_checkpointing) == ("update", "update", 0)
    assert (small.gather, small.reduce, small.activation_checkpointing) == ("block", "micro_batch", 28)
    assert large.kv_pool_tokens == 32 * 5000 > small.kv_pool_tokens >= 5000


def test_settings_that_are_given_stand(plan):
    given = dict(
        sharding="hybrid",
        gather="update",
        reduce="update",
        micro_batch_tokens=77,
        activation_checkpointing=3,
        decode_batch=5,
        kv_pool_tokens=6000,
    )
    assert dataclasses.asdict(plan(48, **given)) == given
