import pytest


def test_steps_are_timed_under_torchrun_and_one_more_is_traced(load_script, run_script, workloads):
    load_script("launch")  # so that it forks torchrun
    outcome = run_script("step_time", "tiny", "--trace", "--folder", workloads, "--rollout.max-new-tokens=2")
    [result] = outcome.lines
    assert outcome.exit is None and result["case"] == "tiny"
    assert 16 < result["tokens"] <= 32  # a step has 16 completions, and few end at their first token
    assert 0 < result["decode_seconds"] < result["seconds"]
    assert result["traced_seconds"] > 0 and result["busy"] == 0


@pytest.mark.parametrize(
    ("arguments", "steps_run"), [("reason", 2), ("reason --steps 2", 3), ("long", 4), ("carried", 16)]
)
def test_the_warm_up_is_left_out_of_a_cases_figures(arguments, steps_run, load_script, run_script):
    warm_up, asked = load_script("step_time").CASES[arguments.split()[0]].cycle, []

    def run(flags, ranks, run_dir, steps):
        asked.append(steps)
        seconds = [100] * warm_up + [2] * (steps - warm_up)
        return [{"seconds": each, "completion_tokens": 50, "peak_gib": 1} for each in seconds], 120

    [result] = run_script("step_time", *arguments.split(), run=run, settings=lambda *_, **__: []).lines
    assert asked == [steps_run]
    assert (result["seconds"], result["tokens_per_second"]) == (2, 25)


@pytest.mark.parametrize("arguments", ["reason --steps 0", "reason long --steps 1", "math-ppo math"])
def test_arguments_that_give_no_figure_are_refused(arguments, run_script):
    def measure(*_):
        pytest.fail("Nothing should have run.")

    assert run_script("step_time", *arguments.split(), measure=measure).exit == 2
