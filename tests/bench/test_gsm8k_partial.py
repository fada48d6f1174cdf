import itertools
from types import SimpleNamespace

import pytest

from tests import tiny

SHORT = "--rollout.prompts-per-step=2 --rollout.group-size=2 --rollout.max-new-tokens=2 --reward.workers=1"


def test_a_run_is_evaluated_after_its_seconds_and_is_not_made_twice(load_script, folder, tmp_path, monkeypatch):
    script, answers = load_script("gsm8k_partial"), ["#### 1"] * 6
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": f"w{n}", "answer": "#### 1"} for n in range(10, 16)])
    flags = [script.RECIPE, f"--data.train={rows}", f"--data.eval={rows}", f"--model.path={folder}", *script.ENDLESS]
    flags, run = [*flags, *SHORT.split(), script.WAYS["partial"]], tmp_path / "run"
    monkeypatch.setattr(script, "time", SimpleNamespace(perf_counter=itertools.count(step=0.2).__next__))
    result = script.result_of(0.5, flags, run, answers)
    steps = tiny.Run(run).steps
    assert steps[0]["prompts_drawn"] == 10 and result["steps"] == len(steps)
    assert len(steps) == 3  # by the script's clock, the second ends at 0.4 s and the third at 0.6 s
    assert [sample["step"] for sample in script.read_lines(run / "eval_samples.jsonl")] == [0] * 6 + [len(steps)] * 6

    monkeypatch.delattr(script, "train_for")
    assert script.result_of(0.5, flags, run, answers) == result
    with pytest.raises(SystemExit, match="other settings"):
        script.result_of(0.6, flags, run, answers)


def test_each_text_is_marked_against_its_own_answer(load_script, tmp_path):
    steps = [{"step": 0}, *({"step": step, "seconds": 2, "completion_tokens": 30 * step} for step in (1, 2))]
    texts = [(0, 1, "It is 2."), (0, 3, "It is 1."), (2, 1, r"\boxed{1}, not 2"), (2, 3, "So 2")]  # row 2 is too long
    samples = [{"step": step, "row_number": row, "completion": text} for step, row, text in texts]
    tiny.write_rows(tmp_path / "metrics.jsonl", steps)
    tiny.write_rows(tmp_path / "eval_samples.jsonl", samples)
    result = load_script("gsm8k_partial").summarise(tmp_path, ["#### 1", "#### 5", "#### 2"])
    assert result == {"steps": 2, "seconds": 4, "tokens_per_second": 22, "at_start": 0, "accuracy": 1}


@pytest.mark.parametrize(("partial", "wins"), [((0.7, 0.8), True), ((0.7, 0.9), False)])
def test_a_lead_has_to_be_beyond_the_seeds_noise(run_script, tmp_path, partial, wins):
    accuracies = {"plain-0": 0.5, "plain-1": 0.6, "partial-0": partial[0], "partial-1": partial[1]}
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"answer": "#### 1"}])
    stand_ins = {"result_of": lambda seconds, flags, folder, answers: {"accuracy": accuracies[folder.name]}}
    stand_ins["train_for"] = lambda *_: None
    outcome = run_script("gsm8k_partial", rows, rows, "--seeds", 0, 1, "--output", tmp_path / "out", **stand_ins)
    assert outcome.lines[-1]["plain"] == pytest.approx([0.55, 0.05]) and (outcome.exit is None) == wins
