import math

import pytest


@pytest.mark.parametrize("bar", [math.inf, 0.5])  # the plain step is never below half of itself
def test_every_cut_is_timed_and_held_against_the_bar(bar, run_script):
    outcome = run_script("picking", ARCHITECTURE="tiny", DEVICE="cpu", BATCH=2, KEYS=8, REPEATS=1, BAR=bar)
    [result] = outcome.lines
    assert list(result["milliseconds"]) == ["plain", "top-p 0.9", "top-p 0.9, top-k 50"]
    assert min(result["milliseconds"].values()) > 0
    assert (outcome.exit is None) == (bar == math.inf)
