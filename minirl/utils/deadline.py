"""Work on a thread of its own: a save, or a call into a library whose own timeouts multiply with its retries."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_Task = tuple[list[Callable[[], Any]], Future[Any]]


class BackgroundThread:
    """A thread that, unlike an executor's, cannot delay an exit. Once this object is gone, it ends after its work."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        threading.Thread(target=_serve, args=(self._tasks,), daemon=True, name="background").start()
        weakref.finalize(self, self._tasks.put, None).atexit = False

    def submit(self, work: Callable[[], _Result]) -> Future[_Result]:
        """Start `work` once the earlier work is done. A caller may stop waiting for it."""
        outcome: Future[_Result] = Future()
        self._tasks.put(([work], outcome))
        return outcome


def in_background(work: Callable[[], _Result]) -> Future[_Result]:
    """Start `work` now, on a new thread."""
    return BackgroundThread().submit(work)


def _serve(tasks: SimpleQueue[_Task | None]) -> None:
    while task := tasks.get():
        _run(*task)
        del task  # an error's traceback can refer to the thread's owner, which could then never be freed


def _run(pending: list[Callable[[], Any]], outcome: Future[Any]) -> None:
    # The thread lets go of the work before it reports. To free a tensor while Python exits would abort the process.
    try:
        outcome.set_result(pending.pop()())
    except BaseException as error:
        outcome.set_exception(error)
