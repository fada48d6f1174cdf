import pytest

from tests import tiny


@pytest.mark.parametrize("tolerance", [1e-4, 0])
def test_a_model_is_held_against_transformers(run_script, tmp_path, tolerance):
    folder = tiny.write_model(tmp_path, "llama")
    outcome = run_script("real_models", folder, NEW_TOKENS=4, TOLERANCE=tolerance)
    [result] = outcome.lines
    assert result["same_prompt"] and result["tokens"] > 1 and result["trainer_gap"] < 1e-4
    assert (outcome.exit is None) == bool(tolerance)
