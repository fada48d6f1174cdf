"""Resumed = unbroken, on one rank."""

import gc
import itertools
import json
import os
import shutil
import signal
import threading
import time

import pytest
import torch

from minirl.checkpoint import tensor_files
from minirl.checkpoint.files import CheckpointFolder, Manifest
from minirl.cli import main
from minirl.engine import learner
from minirl.engine.optimizer import Optimizer
from minirl.sampler.runner import Runner
from minirl.sampler.scheduler import Scheduler
from minirl.utils.errors import SharedError
from minirl.watchdog.progress import progress
from tests import plain, tiny
from tests.jobs import wait_until

FLAGS = ["--loss.kl-coef", "0.1", "--run.steps", "4", "--run.eval-every", "2", "--system.micro-batch-tokens", "40"]
FLAGS += ["--rollout.prompts-per-step", "2", "--rollout.max-new-tokens", "6"]
LONGER = "--rollout.prompts-per-step 4 --rollout.max-new-tokens 20"  # so that some groups end before others


def steps_saved(run):
    return CheckpointFolder(run.path / "checkpoints").steps()


@pytest.fixture
def stopped(train, monkeypatch, tmp_path):
    """Runs until a SIGTERM, sent when `method` is first called in that phase and step."""

    def run(owner, method, phase, step, *flags, **options):
        original = getattr(owner, method)

        def signalling(*arguments):
            if (progress.phase, progress.step) == (phase, step):
                os.kill(os.getpid(), signal.SIGTERM)
            return original(*arguments)

        with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"^143$"):
            patch.setattr(owner, method, signalling)
            train(*FLAGS, *flags, **options)
        return tiny.Run(tmp_path / "run")

    return run


@pytest.mark.parametrize(
    ("owner", "method", "phase", "step", "saved"),
    [
        (Runner, "decode", "evaluation", 0, 0),
        (Runner, "decode", "rollout", 1, 0),
        (Runner, "decode", "rollout", 3, 2),
        (Runner, "decode", "evaluation", 2, 2),
        (Runner, "decode", "evaluation", 4, 4),
        (learner.ShardedModel, "run", "reference", 2, 1),
        (learner.ShardedModel, "run", "update", 3, 2),
        (Optimizer, "step", "update", 3, 3),
    ],
)
def test_stopped_and_resumed_equals_unbroken(stopped, train, unbroken, folder, owner, method, phase, step, saved):
    run = stopped(owner, method, phase, step)
    assert steps_saved(run) == ([saved, 2] if saved > 2 else [saved])  # an evaluation saves one too
    assert Manifest.read(CheckpointFolder(run.path / "checkpoints").of(saved)).counters["updates"] == saved
    train(*FLAGS).assert_same(unbroken(*FLAGS), folder, exactly=True)


PPO = """--algorithm ppo --critic.lr 1e-3 --critic.solo-steps 1 --optim.ppo-epochs 2 --optim.schedule cosine
    --loss.kl-target 0.01 --loss.kl-horizon 12"""


@pytest.mark.parametrize(
    ("flags", "phase", "saved"),
    [
        (PPO, "critic", 2),
        (PPO, "critic_update", 3),  # the policy has changed by then, so the step is finished first
        ("--algorithm dapo --reward.functions {here}/reward.py:by_row", "update", 2),
        (f"{LONGER} --rollout.extra-groups 6", "update", 2),
        ("--rollout.extra-groups auto --rollout.extra-rounds 1", "update", 2),
        (f"{PPO} --rollout.max-new-tokens 20 --rollout.extra-groups 3 --rollout.extra-rounds 1", "critic_update", 3),
        (f"{tiny.supervised('sft', '{here}')} --optim.schedule linear", "update", 2),
        (f"{tiny.supervised('reward_model', '{here}')} --optim.warmup-steps 3", "update", 2),
    ],
)
def test_the_other_algorithms_resume_to_the_bit(stopped, train, folder, tmp_path, flags, phase, saved):
    flags = [*flags.format(here=tmp_path).split(), "--system.micro-batch-tokens", 20]
    assert steps_saved(stopped(learner.ShardedModel, "run", phase, 3, *flags))[0] == saved
    resumed, unbroken = train(*FLAGS, *flags), train(*FLAGS, *flags, name="unbroken")
    resumed.assert_same(unbroken, folder, exactly=True)
    if "ppo" in flags:
        assert torch.equal(resumed.critic_change_from(folder), unbroken.critic_change_from(folder))


def test_an_error_between_a_steps_updates_saves_no_half_step(train, tmp_path, monkeypatch):
    step, calls = Optimizer.step, itertools.count(1)

    def failing(*arguments):
        if next(calls) == 4:
            raise SharedError("planted")
        return step(*arguments)

    monkeypatch.setattr(Optimizer, "step", failing)
    with pytest.raises(SystemExit, match=r"^1$"):
        train("--optim.ppo-epochs", 2)
    assert steps_saved(tiny.Run(tmp_path / "run")) == []


@pytest.mark.gpu
def test_stop_and_resume_with_cuda_graphs(stopped, train, folder, monkeypatch):
    torch.compiler.reset()
    flags = *LONGER.split(), "--run.export-dtype", "float32", "--run.save-every", 1
    before = stopped(Runner, "decode", "rollout", 3, *flags, device="cuda")
    assert steps_saved(before) == [2, 1]
    graphs, load = [], Scheduler.load
    monkeypatch.setattr(Scheduler, "load", lambda self, w: graphs.append(len(self._runner._graphs)) or load(self, w))
    run = train(*FLAGS, *flags, device="cuda")
    assert min(graphs) > 0
    assert run.samples[: len(before.samples)] == before.samples
    assert [line["step"] for line in run.metrics] == [0, 1, 2, 3, 4]
    run.assert_follows(plain.replay(run, folder), folder, "cuda")


def test_a_stop_during_evaluation_does_not_lose_that_steps_evaluation(stopped, train):
    stopped(Runner, "decode", "evaluation", 2, "--run.keep-best", 2)
    run = train(*FLAGS, "--run.keep-best", 2, "--run.keep-checkpoints", 1)
    assert sorted(CheckpointFolder(run.path / "checkpoints").best_first()) == [2, 4]


def test_more_steps_go_on_from_the_end_and_keep_the_earlier_model(train, unbroken, folder):
    earlier = (train(*FLAGS, "--run.steps", 2).path / "model" / "model.safetensors").read_bytes()
    run = train(*FLAGS, "--system.gather", "block")
    run.assert_same(unbroken(*FLAGS), folder, exactly=True)
    assert (run.path / "model-step-2" / "model.safetensors").read_bytes() == earlier


def test_a_run_whose_rewards_break_down_saves_first(train, tmp_path, monkeypatch):
    generate = Scheduler.generate
    (tmp_path / "reward.py").write_text("def even(completion, completion_ids): return 1 / completion_ids[0]")

    def zero_from_step_3(self, *arguments):
        for episode in generate(self, *arguments):
            episode.completion_ids[0] = 0 if progress.step == 3 else episode.completion_ids[0] or 1
            yield episode

    monkeypatch.setattr(Scheduler, "generate", zero_from_step_3)
    with pytest.raises(SystemExit, match=r"^1$"):
        train()
    assert steps_saved(tiny.Run(tmp_path / "run")) == [2]


def test_a_slow_save_holds_the_state_of_its_own_step(train, folder, tmp_path, monkeypatch):
    copy, write = tensor_files.copy_to_host, tensor_files.write
    steps_when_written = []

    def late_copy(*arguments):
        time.sleep(0.5)
        return copy(*arguments)

    def late_write(*arguments):
        wait_until(lambda: progress.step == 4)  # training goes on meanwhile
        steps_when_written.append(progress.saving)
        return write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "copy_to_host", late_copy)
        patch.setattr(tensor_files, "write", late_write)
        run = train(*FLAGS, "--run.save-every", 2)
    assert steps_when_written == [2, 4]
    main(["export", str(run.path), "--step", "2"])
    expected = tiny.weights_of(train(*FLAGS, "--run.steps", 2, name="shorter").path / "model")
    torch.testing.assert_close(tiny.weights_of(run.path / "model-step-2"), expected, rtol=0, atol=0)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    # The middle of a manifest can be the last digit of a timing, which reads as the same float either way.
    content[content.index(b"step") if path.suffix == ".json" else len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove, lambda path: os.truncate(path, 10)])
@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "manifest.json"])
def test_a_damaged_checkpoint_is_passed_over_aloud(train, unbroken, folder, tmp_path, capsys, damage, name):
    flags = *FLAGS, "--run.save-every", 1, "--run.keep-checkpoints", 3
    run = tiny.Run(shutil.copytree(unbroken(*flags).path, tmp_path / "run"))
    for later in ("model", "checkpoints/step-000004"):
        shutil.rmtree(run.path / later)
    damage(run.path / "checkpoints" / "step-000003" / name)
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    resumed = train(*flags)
    assert f"step-000003/{name}" in (said := capsys.readouterr().out)
    assert "falling back to the checkpoint of step 2" in said
    assert (run.path / "checkpoints" / "step-000003.damaged").exists()
    resumed.assert_same(unbroken(*flags), folder, exactly=True)


def test_a_checkpoint_that_cannot_be_used_is_never_started_over(train, edit_json, capsys):
    checkpoint = train().path / "checkpoints" / "step-000003"
    assert json.loads((checkpoint / "manifest.json").read_text())["format"] == 2
    flip_a_bit(checkpoint / "__0_0.distcp")
    for version, message in [(2, "Every checkpoint is damaged"), (3, "has format 3")]:
        edit_json(checkpoint / "manifest.json", format=version)
        with pytest.raises(SystemExit, match=r"^1$"):
            train("--run.steps", 4)
        assert message in capsys.readouterr().err
        assert checkpoint.exists()
    assert len(train("--run.steps", 1, name="another").steps) == 1


def test_the_last_and_the_best_are_kept(train):
    flags = "--run.steps 8 --run.eval-every 1 --run.keep-checkpoints 1 --run.keep-best 2 --optim.lr 1e-9"
    run = train(*flags.split())
    best = [line["step"] for line in sorted(run.steps, key=lambda line: (-line["eval_reward"], -line["step"]))[:2]]
    assert best != [8, 7]
    assert set(steps_saved(run)) == {8, *best}
    main(["export", str(run.path), "--step", "best"])
    assert (run.path / f"model-step-{best[0]}").exists()
    assert not (train("--run.keep-checkpoints", 0, name="none").path / "checkpoints").exists()


def test_the_line_of_the_resumed_step_says_so(train, capsys):
    train("--run.steps", 1)
    train("--run.steps", 2)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith(("step 1/", "step 2/"))]
    assert [line.endswith("(from the checkpoint)") for line in lines] == [False, True, False]


def test_a_checkpoint_exports_as_the_run_does_without_its_source(train, tmp_path, capsys):
    source = tiny.write_model(tmp_path / "source", "qwen3", tie_word_embeddings=True)
    run = train("--model.path", source)
    shutil.rmtree(source)
    main(["export", str(run.path), "--output", str(tmp_path / "new" / "out")])
    files = [
        {file.name: file.read_bytes() for file in path.iterdir()} for path in (tmp_path / "new/out", run.path / "model")
    ]
    assert files[0] == files[1]
    main(["export", str(run.path), "--dtype", "bfloat16"])
    assert json.loads((run.path / "model-step-3" / "config.json").read_text())["dtype"] == "bfloat16"
    masters = tiny.weights_of(run.path / "model")
    dithered = {name: tiny.dithered(master, name, torch.bfloat16) for name, master in masters.items()}
    torch.testing.assert_close(tiny.weights_of(run.path / "model-step-3"), dithered, rtol=0, atol=0)
    shutil.rmtree(run.path / "model-step-3")

    flip_a_bit(run.path / "checkpoints" / "step-000003" / "__0_0.distcp")
    for arguments, message in [
        ([run.path, "--output", tmp_path / "new"], "already exists"),
        ([run.path, "--step", 1], "Its steps are [3]"),
        ([tmp_path], "no checkpoint"),
        ([run.path], "does not match its checksum"),
    ]:
        with pytest.raises(SystemExit, match=r"^1$"):
            main(["export", *map(str, arguments)])
        assert message in capsys.readouterr().err


def test_an_older_checkpoint_that_cannot_be_read_stops_a_resume_before_anything_changes(train, tmp_path, capsys):
    run = train("--run.steps", 2, "--run.save-every", 1)
    older = run.path / "checkpoints" / "step-000001"
    older.rename(tmp_path / "away")
    older.symlink_to(tmp_path / "unmounted")
    with pytest.raises(SystemExit, match=r"^1$"):
        train("--run.steps", 3)
    assert "step-000001" in capsys.readouterr().err
    assert (run.path / "model").exists() and tiny.Run(run.path).metrics == run.metrics


def test_a_run_that_refuses_long_prompts_may_drop_them_on_a_resume(train):
    train("--run.steps", 1, "--data.long-prompts", "refuse")
    assert len(train("--run.steps", 2, "--data.long-prompts", "drop").steps) == 2


def test_a_runs_saves_share_one_thread_which_ends_with_it(train, monkeypatch):
    threads, write = [], tensor_files.write

    def noting(*arguments):
        threads.append(threading.current_thread())
        return write(*arguments)

    monkeypatch.setattr(tensor_files, "write", noting)
    train(*FLAGS, "--run.save-every", 2, "--data.eval")
    first, second = threads
    assert first is second
    gc.collect()
    wait_until(lambda: not first.is_alive(), seconds=10)
