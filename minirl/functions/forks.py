"""A child of `os.fork()` in the user's code must end there. If it came back, it would go on as a second worker."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def forks_end_here() -> Iterator[None]:
    """A process that was forked inside the block exits as it leaves it, with the code that a script would have."""
    pid, error = os.getpid(), None
    try:
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        if os.getpid() != pid:
            code = 1
            try:
                code = _exit_code(error)
                sys.stdout.flush()
            finally:
                os._exit(code)


def _exit_code(error: BaseException | None) -> int:
    if error is None:
        return 0
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return (error.code or 0) % 256
    traceback.print_exception(error)
    return 1
