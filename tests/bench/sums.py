"""The constants that shrink arithmetic.py until its models learn nothing, and RL starts from the first checkpoint."""

import math

SHRUNK = {
    "DEVICE": "cpu",
    "DIGITS": 2,
    "NEW_TOKENS": 2,  # too few for any right answer
    "SFT_ROWS": 50,
    "RL_ROWS": 200,
    "HELD_OUT_ROWS": 8,
    "SFT_STEPS": 2,
    "SAVE_EVERY": 1,
    "RL_STEPS": 2,
    "MEASURE_BELOW_LOSS": math.inf,
    "START_RL_AT": 0,
}
