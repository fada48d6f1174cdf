from pathlib import Path

from tests import tiny

# These scripts have no smoke test. Each reason begins with "GPU only" or "Helper module".
UNTESTED = {
    "launch": "Helper module: step_time, memory, soak and others start their runs with it.",
    "reward": "Helper module: the runs of the other scripts take their rewards from it.",
}


def test_every_script_has_a_smoke_test_or_a_reason_to_have_none():
    scripts = {path.stem for path in tiny.ROOT.glob("bench/*.py")}
    files = Path(__file__).parent.glob("test_*.py")
    tested = {path.stem.removeprefix("test_") for path in files if "def test_" in path.read_text()}
    assert scripts - tested == UNTESTED.keys(), "Add tests/bench/test_SCRIPT.py, or give a reason in UNTESTED."
    assert all(reason.startswith(("GPU only: ", "Helper module: ")) for reason in UNTESTED.values())
