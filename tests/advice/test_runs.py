"""The advice on a run's folder and its checkpoints."""

import math
import re
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import minirl
from minirl.checkpoint.files import FORMAT, Manifest
from minirl.checkpoint.lease import lease
from minirl.cli import main
from minirl.engine.optimizer import Optimizer
from minirl.utils.errors import UserError
from tests import tiny
from tests.advice.cases import SHORT, each_change, write

# DPO has a reference, and starts no worker.
DPO = 'algorithm = "dpo"\nmodel.path = "model"\ndata = {train = "reward_model.jsonl", tokens_per_step = 100}'
RESUME = "train dpo.toml --run.steps 3"
FIRST, LAST = (f"runs/dpo/checkpoints/step-00000{step}" for step in (1, 2))
BRANCH = f"{RESUME} --run.dir branch --run.resume-from {LAST}"
ELSEWHERE = "--run.dir elsewhere"
WITHOUT_WORKERS = "train tiny.toml --reward.functions --reward.model {judge} --rollout.max-new-tokens 2 --data.eval"
ANOTHER_ROW = {"reward_model.jsonl": '{"prompt": "w9", "chosen": "w8", "rejected": "w10"}'}
CASES = [
    (
        "train dpo.toml --optim.lr 0",
        {},
        "To go on with these, raise --run.epochs. To start anew, give another --run.dir",
        ["--run.epochs 2", ELSEWHERE],
    ),
    ("train dpo.toml --run.epochs 0.1", {}, "Raise --run.epochs", ["--run.epochs 2"]),
    (
        "train dpo.toml --run.epochs 1 --run.seed 1 --model.path first/model",  # with another path, none is offered
        {},
        "give another --run.dir and a higher --run.epochs, and: --run.resume-from",
        [f"{ELSEWHERE} --run.epochs 2 --run.resume-from {LAST}"],
    ),
    (
        RESUME,
        ANOTHER_ROW,
        "Put back what it began with, or give the path where that is now. To start anew, give another --run.dir",
        ["--data.train first/reward_model.jsonl", ELSEWHERE],
    ),
    (f"{RESUME} --model.path {{other}}", {}, "Put them back, or give another --run.dir", [ELSEWHERE]),
    (
        BRANCH,
        {f"{LAST}/state.pt": "torn"},
        "Copy it again, or give another checkpoint",
        [(LAST, f"first/{LAST}"), (LAST, FIRST)],
    ),
    (f"{BRANCH} --run.steps 2", {}, "raise --run.steps", ["--run.steps 3"]),
    (BRANCH.replace("--run.steps 3", "--run.epochs 1"), {}, "raise --run.epochs", ["--run.epochs 2"]),
    *(
        (f"{BRANCH} --model.path {{{model}}}", {}, "the first run started from as --model.path", ["--model.path model"])
        for model in ("mistral", "foreign")
    ),
    (
        f"{BRANCH} --model.path {{other}}",
        {},
        "Give those as --model.path. To hold KL against another model, give that as --model.reference",
        ["--model.path model", "--model.reference {other}"],
    ),
    (
        f"{BRANCH} --algorithm reward_model",
        {},
        "give it as --model.path in place of --run.resume-from",
        [("--run.resume-from", "--model.path")],
    ),
    (
        BRANCH.replace(LAST, "runs/dpo/model"),
        {},
        "give it as --model.path in place of --run.resume-from",
        [("--run.resume-from", "--model.path")],
    ),
    (
        BRANCH,
        {"runs/dpo/config.toml": None, f"{LAST}/settings.toml": None},
        "give it as --model.path in place of --run.resume-from",
        [("--run.resume-from", "--model.path")],
    ),
    (BRANCH.replace(LAST, "runs/dpo"), {}, "step-000001, step-000002.", [("runs/dpo", FIRST), ("runs/dpo", LAST)]),
    (BRANCH.replace(LAST, "dpo.toml"), {}, "such as RUN_DIR/checkpoints/", [("from dpo.toml", f"from {LAST}")]),
]


@pytest.fixture(scope="module")
def first(tmp_path_factory, folder):
    """A folder with a run of DPO, which has finished after one epoch of two steps."""
    path = tmp_path_factory.mktemp("first")
    shutil.copytree(folder, path / "model")
    tiny.write_rows(
        path / "reward_model.jsonl", [{"prompt": f"w{n}", "chosen": "w8", "rejected": "w9"} for n in range(10, 24)]
    )
    (path / "dpo.toml").write_text(DPO)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path)
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        main(["train", "dpo.toml", "--run.epochs", "1", "--run.save-every", "1"])
    return path


@pytest.fixture
def finished(run, first):
    """Puts a copy of that run into the current folder, and a link to the original."""
    shutil.copytree(first, Path.cwd(), dirs_exist_ok=True)
    Path("first").symlink_to(first)


@each_change(CASES)
def test_the_advice_works(finished, follow, line, files, advice, change):
    assert "The trained model is in" in follow(line, files, advice, change)


def test_a_run_that_has_finished_goes_on_or_starts_anew(finished, run, capsys):
    run("train dpo.toml")
    assert "To go on, raise --run.epochs. To start anew, give another --run.dir." in capsys.readouterr().out
    run("train dpo.toml --run.epochs 1.5")
    run(f"train dpo.toml --run.epochs 0.5 {ELSEWHERE}")
    assert [len(tiny.Run(Path(name)).steps) for name in ("runs/dpo", "elsewhere")] == [3, 1]


def test_a_checkpoint_that_is_copied_again_serves(finished, first, run, refusal):
    for line, advice in [(BRANCH, "Copy it again"), (f"{RESUME} {ELSEWHERE} --model.path {LAST}", "checkpoint again")]:
        write({f"{LAST}/.metadata": ""})
        assert advice in refusal(line)
        shutil.copytree(first / LAST, LAST, dirs_exist_ok=True)
        run(line)
    assert Path("branch/model").exists() and Path("elsewhere/model").exists()


def test_a_runs_model_and_each_of_its_checkpoints_serve_as_a_model(finished):
    with pytest.raises(UserError, match=r"in runs/dpo/model, .* runs/dpo/checkpoints/step-N, serves as well"):
        minirl.Model("runs/dpo", device="cpu")
    weights = [minirl.Model(path, device="cpu").state_dict() for path in ("runs/dpo/model", LAST)]
    torch.testing.assert_close(*weights)
    write({f"{LAST}/.metadata": ""})
    with pytest.raises(UserError, match="or use another"):
        minirl.Model(LAST, device="cpu")
    assert minirl.Model(FIRST, device="cpu").state_dict().keys() == weights[0].keys()


def test_a_newer_minirl_reads_a_newer_format(finished, monkeypatch):
    write({f"{LAST}/manifest.json": {"format": FORMAT + 1}})
    with pytest.raises(UserError, match="Upgrade minirl"):
        Manifest.read(Path(LAST))
    monkeypatch.setattr("minirl.checkpoint.files.FORMAT", FORMAT + 1)
    assert Manifest.read(Path(LAST)).step == 2


def test_a_branch_from_a_copy_goes_on_with_its_keys(finished, run, refusal):
    run(f"train dpo.toml --run.steps 1 {ELSEWHERE} --reward.arguments key=1")
    shutil.copytree("elsewhere/checkpoints/step-000001", "copy")
    line = BRANCH.replace(LAST, "copy")
    assert "Give them again: --reward.arguments key=VALUE" in refusal(line)
    run(f"{line} --reward.arguments key=1")
    assert Path("branch/model").exists()


def test_a_reward_models_checkpoint_scores(finished, run, refusal):
    run(f"train dpo.toml --algorithm reward_model --run.steps 1 {ELSEWHERE}")
    line = f"{WITHOUT_WORKERS} --algorithm grpo --run.steps 2 --run.resume-from elsewhere/checkpoints/step-000001"
    assert "give it as --reward.model in place of --run.resume-from" in refusal(line)
    run(line.replace("--run.resume-from", "--reward.model"))
    assert all("reward.model" in sample["rewards"] for sample in tiny.Run(Path("runs/tiny")).samples)


@pytest.mark.parametrize(
    ("line", "advice", "change"),
    [
        (f"{BRANCH} --run.steps 5", "Give an earlier --run.resume-from, and another", f"--run.resume-from {FIRST}"),
        (f"{RESUME} --run.steps 5", "If no setting mends that, give another --run.dir", ""),
    ],
    ids=["branch", "resume"],
)
def test_the_advice_on_a_checkpoint_that_gives_no_gradient_works(
    finished, run, capsys, monkeypatch, line, advice, change
):
    if "--run.resume-from" not in line:
        shutil.rmtree(FIRST)  # or the resume would have a sound checkpoint to fall back on
    restore, gradient_norm, unsound = Optimizer.set_counters, Optimizer.gradient_norm, weakref.WeakSet()

    def restoring(optimizer, counters):  # only the weights of the last checkpoint give no finite gradient
        restore(optimizer, counters)
        if counters["updates"] > 1:
            unsound.add(optimizer)

    monkeypatch.setattr(Optimizer, "set_counters", restoring)
    monkeypatch.setattr(Optimizer, "gradient_norm", lambda self: math.nan if self in unsound else gradient_norm(self))
    with pytest.raises(SystemExit):
        run(line)
    assert advice in capsys.readouterr().out
    run(f"{line} {change} {ELSEWHERE}")
    assert tiny.Run(Path("elsewhere")).steps[-1]["skipped_updates"] == 0


@pytest.mark.parametrize(
    ("flags", "rate", "advice"),
    [
        ("", "optim", "logits are not finite. Lower optim.lr"),
        ("--algorithm ppo --critic.solo-steps 9", "critic", "critic's gradient .* Lower critic.lr"),
        (
            "--algorithm ppo --optim.mini-batches 1 --optim.ppo-epochs 1",
            "critic",
            "policy's gradient .* Lower optim.lr, or critic.lr",
        ),
    ],
)
def test_a_lower_rate_goes_on_after_divergence(run, refusal, flags, rate, advice):
    line = f"{WITHOUT_WORKERS} {flags} --run.steps 5 --{rate}.lr"
    assert re.search(advice, refusal(f"{line} 1e30"))
    run(f"{line} 1e-3")
    assert len(tiny.Run(Path("runs/tiny")).steps) == 5


@pytest.mark.parametrize(
    "line", [WITHOUT_WORKERS, f"train tiny.toml {tiny.supervised('sft', '.')} --data.eval"], ids=["rl", "sft"]
)
def test_starting_weights_without_nan_go_on(run, refusal, folder, line):
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * math.nan}, "model/model.safetensors")
    assert "check the starting weights" in refusal(line)
    shutil.copy(folder / "model.safetensors", "model")
    run(line)
    assert len(tiny.Run(Path("runs/tiny")).steps) == 3


def test_the_advice_about_a_run_folder_works(run, refusal):
    train = "train tiny.toml --rollout.max-new-tokens 2 --data.eval"

    def steps(name="runs/tiny"):
        return len(tiny.Run(Path(name)).steps)

    run(f"{train} --run.steps 1")
    assert "To resume it, use its settings" in refusal(f"{train} --run.steps 2 --run.seed 1")
    assert "To go on with these, raise --run.steps" in refusal(f"{train} --run.steps 1 --optim.lr 0")
    run(f"{train} --run.steps 2 --optim.lr 0 --run.seed 0")
    assert "Raise --run.steps" in refusal(f"{train} --run.steps 1")
    run(f"{train} --run.steps 3")
    assert steps() == 3

    assert "Give another --output" in refusal("export runs/tiny --output model")
    assert "Its steps are [2, 3]" in refusal("export runs/tiny --step 1")
    run("export runs/tiny --output other --step 2")
    assert Path("other/model.safetensors").exists()

    with lease(Path("runs/tiny")):
        assert "Another run is using" in refusal(f"{train} --run.steps 4")
        run(f"{train} --run.steps 1 --run.seed 1 --run.dir second")
    for manifest in Path("runs/tiny/checkpoints").glob("*/manifest.json"):
        manifest.write_text("{")
    assert re.search(r"damaged.*give another --run\.dir", refusal(f"{train} --run.steps 4"))
    shutil.rmtree("runs/tiny/checkpoints")
    assert "give it as --model.path, with another --run.dir" in refusal(f"{train} --run.steps 4")
    run(f"{train} --run.steps 1 --model.path runs/tiny/model --run.dir third")
    assert steps("second") == steps("third") == 1


def test_weights_that_are_put_back_or_copied_again_serve(run, refusal, folder):
    train = "train tiny.toml --rollout.max-new-tokens 2 --data.eval --loss.kl-coef 0.1 --run.steps"
    Path("model/model.safetensors").write_bytes(b"torn")
    assert "copy it again" in refusal(f"{train} 1")
    shutil.copy(folder / "model.safetensors", "model")
    run(f"{train} 1")
    tiny.write_model(Path("model"), spread=0.2)
    assert "Put them back" in refusal(f"{train} 2")
    shutil.copy(folder / "model.safetensors", "model")
    run(f"{train} 2")
    assert len(tiny.Run(Path("runs/tiny")).steps) == 2


@pytest.mark.parametrize("what", ["settings", "inputs", "weights"])
def test_what_a_resume_refuses_goes_on_in_a_branch(run, refusal, what):
    train = "train tiny.toml --rollout.max-new-tokens 2 --data.eval --loss.kl-coef 0.1 --run.steps"
    run(f"{train} 1")
    train += " 2"
    if what == "settings":
        train += " --rollout.max-new-tokens 4"
    elif what == "inputs":
        tiny.write_rows(Path("train.jsonl"), [SHORT])
    else:
        tiny.write_model(Path("model"), spread=0.2)
    what += ", if its models' files are as they were" * (what == "settings")
    advice = f"To go on from step 1 with these {what}, give another --run.dir and a higher --run.steps, and: "
    _, found, flags = refusal(train).partition(advice)
    assert found
    run(f"{train} --run.dir second {flags}")
    assert [line["step"] for line in tiny.Run(Path("second")).steps] == [2]


def test_a_finished_run_on_other_weights_offers_a_branch_with_those_as_its_reference(finished, run, refusal):
    line = "train dpo.toml --model.path {other}"
    _, found, flags = refusal(line).partition("give another --run.dir and a higher --run.epochs, and:")
    assert found
    run(f"{line} {ELSEWHERE} --run.epochs 1.5 {flags}")
    assert [line["step"] for line in tiny.Run(Path("elsewhere")).steps] == [3]


@pytest.mark.parametrize("model", ["mistral", "foreign"])
def test_no_branch_is_offered_to_another_architecture_or_vocabulary(finished, run, refusal, model):
    for line in (f"train dpo.toml --model.path {{{model}}}", f"{RESUME} --model.path {{{model}}}"):
        said = refusal(line)
        assert "give another --run.dir" in said and "--run.resume-from" not in said
    run(f"{line} {ELSEWHERE}")
    assert len(tiny.Run(Path("elsewhere")).steps) == 3


def test_a_run_whose_checkpoints_disk_is_gone_starts_again_without_its_metrics(run, refusal, tmp_path):
    train = "train tiny.toml --rollout.max-new-tokens 2 --data.eval --run.steps 1"
    run(f"{train} --run.keep-checkpoints 0")
    shutil.rmtree("runs/tiny/model")
    shutil.rmtree("runs/tiny/checkpoints", ignore_errors=True)
    Path("mount").mkdir()
    Path("runs/tiny/checkpoints").symlink_to(tmp_path / "mount")
    assert f"delete {tmp_path}/runs/tiny/metrics.jsonl" in refusal(train)
    Path("runs/tiny/metrics.jsonl").unlink()
    run(train)
    assert Path("runs/tiny/model").exists()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_other_dtypes_take_activations_that_are_too_large_for_fp16(run, refusal, folder, dtype):
    weights = load_file(shutil.copytree(folder, "large") + "/model.safetensors")
    for name in ("gate", "up"):
        weights[f"model.layers.0.mlp.{name}_proj.weight"] *= 1000
    save_file(weights, "large/model.safetensors")
    line = f"{WITHOUT_WORKERS} --model.path large --run.steps 1 --system.dtype"
    assert "too large for fp16. If so, give --system.dtype bfloat16, or float32" in refusal(f"{line} float16")
    run(f"{line} {dtype}")
    assert tiny.Run(Path("runs/tiny")).steps[0]["skipped_updates"] == 0
