import math

from tests import tiny
from tests.bench.sums import SHRUNK


def test_both_runs_train_and_a_tie_is_not_sooner(load_script, run_script, tmp_path):
    load_script("arithmetic", **SHRUNK)
    outcome = run_script("carried", "--folder", tmp_path, "--seeds", 1, "--extra-groups", 4)
    assert outcome.lines == [{"seed": 1, "target": 0, "plain": 0, "carried": 0}]  # both start at the target
    assert "not sooner" in outcome.exit
    plain, carried = (tiny.Run(tmp_path / "seed-1" / name).steps for name in ("plain", "carried"))
    assert (len(plain), len(carried)) == (2, 3)
    assert carried[0]["prompts_drawn"] == plain[0]["prompts_drawn"] + 4


def test_the_time_to_a_target_leaves_out_the_first_step(load_script):
    lines = [
        {"step": 0, "eval_reward": 0.1},
        {"step": 1, "seconds": 100},
        {"step": 2, "seconds": 2, "eval_reward": 0.5},
        {"step": 3, "seconds": 3, "eval_reward": 0.7},
    ]
    assert [load_script("carried").seconds_to(target, lines) for target in (0.5, 0.6, 0.8)] == [2, 5, math.inf]
