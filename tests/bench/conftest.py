"""Fixtures that run the scripts of bench/ in the test's own process, on a CPU, and leave nothing behind."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests import tiny
from tests.bench.forked import ForkedPopen

BENCH = tiny.ROOT / "bench"


@dataclass
class Outcome:
    stdout: str
    exit: int | str | None
    """What the script gave to `sys.exit`, or None if it returned."""

    @property
    def lines(self):
        """The JSON lines that the script printed. TRL prints other lines between them."""
        return [json.loads(line) for line in self.stdout.splitlines() if line.startswith('{"')]


@contextlib.contextmanager
def bench_on_path():
    """Let the scripts import each other by their bare names, and forget them afterwards."""
    with mock.patch.object(sys, "path", [str(BENCH), *sys.path]), mock.patch.dict(os.environ):
        try:
            yield
        finally:
            for path in BENCH.glob("*.py"):
                sys.modules.pop(path.stem, None)


@pytest.fixture
def load_script(monkeypatch):
    """Import a script afresh for this test, with some of its constants replaced. Its Python children are forks."""

    def load(name, **constants):
        module = importlib.import_module(name)
        for constant, value in constants.items():
            monkeypatch.setattr(module, constant, value)
        if hasattr(module, "subprocess"):
            monkeypatch.setattr(module, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": ForkedPopen}))
        return module

    # `is_available` stays as it is, because torch would remember its answer into the tests that need a GPU.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "cpu")
    with bench_on_path():
        yield load
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture
def run_script(load_script, monkeypatch, capsys):
    """Run a script's `main` with these arguments, and with some of its constants replaced."""

    def run(name, *arguments, **constants):
        script, code = load_script(name, **constants), None
        monkeypatch.setattr(sys, "argv", [script.__file__, *map(str, arguments)])
        try:
            script.main()
        except SystemExit as stop:
            code = stop.code
        stdout, stderr = capsys.readouterr()
        print(stdout, stderr, file=sys.stderr)  # pytest shows this if the test fails
        return Outcome(stdout, code)

    return run


@pytest.fixture(scope="session")
def workloads(tmp_path_factory):
    """A folder in which workload.py has written `tiny`."""
    root = tmp_path_factory.mktemp("workloads")
    with bench_on_path(), mock.patch.object(sys, "argv", ["workload.py", "tiny", str(root / "tiny")]):
        script = importlib.import_module("workload")
        script.DEVICE = "cpu"
        script.main()
    return root


@pytest.fixture(scope="session")
def trl_imported():
    """Import TRL's trainers before a script changes the environment that their libraries read once."""
    pytest.importorskip("datasets")
    trl = pytest.importorskip("trl")
    return trl.GRPOTrainer, trl.SFTTrainer


@pytest.fixture
def trl_on_cpu(trl_imported, load_script, monkeypatch):
    """Keep TRL's trainers on the CPU, and undo what they and the scripts set for the whole process."""
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # or TRL reports each trainer
    load_script("trl_baseline", GPU=False)
    cudnn_attention, threads = torch.backends.cuda.cudnn_sdp_enabled(), torch.get_num_threads()
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)
    torch.set_num_threads(threads)
