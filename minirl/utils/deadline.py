"""Work on a thread of its own: a save, or a call into a library whose own timeouts multiply with its retries."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")


def in_background(work: Callable[[], _Result]) -> Future[_Result]:
    """Start `work` in a thread that, unlike an executor's, cannot delay an exit. A caller may stop waiting for it."""
    outcome: Future[_Result] = Future()
    # The thread lets go of the work before it reports. To free a tensor while Python exits would abort the process.
    pending = [work]

    def run() -> None:
        try:
            outcome.set_result(pending.pop()())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome
