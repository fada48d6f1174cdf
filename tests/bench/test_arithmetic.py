from tests import tiny
from tests.bench.sums import SHRUNK


def test_the_pipeline_runs_and_a_model_that_learns_nothing_misses_the_bar(run_script, tmp_path):
    outcome = run_script("arithmetic", "--folder", tmp_path, **SHRUNK)
    [result], folder = outcome.lines, tmp_path / "seed-0"
    assert result["sft_steps"] == 1
    assert result["sampled"] == result["greedy"] == {"sft": 0, "grpo": 0, "ppo": 0}
    assert result["curves"] == {"sft": {"1": 0}, "grpo": {"0": 0, "2": 0}, "ppo": {"0": 0, "2": 0}}
    assert "value_loss" in tiny.Run(folder / "ppo").steps[-1]
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "each RL run has to add" in outcome.exit


def test_a_worked_sum_earns_the_reward_for_its_own_answer_only(load_script):
    script = load_script("arithmetic")
    row = script.worked_sum(58, 67)
    assert row == {"prompt": "58+67", "completion": "8+7+0=15 5+6+1=12 #125", "answer": "125"}
    assert [script.right_sum(row["completion"], answer) for answer in ("125", "25")] == [1, 0]
