"""A mistake gets one message, before any weights load, and loses nothing."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from minirl import cli
from minirl.checkpoint.lease import lease
from minirl.model.weights import Weights
from tests import tiny
from tests.jobs import torchrun


@pytest.fixture
def refusal(train, monkeypatch, capsys):
    def refusal(*flags):
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"^1$"):
            patch.setattr(Weights, "read", lambda *_: pytest.fail("weights were read"))
            train(*flags)
        message = capsys.readouterr().err
        assert message.count("error: ") == 1
        assert "Traceback" not in message
        return message

    return refusal


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--optim.learning-rate 1", "no setting optim.learning_rate"),
        ("--run.steps many", "many"),
        ("--data.train absent.jsonl", "absent.jsonl: No such file"),
        ("--data.eval reward.py", "reward.py is not JSON"),
        (
            "--data.max-prompt-tokens 2",
            "No row of data.train is left: dropped 10 longer than data.max_prompt_tokens = 2",
        ),
        ("--model.path ./absent", "absent is not a folder"),
        ("--model.path .", "config.json: No such file"),
        ("--reward.functions absent.py:f", "no file"),
        ("--reward.functions reward.py:evn", "Did you mean even"),
        ("--reward.functions even", "file.py:name"),
        ("--system.kv-pool-tokens 5", "system.kv_pool_tokens is 5"),
        ("--algorithm rloo --rollout.group-size 1", "rollout.group_size is 1, but must be at least 2"),
        ("--algorithm ppo --rollout.group-size 1 --rollout.extra-rounds 1", "rollout.extra_rounds is 1"),
        ("--algorithm ppo --critic.path reward_model", "unless reward.model is set"),
        ("--algorithm ppo --critic.path ./absent", "critic.path: "),
        ("--algorithm distill", "model.teacher is not set"),
        ("--algorithm ppo --reward.functions", "reward.functions is not set"),
        ("--optim.mini-batches 5", "at most rollout.prompts_per_step = 4"),
        ("--loss.kl-target 0.1", "unless loss.kl_coef"),
        ("--data.eval-fraction 0.1", "0 when data.eval is set"),
        ("--data.eval --data.eval-fraction 0.99", "leaves none of the 10 rows"),
        ("--algorithm sft", "train.jsonl, line 1: sft needs messages"),
        ("--algorithm reward_model", 'train.jsonl, line 1: the row has no "chosen"'),
        ("--run.dir reward.py/run", "Cannot use run.dir"),
    ],
)
def test_bad_input(refusal, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal(*flags.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gemma"}, "'gemma' is not supported"),
        ({"vocab_size": 20}, "vocab_size is 20"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
    ],
)
def test_an_unsuitable_model(refusal, folder, tmp_path, edit_json, change, cause):
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit_json(copy / "config.json", **change)
    assert cause in refusal("--model.path", copy)


@pytest.mark.parametrize(
    ("flags", "written", "cause"),
    [
        ("--reward.model", {}, "reward.model: .* is a language model"),
        ("--reward.model", {"head": "SequenceClassification"}, "has 2 labels.*reward.functions"),
        (
            "--model.path",
            {"head": "SequenceClassification", "num_labels": 1},
            "model.path: .* is a sequence classifier",
        ),
        ("--algorithm distill --model.teacher", {"words": tiny.WORDS[::-1]}, "model.teacher: .* another vocabulary"),
        ("--algorithm distill --model.teacher", {"words": tiny.WORDS[:-1]}, "'w39' is missing there"),
        ("--algorithm distill --model.teacher", {"vocab_size": 30}, "model.teacher: .* vocab_size of 30"),
        ("--algorithm ppo --critic.path", {"words": tiny.WORDS[::-1]}, "another vocabulary.*Set critic.path to policy"),
    ],
)
def test_a_model_that_does_not_suit_its_role(refusal, tmp_path, flags, written, cause):
    assert re.search(cause, refusal(*flags.split(), tiny.write_model(tmp_path / "other", **written)))


def test_settings_that_will_not_do_what_one_might_think_are_pointed_out(train, capsys):
    train("--run.steps", 0, "--algorithm", "gspo", "--loss.clip-low", 0.1, "--critic.lr", 0.5, "--loss.gamma", 0.9)
    said = capsys.readouterr().out
    assert "method  gspo, loss.clip_low = 0.1 (default 0.0003)\n" in said
    assert "no effect on this run: loss.gamma, critic.lr.\n" in said


def contents(path):
    locks = (".lock", ".minirl-lease")  # whoever holds the folder keeps writing these
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file() and file.name not in locks}


def test_a_finished_run_is_left_alone(train, capsys):
    before = contents(train().path)
    assert contents(train().path) == before
    assert "already finished" in capsys.readouterr().out


def test_a_folder_that_is_not_this_runs_is_refused_and_unchanged(train, refusal, tmp_path):
    path = train().path

    def assert_refused(cause, *flags):
        before = contents(path)
        assert cause in refusal(*flags)
        assert contents(path) == before

    assert_refused("loss.kl_coef: 0.0 -> 0.5\n  run.seed: 0 -> 1\n", "--loss.kl-coef", 0.5, "--run.seed", 1)
    assert_refused("has already done 3", "--run.steps", 2)
    with lease(path):
        assert_refused("Another run is using", "--run.steps", 4)
    tiny.write_rows(tmp_path / "train.jsonl", [{"prompt": "w9"}])
    assert_refused("data.train have changed", "--run.steps", 4)
    shutil.rmtree(path / "checkpoints")
    assert_refused("no checkpoint to go on from", "--run.steps", 4)
    (path / "config.toml").write_text("# my own recipe")
    assert_refused("config.toml, which is not a minirl run's")


def test_three_ranks_give_one_message(recipe):
    result = torchrun(3, "train.py", recipe, "--rollout.group-sise", 4)
    assert result.code != 0
    assert result.output.count("Did you mean rollout.group_size?") == 1
    assert "minirl/" not in result.output.replace(str(tiny.ROOT), "")  # torchrun adds a traceback, but none is ours


def test_help_lists_the_settings_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "minirl", "train", "--help"]
    result = subprocess.run(command, cwd=tiny.ROOT, capture_output=True, text=True, check=True)
    assert "--rollout.prompts-per-step" in result.stdout
    assert " torch\n" not in result.stderr
    assert " tyro\n" in result.stderr


@pytest.mark.parametrize("command", ["plan", "preview", "score", "eval", "generate", "plot", "export"])
def test_each_command_has_its_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: minirl {command} ")


def test_a_wrong_step_is_told_the_right_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["export", "run", "--step", "newest"])
    assert "'newest' is not a step's number, last or best" in capsys.readouterr().err


def test_the_flags_of_export_and_plot_may_be_cut_short(monkeypatch):
    calls = []
    monkeypatch.setattr("minirl.cli.export.export_checkpoint", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr("minirl.report.plot.plot", lambda *arguments: calls.append(arguments))
    cli.main(["export", "--s", "3", "run", "--out=here", "--d", "float16"])
    cli.main(["plot", "a", "b", "--o", "c.svg"])
    assert calls == [(Path("run"), 3, Path("here"), "float16", "", False), ([Path("a"), Path("b")], Path("c.svg"))]


@pytest.mark.parametrize("line", ["plan --gpus 0", "plan --gpu-memory-gib nan", "eval --samples 1.5", "plot"])
def test_a_mistake_in_a_commands_own_flags_exits_with_2(line):
    with pytest.raises(SystemExit, match=r"^2$"):
        cli.main(line.split())


def test_the_version_is_the_installed_one(capsys):
    cli.main(["--version"])
    assert capsys.readouterr().out == f"minirl {importlib.metadata.version('minirl')}\n"
