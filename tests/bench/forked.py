"""The Python commands that scripts start, run as forks of a process that has already imported torch."""

import os
import subprocess
import sys

from tests import forking, tiny


class ForkedPopen:
    """This is enough of `subprocess.Popen` for a command whose output is read as text from a pipe."""

    def __init__(self, command, stdout, text, stderr=None):
        assert command[0] == sys.executable and stdout == subprocess.PIPE and text
        reader, writer = forking._context.Pipe(duplex=False)
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        arguments = list(map(str, command[1:])), environment, writer, stderr == subprocess.STDOUT
        self._process = forking._context.Process(target=_python, args=arguments)
        with reader, writer:
            self._process.start()
            self.stdout = os.fdopen(os.dup(reader.fileno()))
        self.pid, self.terminate = self._process.pid, self._process.terminate

    @property
    def returncode(self):
        return self._process.exitcode

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error:
            self.terminate()
        self.stdout.close()
        self._process.join()


def _python(arguments, environment, writer, with_stderr):
    os.dup2(writer.fileno(), 1)
    writer.close()
    if with_stderr:
        os.dup2(1, 2)
    if arguments[:2] == ["-m", "torch.distributed.run"]:
        forking._agent(arguments[2:], tiny.ROOT, environment, "/dev/stdout")
        return
    sys.exit(forking._run(arguments, environment))
