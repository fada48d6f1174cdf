"""A mistake gets one message, before any weights load, and loses nothing."""

import shutil
import subprocess
import sys

import pytest

from minirl.model.folder import Weights
from minirl.report.run_folder import RunFolder
from tests import tiny
from tests.jobs import torchrun


@pytest.fixture
def refusal(train, monkeypatch, capsys):
    def refusal(*flags):
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):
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
        ("--data.eval reward.py", "reward.py, line 2: not valid JSON"),
        ("--data.max-prompt-tokens 2", "Every prompt"),
        ("--model.path ./absent", "absent is not a folder"),
        ("--model.path .", "config.json: No such file"),
        ("--reward.functions absent.py:f", "no file"),
        ("--reward.functions reward.py:evn", "Did you mean even"),
        ("--reward.functions even", "file.py:name"),
        ("--system.kv-pool-tokens 5", "system.kv_pool_tokens is 5"),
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
        ({"use_sliding_window": True, "sliding_window": 30}, "sliding_window of 30"),
        ({"model_type": "mistral", "sliding_window": 30}, "sliding_window of 30"),
        ({"vocab_size": 20}, "vocab_size is 20"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
    ],
)
def test_an_unsuitable_model(refusal, folder, tmp_path, edit_json, change, cause):
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit_json(copy / "config.json", **change)
    assert cause in refusal("--model.path", copy)


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file() and file.name != ".lock"}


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

    assert_refused("optim.lr: 0.001 and 0.5\n  run.seed: 0 and 1\n", "--optim.lr", 0.5, "--run.seed", 1)
    assert_refused("has already done 3", "--run.steps", 2)
    with RunFolder(path).lock():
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
