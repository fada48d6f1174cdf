import pytest


def test_the_pause_is_what_the_steps_during_a_save_take_beyond_the_usual(run_script, workloads):
    outcome = run_script("save_pause", "tiny", "--folder", workloads, "--rollout.max-new-tokens=4")
    [result] = outcome.lines
    during = result["steps_during_save"]
    assert outcome.exit is None and during and result["usual_step"] > 0
    rounding = 0.011 * (len(during) + 1)
    assert result["pause_seconds"] == pytest.approx(sum(during) - len(during) * result["usual_step"], abs=rounding)
    assert not list(workloads.glob("*/checkpoints"))  # the checkpoint has been removed
