"""A pool of workers in which every call has a time limit.

Each worker is a fresh interpreter that sees no GPU. One that overruns or dies is killed with all that it started,
and the next call gets a new one. Calls may share a worker: quick ones travel together, and async ones run at once in
a worker of their own. If a shared worker is lost, each of its calls is made again alone, to find the one at fault.
"""

import contextlib
import itertools
import math
import os
import signal
import subprocess
import sys
import threading
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NamedTuple

from minirl.base.errors import UserError
from minirl.base.progress import for_up_to, progress
from minirl.functions.results import Failure
from minirl.functions.sources import Sources, fingerprint, read_nearby
from minirl.functions.worker import Call, Loaded, Program

_START_SECONDS = 600  # importing a function may download and load a model
_BUNDLE_SECONDS = 0.01  # a message costs the rank more than a quick call costs the worker
_GRACE_SECONDS = 1  # for an event loop to cancel a call
_PYTHON = "import sys; from minirl.functions.worker import serve; serve(int(sys.argv[1]), int(sys.argv[2]))"
# A library that saw these would take the worker for a rank, and wait for the others.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class _Worker:
    def __init__(self, program: Program, sources: Sources, folder: Path, concurrent: bool = False) -> None:
        self._program = program
        self._loaded: Loaded | None = None
        self._channel, theirs = Pipe()
        lifeline, self._lifeline = Pipe(duplex=False)
        descriptors = [theirs.fileno(), lifeline.fileno()]
        environment = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _PYTHON, *map(str, descriptors)],
            env=environment | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join([*sys.path, os.getcwd()])},
            stdin=subprocess.DEVNULL,
            stdout=2,  # what a function prints must not mix with a command's output
            pass_fds=descriptors,
            start_new_session=True,
        )
        theirs.close()
        lifeline.close()
        with contextlib.suppress(OSError):
            self._channel.send((program, concurrent, sources, folder))

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def loaded(self) -> Loaded:
        """Waits until the functions are imported."""
        if self._loaded is None:
            reply = self.exchange(None, _START_SECONDS)
            if isinstance(reply, Failure):
                program = self._program
                reason = reply.reason if reply != program.timed_out else f"It took over {_START_SECONDS} seconds."
                raise UserError(f"{program.setting}: importing {', '.join(program.specs)} failed. {reason}")
            if isinstance(reply, UserError):
                raise reply
            self._loaded = reply
        return self._loaded

    def exchange(self, request: object, seconds: float) -> Any:
        """A `Failure` means that the worker is gone."""
        try:
            if request is not None:
                self._channel.send(request)
            with progress.shown_by(for_up_to(seconds)):  # a wait with a limit of its own is no stall
                if self._channel.poll(seconds):
                    return self._channel.recv()
            self.kill()
            return self._program.timed_out
        except (EOFError, OSError):
            self.kill()
            return Failure(f"Its process died, with exit code {self._process.returncode}.")

    def kill(self) -> None:
        if self._process.returncode is None:  # once it is reaped, its id may be another's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class _ConcurrentWorker(_Worker):
    """Many threads call it at once. One of them at a time listens, and hands the results round."""

    def __init__(self, program: Program, sources: Sources, folder: Path) -> None:
        super().__init__(program, sources, folder, concurrent=True)
        self._tickets, self._results = itertools.count(), dict[int, Any]()
        self._sending, self._news, self._has_listener = threading.Lock(), threading.Condition(), False

    def call(self, call: Call) -> Any:
        """None if the worker is lost. Its own loop holds a call to the time limit, unless something blocks that."""
        ticket = next(self._tickets)
        with self._sending, contextlib.suppress(OSError):
            self.loaded()
            self._channel.send((ticket, call))
        while True:
            with self._news:
                self._news.wait_for(lambda: ticket in self._results or not self._has_listener)
                if ticket in self._results or not self.alive:
                    return self._results.pop(ticket, None)
                self._has_listener = True
            reply = self.exchange(None, self._program.seconds + _GRACE_SECONDS)
            with self._news:
                self._results |= {} if isinstance(reply, Failure) else dict([reply])
                self._has_listener = False
                self._news.notify_all()


class _Job(NamedTuple):
    call: Call
    future: Future[Any]
    alone: bool = False


class Workers:
    def __init__(self, program: Program, count: int, concurrency: int) -> None:
        """Returns once the functions are imported."""
        self._program, self._closed = program, False
        self._sources, self._folder = read_nearby(program.specs), Path.cwd()
        self._workers = [_Worker(program, self._sources, self._folder) for _ in range(count)]
        self._jobs, self._news = deque[_Job](), threading.Condition()
        self._seconds: dict[int, float] = defaultdict(lambda: math.inf)  # that each function's calls last took
        self._async_threads, self._starting = ThreadPoolExecutor(concurrency), threading.Lock()
        self._concurrent: _ConcurrentWorker | None = None
        try:
            self.signatures, used = self._workers[0].loaded() if count else Loaded([], {})
        except BaseException:
            self.close()
            raise
        self._sources |= used
        self.code_hash = fingerprint(used)
        """Of the contents of the user's files that the functions import, wherever they lie. 0 for built-ins alone."""
        for number in range(count):
            threading.Thread(target=self._serve, args=(number,), daemon=True).start()

    def submit(self, call: Call) -> Future[Any]:
        """Its result is the function's, made plain, or else a `Failure`."""
        job = _Job(call, Future())
        if self.signatures[call.function].is_async:
            self._async_threads.submit(self._call_concurrently, job)
        else:
            self._queue([job])
        return job.future

    def close(self) -> None:
        with self._news, self._starting:
            self._closed = True
            self._news.notify_all()
        self._async_threads.shutdown(wait=False, cancel_futures=True)
        for worker in filter(None, [*self._workers, self._concurrent]):
            worker.kill()

    def _queue(self, jobs: list[_Job]) -> None:
        with self._news:
            self._jobs += jobs
            self._news.notify(len(jobs))

    def _take(self) -> list[_Job]:
        """The next job, and any behind it that will take hardly any time. None at all once the pool is closed."""
        with self._news:
            self._news.wait_for(lambda: self._jobs or self._closed)
            jobs, seconds = list[_Job](), 0.0
            while self._jobs and not self._closed:
                seconds += math.inf if self._jobs[0].alone else self._seconds[self._jobs[0].call.function]
                if jobs and seconds > _BUNDLE_SECONDS:
                    break
                jobs.append(self._jobs.popleft())
            return jobs

    def _serve(self, number: int) -> None:
        while jobs := self._take():
            try:
                with self._starting:
                    if not self._workers[number].alive and not self._closed:
                        self._workers[number] = _Worker(self._program, self._sources, self._folder)
                self._workers[number].loaded()  # start-up does not count against the limit
                results = self._workers[number].exchange([job.call for job in jobs], self._program.seconds)
            except Exception as error:
                results = [(error, math.inf)] * len(jobs)
            if isinstance(results, Failure) and len(jobs) > 1:
                self._queue([job._replace(alone=True) for job in jobs])
                continue
            results = [(results, math.inf)] if isinstance(results, Failure) else results
            for job, (result, seconds) in zip(jobs, results, strict=True):
                self._seconds[job.call.function] = seconds
                _settle(job.future, result)

    def _call_concurrently(self, job: _Job) -> None:
        try:
            with self._starting:
                if not (self._concurrent and self._concurrent.alive) and not self._closed:
                    self._concurrent = _ConcurrentWorker(self._program, self._sources, self._folder)
                worker = self._concurrent
            result = worker and worker.call(job.call)
        except Exception as error:
            result = error
        if result is None:
            self._queue([job._replace(alone=True)])
        else:
            _settle(job.future, result)


def _settle(future: Future[Any], result: Any) -> None:
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)


def result_of(future: Future[Any]) -> Any:
    """Waits, but not past a request to stop."""
    while True:
        progress.check_stop()
        with contextlib.suppress(TimeoutError):
            result = future.result(timeout=0.2)
            progress.check_stop()  # a scheduler's signal also hits the workers, and would pass for their failure
            return result
