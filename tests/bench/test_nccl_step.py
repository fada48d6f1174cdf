import contextlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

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
    popen = mock.Mock(side_effect=forked)
    monkeypatch.setattr(script.subprocess, "Popen", popen)
    monkeypatch.setattr(
        sys, "argv", [script.__file__, "tiny", "--steps=2", f"--folder={workloads}", "--reward.workers=1"]
    )
    script.main()
    two, one = map(json.loads, capsys.readouterr().out.splitlines())
    assert (two["ranks"], one["ranks"], len(two["logprob_gap"])) == (2, 1, 2)
    assert two["grad_norm"] == pytest.approx(one["grad_norm"], rel=1e-3)
    programs = [part.name for call in popen.call_args_list for part in call.args[0] if isinstance(part, Path)]
    assert programs == ["train.py", "train.py", "plain_linears.py"]
