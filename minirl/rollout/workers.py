"""A pool of reward workers in which every call has a time limit.

Each worker is a fresh interpreter that sees no GPU. One that overruns or dies is killed with all
that it started, and the next call gets a new one.
"""

import contextlib
import os
import queue
import signal
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing import Pipe
from typing import Any

from minirl.errors import UserError
from minirl.progress import for_up_to, progress
from minirl.rollout.reward_worker import Failure, Score, Signature

_START_SECONDS = 600  # importing a reward may download and load a model
_PROGRAM = (
    "import sys; from minirl.rollout.reward_worker import serve; "
    "serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])"
)
# A library that saw these would take the worker for a rank, and wait for the others.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class _Worker:
    def __init__(self, specs: Sequence[str]) -> None:
        self._specs = specs
        self._signatures: list[Signature] | None = None
        self._channel, theirs = Pipe()
        lifeline, self._lifeline = Pipe(duplex=False)
        descriptors = [theirs.fileno(), lifeline.fileno()]
        environment = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _PROGRAM, *map(str, descriptors), *specs],
            env=environment | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join([*sys.path, os.getcwd()])},
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,
        )
        theirs.close()
        lifeline.close()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def signatures(self) -> list[Signature]:
        """Waits until the functions are imported."""
        if self._signatures is None:
            reply = self._exchange(None, _START_SECONDS)
            if isinstance(reply, Failure):
                raise UserError(f"reward.functions: importing {', '.join(self._specs)} failed. {reply.reason}")
            self._signatures = reply
        return self._signatures

    def call(self, request: object, seconds: float) -> list[Score] | Failure:
        self.signatures()  # start-up does not count against the limit
        return self._exchange(request, seconds)

    def _exchange(self, request: object, seconds: float) -> Any:
        try:
            if request is not None:
                self._channel.send(request)
            with progress.shown_by(for_up_to(seconds)):  # a wait with a limit of its own is no stall
                answered = self._channel.poll(seconds)
            if not answered:
                self.kill()
                return Failure(f"It timed out: there was no answer within {seconds:g} seconds.")
            reply = self._channel.recv()
        except (EOFError, OSError):
            self.kill()
            return Failure(f"Its process died, with exit code {self._process.returncode}.")
        if isinstance(reply, UserError):
            raise reply
        return reply

    def kill(self) -> None:
        if self._process.returncode is None:  # once it is reaped, its id may be another's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class Workers:
    def __init__(self, specs: Sequence[str], count: int, seconds: float) -> None:
        self._specs, self._seconds, self._closed = specs, seconds, False
        self._workers = [_Worker(specs) for _ in range(count)]
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for number in range(count):
            self._idle.put(number)

    def signatures(self) -> list[Signature]:
        return self._workers[0].signatures()

    def call(self, function: int, arguments: dict[str, Any], count: int) -> list[Score] | Failure:
        """Score `count` completions on the next idle worker. Blocks, and is safe from any thread."""
        number = self._idle.get()
        try:
            if not self._workers[number].alive and not self._closed:
                self._workers[number] = _Worker(self._specs)
            return self._workers[number].call((function, arguments, count), self._seconds)
        finally:
            self._idle.put(number)

    def close(self) -> None:
        self._closed = True
        for worker in self._workers:
            worker.kill()
