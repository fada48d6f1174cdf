import json
import os
import subprocess
import sys

import pytest

from tests import tiny


def test_two_ranks_take_the_steps_of_one(workloads):
    command = [sys.executable, tiny.ROOT / "bench/nccl_step.py", "tiny", "--steps=2", f"--folder={workloads}"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    ended = subprocess.run([*command, "--reward.workers=1"], env=environment, stdout=subprocess.PIPE, check=True)
    two, one = map(json.loads, ended.stdout.splitlines())
    assert (two["ranks"], one["ranks"], len(two["logprob_gap"])) == (2, 1, 2)
    assert two["grad_norm"] == pytest.approx(one["grad_norm"], rel=1e-3)
