"""What this rank is doing, whether it is getting anywhere, and whether it has been asked to stop.

There is one `progress` in a process, as there is one set of signal handlers. It watches the phases that the code
opens. Nothing here communicates: `heartbeat.py` reads it and tells the watchdog.
"""

import contextlib
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, get_args

import torch
from torch import Tensor, nn

from minirl.algorithms import UPDATE_PHASES, Role
from minirl.utils.errors import STOP_SIGNALS, Stopped, UserError
from minirl.utils.phases import Phase, Watcher

# A verdict names the last of these that the rank entered. Other phases are parts of them.
NAMED_PHASES = {
    *("data", "rollout", "evaluation", "exchange", "report", "refresh", "measure", "save", "export", "finish"),
    *("advantages", "routes"),
    *get_args(Role),
    *UPDATE_PHASES.values(),
}


class Progress(Watcher):
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.step = 0
        self.phase = "start"
        self.trusted_seconds = 0.0
        self.ticks = 0  # pieces of work finished in this phase
        self.open_phases: list[Phase] = []  # on any thread
        self.saving: int | None = None  # the step whose checkpoint is being written in the background
        self.save_ticks = 0
        self.save_error = ""  # the traceback, if that save has crashed
        self.stop_signal = 0
        self.on_change: Callable[[], None] = lambda: None
        self.on_tick: Callable[[], None] = lambda: None
        self._may_stop: Callable[[], bool] = lambda: True
        self._queued_on_gpu: deque[torch.cuda.Event] = deque(maxlen=100_000)

    def begin(self, phase: Phase) -> None:
        if phase.name in NAMED_PHASES and not any(outer.name == phase.name for outer in list(self.open_phases)):
            self.enter(phase.name)
        self.open_phases.append(phase)

    def end(self, phase: Phase) -> None:
        with contextlib.suppress(ValueError):  # a worker's thread can outlast a reset
            self.open_phases.remove(phase)

    def enter(self, name: str, trusted_seconds: float = 0.0) -> None:
        """Name the current phase. One that holds the GIL, so that no probe is read, may last for `trusted_seconds`."""
        self.phase, self.trusted_seconds = name, trusted_seconds
        self.ticks = 0
        self.on_change()

    def tick(self, result: Tensor | None = None) -> None:
        """Count a piece of work. If its `result` is on a GPU, it counts once the GPU has got that far."""
        self.on_tick()
        if result is None or not result.is_cuda:
            self.ticks += 1
        elif not torch.cuda.is_current_stream_capturing():
            self._queued_on_gpu.append(torch.cuda.current_stream().record_event())

    def tick_save(self) -> None:
        self.save_ticks += 1

    def follow_layers(self, layers: Iterable[nn.Module]) -> None:
        """Tick after each of a model's layers, in the forward pass and in the backward pass."""

        def hook(layer: nn.Module, inputs: Any, outputs: Tensor | tuple[Tensor, ...]) -> None:
            output = outputs[0] if isinstance(outputs, tuple) else outputs
            self.tick(output)
            if output.requires_grad:
                output.register_hook(self.tick)

        for layer in layers:
            layer.register_forward_hook(hook, prepend=True)

    def read_probes(self) -> float:
        """Return a number that changes whenever slow work, which cannot tick, gets anywhere."""
        return sum(phase.probe() for phase in list(self.open_phases) if phase.probe)

    def count_gpu_ticks(self, pause_seconds: float) -> None:
        """Count the work that is queued on the GPU now, as it finishes. That may be never, so give this a thread.

        It waits and does not poll. On a stuck GPU any CUDA call can block, and `query` would hold the GIL meanwhile.
        A wait keeps a core busy, so a pause comes first, in which the work has nearly always finished.
        """
        queued = self._queued_on_gpu
        count = len(queued)
        time.sleep(pause_seconds)
        for _ in range(count):
            queued.popleft().synchronize()
            self.ticks += 1

    @contextlib.contextmanager
    def catching_stop_signals(self, may_stop: Callable[[], bool]) -> Iterator[None]:
        """Inside, a signal only sets a flag for `check_stop`. Without torchrun, a second Ctrl-C ends the process."""

        def handle(number: int, frame: object) -> None:
            self.stop_signal = number
            if number == signal.SIGINT and "TORCHELASTIC_RUN_ID" not in os.environ:  # torchrun repeats signals
                signal.signal(number, signal.SIG_DFL)

        def is_ignored(number: int) -> bool:
            return number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN  # as under nohup

        previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS if not is_ignored(number)}
        self._may_stop = may_stop
        try:
            yield
        except Exception as error:
            if not isinstance(error, Stopped | UserError) and int(os.environ.get("WORLD_SIZE", 1)) > 1:
                previous.clear()  # the watchdog will end this rank, and torchrun's SIGTERM must not do so first
            raise
        finally:
            self._may_stop = lambda: True
            for number, handler in previous.items():
                signal.signal(number, handler)

    def check_stop(self) -> None:
        """Raise `Stopped` if a signal has asked for that, and the run can be saved as it is now."""
        if self.stop_signal and self._may_stop():
            raise Stopped(self.stop_signal)


progress = Progress()
