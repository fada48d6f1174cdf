import math

import pytest


@pytest.mark.parametrize("least", [0, math.inf])
def test_both_kinds_of_weights_are_timed_and_held_against_the_bar(least, load_script, run_script):
    load_script("picking", DEVICE="cpu", KEYS=8, REPEATS=1)
    outcome = run_script("int8_decode", ARCHITECTURE="tiny", LEAST_GAIN={1: 0, 2: least})
    assert [line["batch"] for line in outcome.lines] == [1, 2]
    assert all(line["milliseconds"]["int8"] > 0 and line["gain"] > 0 for line in outcome.lines)
    assert outcome.exit == (None if least == 0 else "8 bits gain too little at the batch sizes [2].")
