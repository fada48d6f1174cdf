"""The advice on a LoRA run's base, on its checkpoints and on an adapter's files. `tests/test_lora.py` follows more."""

import shutil
from pathlib import Path

import pytest
import torch

from minirl.cli import main
from tests import tiny
from tests.advice.cases import JUDGED, each_change, write
from tests.model.test_families import SETTINGS

# DPO has a reference, and starts no worker.
DPO = f"train --model.path model {tiny.supervised('dpo', '.')} --data.eval --run.steps 1"
LORA = f"{DPO} --lora.path start --run.dir lora"
ANEW = "--run.dir anew"
NO_START = "Give --lora.path '' too, and a --lora.rank for new adapters"
AS_MODEL = [("--run.resume-from", "--model.path"), "--lora.path '' --lora.rank 2"]
WITHOUT_SETTINGS = {"lora/config.toml": None, "lora/checkpoints/step-000001/settings.toml": None}
CONFIG = "start/adapter_config.json"


def branch(of, flags=""):
    return f"{LORA} {ANEW} --run.steps 2 {flags} --run.resume-from {of}/checkpoints/step-000001"


CASES = [
    (branch("whole"), {}, NO_START, [AS_MODEL]),
    (branch("lora", "--algorithm reward_model"), {}, NO_START, [AS_MODEL]),
    (
        branch("lora"),
        WITHOUT_SETTINGS,
        NO_START,
        [AS_MODEL],
    ),
    (f"{LORA} --run.dir whole --run.steps 2", {}, "give another --run.dir", [ANEW]),
    (f"{LORA} --lora.path '' --run.steps 2", {}, "give another --run.dir", [ANEW]),
    *(
        (f"{LORA} {ANEW}", {CONFIG: {key: wrong}}, rule, [{CONFIG: {key: right}}])
        for key, wrong, rule, right in [
            ("r", "2", "must be a positive whole number", 2),
            ("lora_alpha", 0, "must be a positive number", 1),
            ("revision", 1, "must be text", "main"),
        ]
    ),
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, folder):
    """A folder with a finished run on whole weights, an adapter that minirl trained, and a run that went on from it."""
    path = tmp_path_factory.mktemp("trained")
    shutil.copytree(folder, path / "model")
    tiny.write_supervised(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path)
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        main(f"{DPO} --run.dir whole --optim.lr 1e-3".split())
        main(f"{DPO} --run.dir earlier --lora.rank 2".split())
        shutil.copytree("earlier/adapter", "start")
        main(LORA.split())
    return path


@pytest.fixture
def finished(run, trained):
    shutil.copytree(trained, Path.cwd(), dirs_exist_ok=True)


@each_change(CASES)
def test_the_advice_works(finished, follow, line, files, advice, change):
    follow(line, files, advice, change)
    assert tiny.Run(Path("anew")).steps


@pytest.mark.parametrize("more", ["", "--run.steps 2", "--run.seed 1"], ids=["finished", "resumed", "other-settings"])
@pytest.mark.parametrize("other", ["--model.path {other}", "--lora.path lora/adapter"], ids=["base", "start"])
def test_no_branch_is_offered_on_other_weights_under_the_adapters(finished, run, refusal, other, more):
    Path("start/minirl.json").unlink()  # as PEFT's adapters, it then serves on any base
    said = refusal(f"{LORA} {other} {more}")
    assert "give another --run.dir" in said and "--run.resume-from" not in said
    run(f"{LORA} {other} {more} {ANEW}")
    assert tiny.Run(Path("anew")).steps


def test_a_branch_is_offered_for_other_rows(finished, run, refusal):
    write({"reward_model.jsonl": '{"prompt": "w9", "chosen": "w8", "rejected": "w10"}'})
    _, found, flags = refusal(LORA).partition("give another --run.dir and a higher --run.steps, and: ")
    assert found
    run(f"{LORA} {ANEW} --run.steps 2 {flags}")
    assert [line["step"] for line in tiny.Run(Path("anew")).steps] == [2]


def test_a_critics_base_has_to_stay_as_well(run, refusal, other_models):
    line = f"{JUDGED} --algorithm ppo --optim.mini-batches 1 --lora.rank 2 --critic.path critic"
    shutil.copytree(other_models["other"], "critic")
    run(line)
    shutil.move("critic", "moved")
    shutil.copytree("model", "critic")
    assert "--run.resume-from" not in refusal(line)
    line += f" {ANEW} --run.steps 2 --run.resume-from runs/tiny/checkpoints/step-000001"
    assert "Give the first run's as --critic.path" in refusal(line)
    run(f"{line} --critic.path moved")
    assert [line["step"] for line in tiny.Run(Path("anew")).steps] == [2]


@pytest.fixture
def granite(run):
    """Its MLP has other names than the tiny model's. The adapter `of-mlp` is for the tiny model's."""
    tiny.write_model(Path("granite"), "granitemoehybrid", **SETTINGS["granitemoehybrid"])
    tiny.write_adapter(Path("of-mlp"), "model", target_modules=["up_proj"])


PPO = "train tiny.toml --algorithm ppo --run.steps 1 --rollout.max-new-tokens 2 --data.eval --critic.path granite"


@each_change(
    [
        (f"{PPO} --lora.rank 2 --lora.targets up_proj", {}, "v_proj o_proj, or some", [("up_proj", "q_proj")]),
        (f"{PPO} --lora.path of-mlp", {}, "Give --critic.path policy", ["--critic.path policy"]),
        (f"{DPO} --model.path granite --lora.path of-mlp", {}, "Give its base as --model.path", ["--model.path model"]),
    ]
)
def test_the_advice_on_targets_that_a_model_lacks_works(granite, follow, line, files, advice, change):
    assert "The adapter is in" in follow(line, files, advice, change)


def test_an_adapter_that_cannot_be_trained_further_serves_once_it_is_merged(follow):
    tiny.write_adapter(Path("dora"), "model", use_dora=True).merge_and_unload().save_pretrained("merged")
    tiny.tokenizer_of(Path("model").resolve()).save_pretrained("merged")
    printed = follow(f"{DPO} --lora.path dora", {}, "give --lora.path '' too", "--model.path merged --lora.path ''")
    assert "The trained model is in" in printed
