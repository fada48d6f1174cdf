from concurrent.futures import Future

import pytest

SHORT = {"run.eval_every": 1, "run.steps": 2, "rollout.prompts_per_step": 1, "rollout.max_new_tokens": 2}


class InThisProcess:
    def __init__(self, *_, **__):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def submit(self, function, *arguments):
        (future := Future()).set_result(function(*arguments))
        return future


def test_every_variant_is_trained_and_drawn(run_script, folder, tmp_path):
    arguments = "--model", folder, "--seeds", 2, "--variants", "fp32", "bf16", "nearest", "--output", tmp_path
    cases = {"quickstart": SHORT, "tenth-rate": SHORT | {"run.steps": 1}}
    outcome = run_script("precision", *arguments, CASES=cases, EARLY_STEPS=(2,), ProcessPoolExecutor=InThisProcess)
    assert outcome.exit is None
    assert len({(line["case"], line["variant"], line["seed"]) for line in outcome.lines}) == 12
    assert {len(line["accuracy"]) for line in outcome.lines} == {2, 3}
    assert (tmp_path / "precision.png").exists()


@pytest.mark.parametrize(("behind", "missed"), [(0.01, 0), (0.04, 2), (0.06, 4)])
def test_bf16_may_be_five_points_behind_at_first_and_a_standard_deviation_later(load_script, behind, missed):
    script = load_script("precision")
    runs = [
        {"case": case, "variant": variant, "accuracy": [(step, 0.5 + 0.02 * seed - lag) for step in (5, 10)]}
        for case in script.CASES
        for variant, lag in [("fp32", 0), ("bf16", behind)]
        for seed in range(3)
    ]
    assert len(script.misses(runs)) == missed
