from pathlib import Path

import pytest

from tests import tiny

SHORT = "--rollout.prompts-per-step=2 --rollout.group-size=2 --rollout.max-new-tokens=2 --reward.workers=1"


def test_a_run_is_stopped_after_its_seconds_and_is_not_made_twice(load_script, folder, tmp_path, monkeypatch):
    script = load_script("gsm8k_partial")
    rows = tiny.write_rows(tmp_path / "train.jsonl", [{"question": f"w{n}", "answer": "#### 1"} for n in range(10, 16)])
    flags = [script.RECIPE, f"--data.train={rows}", f"--model.path={folder}", *script.ENDLESS, *SHORT.split()]
    flags, run = [*flags, script.WAYS["partial"]], tmp_path / "run"
    reached = script.trained(0.5, flags, run)
    assert reached["seconds"] >= 0.5
    assert tiny.Run(run).steps[0]["prompts_drawn"] == 10
    assert Path(reached["model"], "model.safetensors").exists()

    monkeypatch.delattr(script, "train_for")
    assert script.trained(0.5, flags, run) == reached
    with pytest.raises(SystemExit, match="other settings"):
        script.trained(0.6, flags, run)


@pytest.mark.parametrize(("partial", "wins"), [((7, 8), True), ((7, 9), False)])
def test_a_lead_has_to_be_beyond_the_seeds_noise(run_script, tmp_path, partial, wins):
    right = {"plain-0": 5, "plain-1": 6, "partial-0": partial[0], "partial-1": partial[1]}
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{}])
    stand_ins = {"trained": lambda seconds, flags, folder: {"model": folder.name}}
    stand_ins["judge"] = lambda model, *_: {"any_format": [number < right[model] for number in range(10)]}
    outcome = run_script("gsm8k_partial", rows, rows, "--seeds", 0, 1, "--output", tmp_path / "out", **stand_ins)
    assert outcome.lines[-1]["plain"] == pytest.approx([0.55, 0.05]) and (outcome.exit is None) == wins
