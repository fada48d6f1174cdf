"""Whole steps as rank 0 of a simulated world of 8: what is sent, how often, and from which device."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from minirl import launch
from minirl import recipe as recipes
from minirl.engine import sharded
from minirl.engine.ranks import Ranks
from minirl.sampler.scheduler import Scheduler
from tests import tiny

WORLD, STEPS = 8, 2


class Alone(Ranks):
    def all_gather(self, value):
        return [value]

    def exchange(self, episodes):
        return episodes


class Wire(TorchDispatchMode):
    """Sees each collective, and fills its output as if all ranks held what this one does."""

    def __init__(self):
        super().__init__()
        self.sent, self.devices = [], set()

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or blocks would run uncompiled under this mode

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = function(*args, **kwargs or {})
        if "c10d" in function.namespace:
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            self.devices |= {tensor.device.type for tensor in tensors}
            self.sent.append(kind := function.__name__.split(".")[0].strip("_").removesuffix("_base"))
            output, source = tensors
            output.copy_(torch.cat([source] * WORLD) if kind == "allgather" else source[: len(output)])
        return result


@pytest.fixture
def ranks(device):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=WORLD)
    yield Alone(0, list(range(WORLD)), device)
    dist.destroy_process_group()


@pytest.mark.parametrize("gather", ["update", "block"])
@pytest.mark.parametrize("reduce", ["update", "micro_batch"])
def test_collectives_are_as_scheduled(ranks, recipe, folder, monkeypatch, gather, reduce):
    wire, micro_batches, balance, generate = Wire(), [], sharded.balance, Scheduler.generate

    def counting_balance(sequences, rows, world_size, budget, *rest):
        shares = balance(sequences, rows, world_size, 30, *rest)  # so it learns from what it has scored itself
        micro_batches.append(len(shares[0]))
        return shares

    def silent_generate(self, *arguments):
        before = len(wire.sent)
        yield from generate(self, *arguments)
        assert len(wire.sent) == before

    monkeypatch.setattr(sharded, "balance", counting_balance)
    monkeypatch.setattr(Scheduler, "generate", silent_generate)
    flags = f"""{recipe} --run.dir {recipe.parent}/run --run.steps {STEPS} --data.eval --loss.kl-coef 0.1
        --run.keep-checkpoints 0 --rollout.prompts-per-step 64
        --system.activation-checkpointing 1
        --system.gather {gather} --system.reduce {reduce}"""
    with wire:
        launch.run_loop(recipes.parse(flags.split()), ranks)

    blocks, passes = tiny.model_config_of(folder).num_layers, sum(micro_batches[::2])
    assert micro_batches[::2] == micro_batches[1::2]  # the reference's, and the update's
    units = blocks + 1
    for_sampler, for_export = (STEPS + 1) * units, len(tiny.weights_of(folder))
    for_policy_and_reference = 2 * STEPS * units if gather == "update" else 2 * STEPS + 3 * passes * blocks
    assert min(micro_batches) > 1
    assert Counter(wire.sent) == {
        "allgather": for_sampler + for_policy_and_reference + for_export,
        "reduce_scatter": units * (STEPS if reduce == "update" else passes),
    }
    assert wire.devices == {ranks.device.type}
    for line in tiny.Run(recipe.parent / "run").steps:
        assert line["grad_norm"] > 0
        assert line["logprob_gap"] < {"cpu": 1e-5, "cuda": 5e-2}[ranks.device.type]
