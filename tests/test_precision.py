"""Whole runs in 16 bits: small updates count, and the dither is in the arithmetic and not in the state."""

import pytest
import torch
from safetensors.torch import load_file

import minirl
from minirl.cli import main
from minirl.engine.sharded import ShardedModel
from minirl.sampler.scheduler import Scheduler
from tests import tiny

BF16 = "--system.dtype", "bfloat16"
# bf16's values are about 5e-4 apart around these weights, so rounding to the nearest would hide nearly all of this.
SMALL = "--optim.lr", 1e-5, "--critic.lr", 1e-5


def exported(path):
    return load_file(path / "model.safetensors")


def assert_equal(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("algorithm", "role"), [("grpo", "policy"), ("ppo", "critic"), ("sft", "policy")])
def test_the_weights_that_compute_follow_a_small_update(train, device, tmp_path, monkeypatch, algorithm, role):
    name, seen, run = "model.layers.1.mlp.down_proj.weight", [], ShardedModel.run

    def watched(self, batch):
        outputs = run(self, batch)
        if self.role == role:
            master = self.trainable_parameters()[name]
            seen.append(
                [x.detach().float().cpu().clone() for x in (master.to_local(), self.module.get_parameter(name))]
            )
        return outputs

    monkeypatch.setattr(ShardedModel, "run", watched)
    flags = tiny.supervised("sft", tmp_path).split() if algorithm == "sft" else ["--algorithm", algorithm]
    train(*flags, *BF16, *SMALL, "--system.gather", "update", device=device)
    (stored, first), (master, last) = seen[0], seen[-1]
    assert_equal(first, stored)
    assert_equal(last, tiny.dithered(master, name, torch.bfloat16).float())
    update = master - stored
    assert ((last - stored) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_export_is_the_policy_that_was_sampled(train, folder, device, monkeypatch, dtype):
    sampled, load = [], Scheduler.load

    def watched(self, weights):
        load(self, weights)
        sampled.append({name: weight.cpu().clone() for name, weight in self._runner._model.module.named_parameters()})

    monkeypatch.setattr(Scheduler, "load", watched)
    run = train("--system.dtype", dtype, *SMALL, device=device)
    main(["export", str(run.path), "--output", str(run.path / "again")])
    main(["export", str(run.path), "--output", str(run.path / "masters"), "--dtype", "float32"])
    assert_equal(exported(run.path / "model"), sampled[-1])
    assert_equal(exported(run.path / "again"), sampled[-1])

    stored, masters = tiny.weights_of(folder), exported(run.path / "masters")
    assert dtype == "float16" or all(torch.equal(sampled[0][name].float(), stored[name]) for name in stored)
    # Adam moves a weight by about the rate in each step. Any dither would be many times that.
    assert 1e-5 < max((masters[name] - stored[name]).abs().max() for name in stored) < 3.1e-5

    settings = {"model.path": run.path / "masters", "system.dtype": dtype, "rollout.max_new_tokens": 8}
    minirl.Sampler(minirl.configure(settings=settings), device=device)
    assert_equal(sampled[-1], exported(run.path / "model"))


def test_the_reference_is_rounded_as_the_policy_is(train):
    """Weights that are stored in fp32 lie between bf16's values."""
    start = train(name="start").path / "model"
    first = train(*BF16, "--model.path", start, "--loss.kl-coef", 0.1, "--run.steps", 1).steps[0]
    assert first["kl"] == 0


def test_a_run_in_bf16_resumes_to_the_bit(train, folder):
    flags = *BF16, *SMALL, "--algorithm", "ppo", "--run.eval-every", 2
    train(*flags, "--run.steps", 2)
    resumed, unbroken = train(*flags), train(*flags, name="unbroken")
    resumed.assert_same(unbroken, folder, exactly=True)
    assert_equal(resumed.critic_change_from(folder), unbroken.critic_change_from(folder))
