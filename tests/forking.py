"""torchrun and its ranks as forks of a process that has imported torch, which is most of what a tiny job costs.

They are still separate processes, with torchrun's own agent, store, sessions and signals.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback

from tests import shortcuts

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "torch.distributed.run", "minirl.cli", "minirl.build"])


class Torchrun:
    """Enough of `subprocess.Popen`."""

    def __init__(self, arguments, cwd, environment, log):
        self._process = _context.Process(target=_agent, args=(arguments, cwd, environment, log))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def wait(self, seconds=None):
        self._process.join(seconds)
        assert self.returncode is not None, "torchrun is still running"


def _agent(arguments, cwd, environment, log):
    import torch.distributed.run
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    gc.freeze()  # a collection would touch, and so copy, every page of the process that it is forked from
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    SubprocessHandler._popen = lambda self, command, environment: _Rank(command, env=environment)
    torch.distributed.run.main(arguments)


class _Rank(subprocess.Popen):
    def _execute_child(self, command, executable, preexec_fn, close_fds, pass_fds, cwd, environment, *_):
        self.pid, self._child_created = os.fork(), True
        if self.pid == 0:
            os._exit(_run(command[2:], environment))  # after "python -u"


def _run(arguments, environment):
    import torch

    torch.set_num_threads(1)  # a fork loses torch's thread pool, and autograd's threads would race to make another
    os.setsid()
    os.closerange(3, 4096)  # or the store's socket would outlive torchrun
    os.environ.clear()
    os.environ.update(environment)
    shortcuts.take()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv, run = (
        (list(arguments[1:]), runpy.run_module) if arguments[0] == "-m" else (list(arguments), runpy.run_path)
    )
    try:
        run(sys.argv[0], run_name="__main__")
        return 0
    except SystemExit as stop:
        return stop.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        threading._shutdown()  # as the interpreter does, so that a thread which would hang its exit shows
