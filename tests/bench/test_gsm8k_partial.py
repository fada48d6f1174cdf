import pytest

from tests import tiny

SHORT = "--rollout.prompts-per-step=2 --rollout.group-size=2 --rollout.max-new-tokens=2 --reward.workers=1"


def test_a_run_is_stopped_after_its_seconds_and_leaves_a_checkpoint(load_script, folder, tmp_path):
    script = load_script("gsm8k_partial")
    rows = tiny.write_rows(tmp_path / "train.jsonl", [{"question": f"w{n}", "answer": "#### 1"} for n in range(10, 16)])
    flags = [script.RECIPE, f"--data.train={rows}", f"--model.path={folder}", *script.ENDLESS, *SHORT.split()]
    reached = script.train_for(0.5, [*flags, script.WAYS["partial"]], tmp_path / "run")
    assert reached["seconds"] >= 0.5
    assert tiny.Run(tmp_path / "run").steps[0]["prompts_drawn"] == 10
    assert (script.export_checkpoint(tmp_path / "run", "last", None, "auto") / "model.safetensors").exists()


@pytest.mark.parametrize(("partial", "wins"), [((7, 8), True), ((4, 9), False)])
def test_a_lead_has_to_be_beyond_the_seeds_noise(run_script, tmp_path, partial, wins):
    right, rows = iter([5, 6, *partial]), tiny.write_rows(tmp_path / "rows.jsonl", [{}])
    stand_ins = {"train_for": lambda *_: {}, "export_checkpoint": lambda *_: None}
    stand_ins["judge"] = lambda *_: {"any_format": [True] * (count := next(right)) + [False] * (10 - count)}
    outcome = run_script("gsm8k_partial", rows, rows, "--seeds", 0, 1, "--output", tmp_path / "out", **stand_ins)
    assert outcome.lines[-1]["plain"] == pytest.approx([0.55, 0.05]) and (outcome.exit is None) == wins
