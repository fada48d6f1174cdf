import pytest

from tests.bench.test_precision import SHORT, InThisProcess


def test_every_variant_is_trained(load_script, run_script, folder):
    load_script("precision", ProcessPoolExecutor=InThisProcess)
    outcome = run_script("lora_int8", "--model", folder, "--seeds", 1, SETTINGS=SHORT)
    gaps = {line["variant"]: max(line["logprob_gaps"]) for line in outcome.lines}
    assert max(gaps["plain"], gaps["lora"]) < 1e-5 < gaps["int8"]
    assert "lora ends at 0%" in outcome.exit  # the tiny model knows none of the words


@pytest.mark.parametrize(("accuracy", "gap", "missed"), [(0.91, 0.014, 0), (0.89, 0.014, 1), (0.89, 0.016, 2)])
def test_lora_has_to_reach_90_percent_with_a_small_gap(load_script, accuracy, gap, missed):
    results = {"plain": (1, 0.01), "int8": (1, 0.03), "lora": (accuracy, gap)}
    runs = [
        {"case": "quickstart", "variant": variant, "accuracy": [(0, 0), (20, last)], "logprob_gaps": [own_gap]}
        for variant, (last, own_gap) in results.items()
    ]
    assert len(load_script("lora_int8").misses(runs)) == missed
