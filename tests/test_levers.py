"""Whole runs with the settings that save memory, and with those for older cards."""

import json
import shutil
import statistics
import tempfile

import pytest
import torch

from minirl import recipe as recipes
from minirl.cli import main
from minirl.engine import optimizer
from minirl.engine.sharded import ShardedModel
from minirl.model.weights import Weights
from minirl.sampler.scheduler import Scheduler
from minirl.utils.private_torch import local
from tests import plain, tiny

PPO = ("--algorithm", "ppo", "--critic.lr", "1e-3", "--run.eval-every", "2", "--system.micro-batch-tokens", "30")
PPO += ("--rollout.prompts-per-step", "2", "--rollout.max-new-tokens", "6")
LEVERS = [
    "--system.activation-checkpointing all",
    "--system.optimizer-state host",
    "--system.frozen-models host",
    "--system.sampler-memory release",
]
EVERY_LEVER = " ".join(LEVERS).split()


@pytest.mark.parametrize("lever", LEVERS)
def test_a_lever_changes_no_bit(train, unbroken, folder, lever):
    train(*PPO, *lever.split()).assert_same(unbroken(*PPO), folder, exactly=True)


def test_a_head_that_keeps_its_logits_changes_only_rounding(train, unbroken, folder, monkeypatch):
    expected = unbroken(*PPO)
    monkeypatch.delattr("minirl.model.head._ChunkedHead.backward")  # so that the other head cannot have learned
    train(*PPO, "--system.head-logits", "keep").assert_same(expected, folder)


@pytest.mark.parametrize("state", ["float32", "8bit"])
def test_a_run_resumes_with_other_levers(train, unbroken, folder, state):
    flags = (*PPO, "--optim.state", state) if state == "8bit" else PPO
    train(*flags, *EVERY_LEVER, "--run.steps", 2, name="there")
    train(*flags, "--run.steps", 2, name="back")
    for run in (train(*flags, name="there"), train(*flags, *EVERY_LEVER, name="back")):
        run.assert_same(unbroken(*flags), folder, exactly=True)


def test_each_lever_frees_its_memory_when_it_should(train, monkeypatch):
    models, samplers, held, run, generate = {}, [], set(), ShardedModel.run, Scheduler.generate

    def look(phase):
        runner, frozen = samplers[0]._runner, models["reference"].module.parameters()
        tensors = {
            "sampler": list(runner._model.module.parameters()),
            "pool": runner._cache.layers[0],
            "gradients": [p.grad for p in models["policy"].module.parameters() if p.grad is not None],
            "reference": [] if phase == "reference" else map(local, frozen),  # in its own pass it is gathered
        }
        held.update((phase, name) for name in tensors if any(x.untyped_storage().nbytes() for x in tensors[name]))

    def watched_run(self, batch):
        if "policy" in models:
            look(self.role)
        models[self.role] = self
        return run(self, batch)

    def watched_generate(self, *arguments):
        if samplers:
            look("rollout")
        samplers.append(self)
        return generate(self, *arguments)

    monkeypatch.setattr(ShardedModel, "run", watched_run)
    monkeypatch.setattr(Scheduler, "generate", watched_generate)
    train("--loss.kl-coef", 0.1, "--data.eval", *EVERY_LEVER)
    assert held - {("policy", "gradients")} == {("rollout", "sampler"), ("rollout", "pool")}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [" ".join(LEVERS), "--system.dtype float16", "--system.dtype float16 --system.attention portable"],
    ids=["levers", "fp16", "older"],
)
def test_a_run_on_the_gpu_equals_the_plain_loop_on_transformers(train, folder, flags):
    torch.compiler.reset()
    flags = f"{flags} --loss.kl-coef 0.1 --run.export-dtype float32 --run.save-every 1".split()
    train(*flags, "--run.steps", 2, device="cuda")
    run = train(*flags, device="cuda")
    run.assert_follows(plain.replay(run, folder), folder, "cuda")
    assert max(line["logprob_gap"] for line in run.steps) < 5e-2


def test_8_bit_state_learns_the_toy_task(train, tmp_path):
    flags = f"--reward.functions {tmp_path}/reward.py:even_words --run.steps 20 --rollout.group-size 8 --optim.lr 3e-3"
    run = train(*flags.split(), "--rollout.max-new-tokens", 8, "--optim.state", "8bit")
    assert run.steps[0]["reward"] < 0.5 < 0.85 < statistics.mean(line["reward"] for line in run.steps[-3:])


def test_fp16_finds_its_scale_and_loses_no_update(train, folder, monkeypatch):
    monkeypatch.setitem(optimizer._COUNTERS, "loss_scale", 2**24)
    monkeypatch.setattr(optimizer, "_DOUBLE_SCALE_EVERY", 3)
    flags = "--system.dtype", "float16", "--run.export-dtype", "float32", "--loss.kl-coef", 0.1, "--data.eval"
    train(*flags, "--run.steps", 2)
    run = train(*flags)
    run.assert_follows(plain.replay(run, folder), folder, "cuda")  # to 16 bits
    run.assert_same(train(*flags, name="unbroken"), folder, exactly=True)
    scales = [line["loss_scale"] for line in run.steps]
    assert 1 < scales[0] < 2**24
    assert scales[2] == 2 * scales[1]
    assert run.steps[-1]["skipped_updates"] == 0


def test_fp16_keeps_its_scale_when_the_forward_pass_is_at_fault(train, monkeypatch, capsys):
    run = ShardedModel.run
    monkeypatch.setattr(ShardedModel, "run", lambda *arguments: [run(*arguments)[0] * torch.nan])
    with pytest.raises(SystemExit, match=r"^1$"):
        train("--system.dtype", "float16")
    assert "too large for fp16" in capsys.readouterr().err


def test_a_run_that_cannot_fit_is_refused_before_the_weights_are_read(train, recipe, monkeypatch, capsys):
    monkeypatch.delattr(Weights, "__init__")
    with pytest.raises(SystemExit, match=r"^1$"):
        train("--system.memory-limit-gib", 0.1)
    message = capsys.readouterr().err
    assert "0.1 GiB short" in message
    assert "--system.memory-limit-gib 0\n" in message
    assert not (recipe.parent / "run").exists()


def test_when_memory_runs_out_the_plan_is_shown_beside_the_use(train, monkeypatch, device):
    def too_much(*_):
        if device.type == "cpu":
            raise torch.OutOfMemoryError
        torch.empty(2**31, dtype=torch.uint8, device=device)

    monkeypatch.setattr(ShardedModel, "run", too_much)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        train("--system.memory-limit-gib", 1.5, device=device)
    note = caught.value.__notes__[0]
    assert all(part in note for part in ("\nactivations ", "of 1.5 available", "Actual: memory ran out in update"))


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "sft", "reward_model"])
def test_a_trial_needs_config_json_alone_and_leaves_nothing(folder, tmp_path, monkeypatch, capsys, algorithm):
    bare, scratch, lengths, run = tmp_path / "bare", tmp_path / "scratch", set(), ShardedModel.run
    for path in (bare, scratch):
        path.mkdir()
    shutil.copy(folder / "config.json", bare)

    def measuring(self, batch):
        lengths.update(shared + own + 1 for shared, own_lengths in batch.layout for own in own_lengths if batch.rows)
        return run(self, batch)

    monkeypatch.setattr(ShardedModel, "run", measuring)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(scratch)
    limits = "--data.max-prompt-tokens 9 --rollout.max-new-tokens 21 --data.max-tokens 30 --data.tokens-per-step 90"
    flags = f"--algorithm {algorithm} --model.path {bare} --run.trial-steps 2 --rollout.prompts-per-step 2 {limits}"
    main(["train", *flags.split(), "--reward.workers", "1"])
    assert lengths == {31 if algorithm == "reward_model" else 30}  # a pair has a token to predict that is never read
    assert "step 2/2" in (output := capsys.readouterr().out)
    assert "The trial passed" in output
    assert [path for path in scratch.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("name", ["grpo-long", "grpo-7b", "ppo-reward-model", "sft-fp16", "sft-32gb"])
def test_a_reported_setup_runs_when_shrunk(folder, tmp_path, monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    flags = f"{name} --model.path {folder} --run.dir {tmp_path}/run --run.steps 2 --optim.lr 1e-3"
    if name.startswith("sft"):
        flags += " --data.tokens-per-step 300"
    else:
        flags += " --rollout.max-new-tokens 8 --rollout.prompts-per-step 4 --reward.workers 1"
    if name.startswith("ppo"):
        flags += f" --reward.model {tiny.write_reward_model(tmp_path / 'judge')}"
    main(["train", *flags.split()])
    run = tiny.Run(tmp_path / "run")
    assert [(line["step"], line["skipped_updates"], line.get("reward_failures", 0)) for line in run.steps] == [
        (1, 0, 0),
        (2, 0, 0),
    ]
    assert all(line["peak_gib"] > 0 for line in run.steps)
    assert recipes.read(run.path / "config.toml").optim == recipes.parse(flags.split()).optim
    assert json.loads((run.path / "model/config.json").read_text())["dtype"] == (
        "float16" if "fp16" in name else "float32"
    )
