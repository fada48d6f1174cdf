import re
import subprocess
import sys

import pytest

from tests import tiny
from tests.bench.forked import ForkedPopen


def test_one_process_runs_a_trial_as_the_first_of_eight_ranks(workloads):
    flags = "--run.trial-steps 2 --data.max-prompt-tokens 16 --rollout.max-new-tokens 4 --rollout.prompts-per-step 4"
    command = [sys.executable, tiny.ROOT / "bench/simulated.py", 8, "grpo-7b", "--model.path", workloads / "tiny/model"]
    # The script replaces torch's collectives, so it gets a process of its own.
    with ForkedPopen([*command, *flags.split()], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        console = job.stdout.read()
    assert job.returncode == 0, console
    assert re.search(r"^ranks +8 on cpu", console, re.MULTILINE)
    assert re.findall(r"^step (\d)/2 .* length (\S+)", console, re.MULTILINE) == [("1", "4.0"), ("2", "4.0")]
    assert "The trial passed." in console


@pytest.mark.parametrize(
    ("flags", "advice"),
    [("", "Give --run.trial-steps"), ("--run.trial-steps 2 --rollout.extra-groups 2", "--rollout.extra-groups 0")],
)
def test_what_cannot_be_simulated_is_refused(flags, advice, run_script):
    assert advice in run_script("simulated", 8, "grpo-7b", *flags.split()).exit
