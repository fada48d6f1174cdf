"""Progress bars on a terminal. A thread draws them from `progress`, so no other code ever waits for them."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

from tqdm import tqdm

from minirl.utils.phases import Phase
from minirl.watchdog.progress import progress

_BAR_FORMAT = "{desc:<14}{percentage:3.0f}% |{bar}| {n}/{total}, {remaining} left"
_SECONDS_BETWEEN_DRAWINGS = 0.2
_SMOOTHING = 0.1  # the time left goes by about the last ten steps, since with partial rollouts only some of them sample
_new_bar = functools.partial(
    tqdm, bar_format=_BAR_FORMAT, mininterval=0, smoothing=_SMOOTHING, leave=False, dynamic_ncols=True
)


@contextlib.contextmanager
def progress_bars(speaks: bool) -> Iterator[None]:
    if not (speaks and sys.stdout.isatty() and sys.stderr.isatty()):
        yield
        return
    closing = threading.Event()
    thread = threading.Thread(target=_draw, args=(closing,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        closing.set()
        thread.join(timeout=1)


def _draw(closing: threading.Event) -> None:
    bars: dict[Phase, tqdm[NoReturn]] = {}
    with contextlib.suppress(OSError):  # the terminal has gone
        while not closing.wait(_SECONDS_BETWEEN_DRAWINGS):
            phases = [phase for phase in progress.open_phases if phase.total > 1]
            for ended in reversed([phase for phase in bars if phase not in phases]):
                bars.pop(ended).close()
            for phase in phases:
                if phase not in bars:
                    bars[phase] = _new_bar(desc=phase.name, total=phase.total, initial=phase.done)
                if newly_done := phase.done - bars[phase].n:  # an empty update would count as time for nothing
                    bars[phase].update(newly_done)
        for bar in reversed(bars.values()):
            bar.close()
