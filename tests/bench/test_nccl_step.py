import contextlib
import json
import sys
from types import SimpleNamespace

import pytest

from tests import jobs


@contextlib.contextmanager
def forked(command, env, stdout):
    """Stands in for the script's `Popen` of a torchrun. Its variables are for NCCL, which a CPU does not use."""
    assert command[:3] == [sys.executable, "-m", "torch.distributed.run"]
    with jobs.Job(*command[3:]) as job:
        yield SimpleNamespace(wait=lambda: job.wait().code)


def test_two_ranks_take_the_steps_of_one(load_script, workloads, monkeypatch, capsys):
    script = load_script("nccl_step")
    monkeypatch.setattr(script.subprocess, "Popen", forked)
    monkeypatch.setattr(
        sys, "argv", [script.__file__, "tiny", "--steps=2", f"--folder={workloads}", "--reward.workers=1"]
    )
    script.main()
    two, one = map(json.loads, capsys.readouterr().out.splitlines())
    assert (two["ranks"], one["ranks"], len(two["logprob_gap"])) == (2, 1, 2)
    assert two["grad_norm"] == pytest.approx(one["grad_norm"], rel=1e-3)
