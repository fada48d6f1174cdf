"""Run `train.py` with `nn.Linear` in the layers, as several ranks do. `nccl_step.py` starts its lone rank with this.

A lone rank on a GPU otherwise has `DirectLinear`, which the compiler cannot see into. In `o_proj` and `down_proj`, that
makes it round differently from the sampler. On `math`, `logprob_gap` is then several times that of two ranks, and too
lax a standard for them.
"""

import runpy
from pathlib import Path
from unittest import mock


def main() -> None:
    with mock.patch("minirl.engine.one_rank.make_direct", return_value={}):
        runpy.run_path(str(Path(__file__).resolve().parents[1] / "train.py"), run_name="__main__")


if __name__ == "__main__":
    main()
