"""The advice on what a machine lacks: memory, GPUs, a compiler, a package, a network or a token."""

import dataclasses
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest

import minirl
from minirl.model.sources import find_model_configs
from minirl.planner import remedies, search
from minirl.planner.plan import Machine, Setup
from minirl.report import hub
from minirl.utils.errors import UserError
from tests.advice.cases import (
    SHORT,
    TRAIN,
    rows,
    write,
)


def test_a_lower_limit_is_advised_only_if_it_leaves_most_rows(run, refusal, monkeypatch):
    monkeypatch.setattr(search, "fits", lambda setup, plan: setup.longest_row <= 100)
    monkeypatch.setattr(remedies, "fits", search.fits)
    train, long = f"{TRAIN} --data.train a.jsonl", {"prompt": "w9 " * 196}
    write(rows(long, long, SHORT))
    assert "--data.max-prompt-tokens" not in refusal(train)
    write(rows(long, SHORT, SHORT))
    assert "--data.max-prompt-tokens 100\n" in refusal(train)
    run(f"{train} --data.max-prompt-tokens 100")
    assert Path("runs/tiny/model").exists()


def test_an_upload_goes_on_with_a_token_and_is_tried_again(run, refusal, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "HfApi", mock.create_autospec(huggingface_hub.HfApi))
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    for name in "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN":
        monkeypatch.delenv(name, raising=False)
    api, train = hub.HfApi.return_value, f"{TRAIN} --run.hub-repo me/sums"
    api.file_exists.return_value = False
    api.upload_folder.side_effect = [OSError("503"), None]
    assert "set HF_TOKEN" in refusal(train)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert "The same command tries again" in refusal(train)
    run(train)
    assert api.upload_folder.call_count == 2


@pytest.mark.parametrize("compiler", ["no-such-cc", "false"])
def test_the_portable_path_needs_no_compiler(folder, monkeypatch, compiler):
    def check(**settings):
        config = minirl.configure(settings={"model.path": folder} | settings)
        plan = search.make_plan(Setup(config, find_model_configs(config), Machine.described(1, 8, 80, 80), 8))
        plan.check_compiler()
        return plan.attention

    monkeypatch.setenv("CC", compiler)
    with pytest.raises(UserError, match=r"--system\.attention portable"):
        check()
    assert check(**{"system.attention": "portable"}) == "portable"


def test_an_older_gpu_takes_the_automatic_dtype(folder):
    def plan(dtype):
        config = minirl.configure(settings={"model.path": folder, "system.dtype": dtype})
        v100 = dataclasses.replace(Machine.described(1, 8, 32, 80), has_bf16=False, has_flash=False)
        return search.make_plan(Setup(config, find_model_configs(config), v100, 8))

    with pytest.raises(UserError, match="Set it to auto"):
        plan("bfloat16")
    assert plan("auto").dtype == "float16"
