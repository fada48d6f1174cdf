"""The advice on what a machine lacks: memory, GPUs, a compiler, a package, a network or a token."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers

import minirl
from minirl.checkpoint import lease as leases
from minirl.engine.ranks import Ranks
from minirl.model.sources import find_model_configs
from minirl.planner import remedies, search
from minirl.planner.footprint import footprint
from minirl.planner.plan import Machine, Setup
from minirl.report import hub, plans
from minirl.report.loggers import check_loggers
from minirl.report.plot import draw
from minirl.utils.errors import UserError
from minirl.utils.python_objects import PythonObject
from tests import jobs, tiny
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


@pytest.fixture
def api(tmp_path, monkeypatch):
    """The hub's client, mocked, on a machine that has no token."""
    monkeypatch.setattr(hub, "HfApi", mock.create_autospec(huggingface_hub.HfApi))
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    for name in "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN":
        monkeypatch.delenv(name, raising=False)
    return hub.HfApi.return_value


def test_an_upload_goes_on_with_a_token_and_is_tried_again(run, refusal, api, monkeypatch):
    train = f"{TRAIN} --run.hub-repo me/sums"
    api.file_exists.return_value = False
    api.upload_folder.side_effect = [OSError("503"), None]
    assert "set HF_TOKEN" in refusal(train)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert "The same command tries again" in refusal(train)
    run(train)
    assert api.upload_folder.call_count == 2


def setup_of(folder, settings, gpu_gib=80, **traits):
    config = minirl.configure(settings={"model.path": folder} | settings)
    machine = dataclasses.replace(Machine.described(1, 8, gpu_gib, 80), **traits)
    return Setup(config, find_model_configs(config), machine, 8)


def test_an_older_gpu_takes_the_automatic_dtype(folder):
    def plan(dtype):
        return search.make_plan(setup_of(folder, {"system.dtype": dtype}, has_bf16=False, has_flash=False))

    with pytest.raises(UserError, match="Set it to auto"):
        plan("bfloat16")
    assert plan("auto").dtype == "float16"


@pytest.fixture
def qwen(tmp_path):
    """The config of a model of 1.5B parameters."""
    sizes = dict(hidden_size=1536, intermediate_size=8960, num_hidden_layers=28, num_attention_heads=12)
    transformers.Qwen2Config(**sizes, num_key_value_heads=2, tie_word_embeddings=True).save_pretrained(tmp_path)
    return tmp_path


def test_a_lower_memory_limit_makes_a_leaner_plan(qwen):
    roomy = setup_of(qwen, {"algorithm": "sft", "system.memory_limit_gib": 70})
    plan = search.make_plan(roomy)
    assert "A lower --system.memory-limit-gib" in plans.out_of_memory(roomy, plan, torch.device("cpu"))
    peak = footprint(roomy, plan).peak
    tight = setup_of(qwen, {"algorithm": "sft", "system.memory_limit_gib": peak / 2**30 - 1})
    leaner = search.make_plan(tight)
    assert search.fits(tight, leaner) and footprint(tight, leaner).peak < peak


def test_several_changes_or_a_smaller_model_fit_where_no_one_change_does(qwen, folder):
    def verdict(model, settings):
        setup = setup_of(model, settings)
        return plans.whether_it_fits(setup, search.make_plan(setup))

    tight = {"system.memory_limit_gib": 4, "system.micro_batch_tokens": 500_000, "rollout.prompts_per_step": 512}
    assert "Try several in `minirl plan`, or a smaller model" in verdict(qwen, tight)
    several = {"system.memory_limit_gib": 0, "system.micro_batch_tokens": "auto"}
    assert verdict(qwen, tight | several).startswith("It fits") and verdict(folder, tight).startswith("It fits")


COMPILER = '#!/bin/sh\ntest -e "${4#-I}/Python.h"'  # its fourth argument names the folder of headers


@pytest.mark.parametrize(
    ("present", "cc", "advice", "change"),
    [
        (present, cc, advice, change)
        for present, cc, advice, *changes in [
            ("Python.h", "", "Install gcc, or name one in CC", "gcc", "CC=other-cc"),
            ("Python.h gcc", "gone", "CC is gone, which is not found. Name another there", "CC=other-cc"),
            ("gcc", "", "Install them", "Python.h"),
        ]
        for change in [*changes, "portable"]
    ],
)
def test_the_advice_on_a_compiler_works(folder, tmp_path, monkeypatch, present, cc, advice, change):
    def install(*names):
        for name in names:
            (tmp_path / name).write_text(COMPILER)
            (tmp_path / name).chmod(0o755)

    def attention(setting):
        plan = search.make_plan(setup_of(folder, {"system.attention": setting}))
        plan.check_compiler()
        return plan.attention

    install("other-cc", *present.split())
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", cc)
    monkeypatch.setattr("minirl.model.compiling.sysconfig", SimpleNamespace(get_path=lambda *_: tmp_path))
    with pytest.raises(UserError, match=f"{advice}.* Or give --system.attention portable"):
        attention("auto")
    if change == "portable":
        assert attention("portable") == "portable"
        return
    if change.startswith("CC="):
        monkeypatch.setenv(*change.split("="))
    else:
        install(change)
    assert attention("auto") == "flash"


def with_logger(name):
    return lambda _: check_loggers(minirl.configure(settings={"run.loggers": name})) is None


@pytest.mark.parametrize(
    ("package", "work"),
    [
        ("cloudpickle", lambda _: PythonObject.of(len).pickled("reward.functions")),
        ("matplotlib", lambda path: draw([tiny.write_rows(path / "metrics.jsonl", [{"step": 1, "loss": 1}]).parent])),
        ("tensorboard", with_logger("tensorboard")),
        ("wandb", with_logger("wandb")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_package_that_is_named_is_all_that_was_missing(tmp_path, without, package, work):
    with without(package):
        work(tmp_path)
    assert work(tmp_path)


@pytest.mark.parametrize(
    ("private", "settings"),
    [({"me/sums"}, {}), ({"me/new"}, {"run.hub_repo": "me/new"}), (set(), {"run.hub_private": False})],
)
def test_after_a_login_the_advice_on_a_public_repository_works(tmp_path, monkeypatch, api, private, settings):
    def prepare(private=(), settings=()):
        api.model_info.side_effect = lambda name: SimpleNamespace(private=name in private)
        hub.prepare_upload(minirl.configure(settings={"run.hub_repo": "me/sums", **dict(settings)}))

    api.create_repo.side_effect = lambda name, **_: SimpleNamespace(repo_id=name)
    with pytest.raises(UserError, match="Run `hf auth login`"):
        prepare()
    (tmp_path / "token").write_text("made-up")  # as that command does
    with pytest.raises(UserError, match=r"Make it private on the hub, give another --run.hub-repo, .*private false"):
        prepare()
    prepare(private, settings)
    api.auth_check.assert_called_once_with(settings.get("run.hub_repo", "me/sums"), write=True)


def test_nodes_that_share_the_run_folder_go_on(tmp_path, monkeypatch):
    def token_seen_by_rank_1(folder):
        with leases.claim(folder, Ranks(1, [0, 1], torch.device("cpu"))):
            return (folder / ".minirl-token").read_text()

    monkeypatch.setattr(leases, "_VISIBLE_WITHIN_SECONDS", 0.1)
    with leases.claim(tmp_path / "shared", Ranks(0, [0], torch.device("cpu"))):
        token = (tmp_path / "shared/.minirl-token").read_text()
        monkeypatch.setattr(
            Ranks,
            "all_gather",
            lambda self, value: [token if isinstance(value, str) and len(value) == len(token) else value, value],
        )
        with pytest.raises(UserError, match="Put it on a file system that all nodes share"):
            token_seen_by_rank_1(tmp_path / "local")
        assert token_seen_by_rank_1(tmp_path / "shared") == token


def test_ranks_connect_on_an_interface_that_is_there(folder, tmp_path, monkeypatch):
    def job(interface):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface)
        flags = f"--model.path {folder} --algorithm sft --data.train {tmp_path}/a.jsonl --run.dir {tmp_path}/run"
        return jobs.torchrun(2, "-m", "minirl", "train", *flags.split(), "--run.steps", 1)

    tiny.write_rows(tmp_path / "a.jsonl", [SHORT])
    assert "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME" in job("no-such-one").output
    connected = job("lo")
    assert connected.code == 0, connected.output
