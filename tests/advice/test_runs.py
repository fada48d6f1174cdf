"""The advice on a run's folder and its checkpoints."""

import re
import shutil
from pathlib import Path

import pytest

from minirl.checkpoint.lease import lease
from tests import tiny
from tests.advice.cases import PLAN, SHORT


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

    assert "Its model is in runs/tiny/model" in refusal(f"{PLAN} --model.path runs/tiny").replace(f"{Path.cwd()}/", "")
    run(f"{PLAN} --model.path runs/tiny/model")
    run(f"{PLAN} --model.path runs/tiny/checkpoints/step-000003")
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
    advice = f"To go on from step 1 with these {what}, give another --run.dir and a higher --run.steps, and: "
    _, found, flags = refusal(train).partition(advice)
    assert found
    run(f"{train} --run.dir second {flags}")
    assert [line["step"] for line in tiny.Run(Path("second")).steps] == [2]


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
