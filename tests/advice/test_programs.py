"""The advice to a Python program."""

import dataclasses
import json
import re
import threading
from unittest import mock

import pytest
import torch

import minirl
from minirl.utils.errors import UserError
from minirl.utils.python_objects import PythonObject
from tests import tiny


def test_the_advice_to_a_program_works(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    short = {"run.dir": tmp_path / "run", "run.steps": 1, "rollout.max_new_tokens": 2}
    with pytest.raises(UserError, match=re.escape('minirl.configure(settings={"algorithm": "ppo"})')):
        minirl.train(dataclasses.replace(minirl.configure(recipe, short), algorithm="ppo"))
    minirl.train(minirl.configure(recipe, short | {"algorithm": "ppo"}))
    assert "critic_grad_norm" in tiny.Run(tmp_path / "run").steps[0]

    def sample(prompts, limit):
        return minirl.Sampler(minirl.configure(recipe, {"data.max_prompt_tokens": limit}), device="cpu").sample(prompts)

    with pytest.raises(UserError, match="Put this one in a list"):
        sample("w9 w9", 6)
    with pytest.raises(UserError, match=r"prompts\[0\] .* Make the sampler with a higher one"):
        sample(["w9 w9"], 5)
    assert len(sample(["w9 w9"], 6)) == 3


def test_the_advice_of_a_sampler_and_of_a_model_works(recipe, folder, tmp_path):
    def sample(planned):
        config = minirl.configure(
            recipe, {"rollout.max_new_tokens": planned, "rollout.prompts_per_step": 1, "data.eval": ()}
        )
        return minirl.Sampler(config, device="cpu").sample(["w10"], max_new_tokens=5000)

    with pytest.raises(UserError, match=re.escape("Make the sampler from a config with this rollout.max_new_tokens")):
        sample(4)
    assert all(episode.finish for episode in sample(5000))

    model = minirl.Model(folder, device="cpu")
    with pytest.raises(UserError, match="Give another path"):
        model.save(folder)
    model.save(tmp_path / "another")
    assert (tmp_path / "another/config.json").exists()


def test_the_advice_on_a_program_s_own_objects_works(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    rows = [json.loads(line) for line in (recipe.parent / "train.jsonl").read_text().splitlines()]
    config = minirl.configure(recipe, {"run.dir": tmp_path / "run", "run.steps": 1})

    lock = threading.Lock()
    with pytest.raises(UserError, match=re.escape("give it as file.py:name")):
        minirl.train(config, rewards=lambda completion: lock.locked(), rows=rows)
    (tmp_path / "r.py").write_text("import threading\nlock = threading.Lock()\nr = lambda completion: lock.locked()")
    reward = f"{tmp_path}/r.py:r"

    with mock.patch("minirl.data.python_rows.MAX_PYTHON_ROWS", len(rows) - 1):
        with pytest.raises(UserError, match="Write them to a file"):
            minirl.train(config, rewards=reward, rows=rows)
        minirl.train(minirl.configure(recipe, {"run.dir": tmp_path / "from-file", "run.steps": 1}), rewards=reward)
    assert len(tiny.Run(tmp_path / "from-file").steps) == 1

    minirl.train(config, rewards=reward, rows=rows)
    longer = minirl.configure(tmp_path / "run/config.toml", {"run.steps": 2})
    with pytest.raises(UserError, match="Give it again, or give a file"):
        minirl.train(longer)
    minirl.train(longer, rows=rows)
    minirl.train(minirl.configure(tmp_path / "run/config.toml", {"run.steps": 3}), rows=recipe.parent / "train.jsonl")
    assert len(tiny.Run(tmp_path / "run").steps) == 3


def test_a_function_that_makes_its_own_lock_can_be_sent():
    lock = threading.Lock()
    with pytest.raises(UserError, match="Let it make that object itself"):
        PythonObject.of(lambda: lock.locked()).pickled("reward.functions")
    entry = PythonObject.of(lambda: threading.Lock().locked())
    assert PythonObject.unpickled(entry, entry.pickled("reward.functions")).value() is False
