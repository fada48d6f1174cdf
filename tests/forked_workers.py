"""The workers of users' functions as forks of a process that has done their imports, which are most of their cost.

A fork gets the environment, folder, session and descriptors that `worker_process.py` asks for. It is still a keeper
with a worker of its own, and has imported neither torch nor any of the user's code.
"""

import contextlib
import functools
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from types import SimpleNamespace

from minirl.functions import server, worker_process

FRESH = "MINIRL_TEST_FRESH_WORKERS"  # a variable, so that a test's choice also reaches the ranks of its jobs


def install():
    """From now on this process forks its workers, unless the variable `FRESH` is set."""

    def start(*arguments, **options):
        return (subprocess.Popen if FRESH in os.environ else _Keeper)(*arguments, **options)

    worker_process.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": start})


class _Keeper:
    """This is enough of `subprocess.Popen` for `worker_process.py`."""

    def __init__(self, command, env, pass_fds, start_new_session, **_):
        assert start_new_session
        self._waiter, theirs = Pipe()
        with theirs:
            socket.send_fds(_requests(), [b"!"], [theirs.fileno(), 2, *pass_fds])
        self._waiter.send((env, os.getcwd()))
        self.pid, self.returncode = self._waiter.recv(), None
        self._reading = threading.Lock()

    def poll(self):
        with self._reading:
            if self.returncode is None and self._waiter.poll():
                self.returncode = self._waiter.recv()
        return self.returncode

    def wait(self, seconds):
        if not self._waiter.poll(seconds):  # once the waiter has ended, this is always true
            raise subprocess.TimeoutExpired("keeper", seconds)
        return self.poll()

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


@functools.cache
def _requests():
    """Start the process to fork from, and return its socket. It ends when this process does."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-u", __file__]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.Popen(command, env=environment, stdin=theirs, stdout=subprocess.DEVNULL, start_new_session=True)
    return ours


def _fork_on_request():
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that nobody has to wait for the waiters
    gc.freeze()
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            requests.close()
            _start_and_wait(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _start_and_wait(replies, stderr, channel, lifeline):
    """Fork a keeper, and send its id and then its exit code, which only its parent can learn."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    rank = Connection(replies)
    environment, folder = rank.recv()
    if (keeper := os.fork()) == 0:
        rank.close()
        _be_keeper(environment, folder, stderr, channel, lifeline)
    for descriptor in (stderr, channel, lifeline):
        os.close(descriptor)
    with contextlib.suppress(ConnectionError):
        rank.send(keeper)
        rank.send(os.waitstatus_to_exitcode(os.waitpid(keeper, 0)[1]))
    os._exit(0)


def _be_keeper(environment, folder, stderr, channel, lifeline):
    os.setsid()
    os.chdir(folder)
    os.dup2(stderr, 2)
    os.close(stderr)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = map(os.path.abspath, environment["PYTHONPATH"].split(os.pathsep))
    importlib.invalidate_caches()
    server.serve(channel, lifeline)
    sys.exit()


if __name__ == "__main__":
    _fork_on_request()
