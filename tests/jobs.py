"""Real jobs under torchrun, over gloo on loopback. Each is checked to leave no process behind."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from tests import forking

ROOT = Path(__file__).parent.parent


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Job:
    def __init__(self, *arguments, gpu=False, fresh=False):
        """`fresh` starts each process as a new interpreter, exactly as a user's are."""
        self._mark = f"MINIRL_TEST_JOB={uuid.uuid4().hex}"
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lives as long as the job)
        environment = os.environ | dict([self._mark.split("=")]) | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
        environment |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
        arguments = list(map(str, arguments))
        if gpu or fresh:
            command = [sys.executable, "-m", "torch.distributed.run", *arguments]
            self.process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=self._log, stderr=self._log)
        else:
            self.process = forking.Torchrun(arguments, ROOT, environment, self._log.name)

    @property
    def output(self):
        return Path(self._log.name).read_text()

    @property
    def code(self):
        return self.process.returncode

    def processes(self):
        """All that this job started and that still run, whoever their parent is now."""
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # a fork shows its parent's environment, but it writes to our log
                if (
                    self._mark.encode() in (path / "environ").read_bytes()
                    or os.readlink(path / "fd/2") == self._log.name
                ):
                    found.append(int(path.name))
        return found

    def children(self):
        return Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()

    def wait(self, seconds=300):
        self.process.wait(seconds)
        wait_until(lambda: not self.processes(), 20)
        self.ended = time.time()
        return self

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
        if kind:
            print(self.output)


def start(ranks, *arguments, **options):
    return Job("--standalone", f"--nproc-per-node={ranks}", *arguments, **options)


def torchrun(ranks, *arguments, **options):
    with start(ranks, *arguments, **options) as job:
        return job.wait()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def start_two_nodes(ranks, *arguments, **options):
    port = free_port()
    flags = f"--nnodes=2 --nproc-per-node={ranks} --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port}".split()
    flags.append("--local-addr=127.0.0.1")
    with (
        Job(*flags, "--rdzv-conf=is_host=true", *arguments, **options) as first,
        Job(*flags, "--rdzv-conf=is_host=false", *arguments, **options) as second,
    ):
        yield first, second


def two_nodes(ranks, *arguments):
    with start_two_nodes(ranks, *arguments) as jobs:
        return [job.wait() for job in jobs]
