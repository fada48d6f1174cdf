"""Where a step's time goes: each rank's clock, the speed metrics that follow from them, and a profiler's trace.

The clock watches the phases that the code opens, and the innermost that it knows pays. On a GPU a change of account is
a mark in the GPU's queue. So the times are the GPU's, and taking them never makes the host wait.
"""

import contextlib
import itertools
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from minirl.algorithms import Role
from minirl.utils.errors import SharedError, Stopped
from minirl.utils.phases import Phase, Watcher
from minirl.watchdog.progress import progress

ACCOUNTS = (
    *("refresh", "prefill", "decode", "reward_wait", "environment_wait", "rank_wait"),
    *("scoring", "backward", "optimizer", "other"),
)
# A phase pays into the account of its own name, or into the one given here.
_ACCOUNT_OF = {name: name for name in ACCOUNTS} | {"rollout": "decode"} | dict.fromkeys(get_args(Role), "scoring")
_MATMUL_SIZE = {"cuda": 4096, "cpu": 512}
_TRACE_SECONDS = 1800  # to stop the profiler and to write, which can take far longer than the step
Reading = Mapping[str, float]  # one rank's seconds and counts, for one step


class Clock(Watcher):
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[tuple[str, Any]] = []  # each account runs from its mark to the next
        self._outer_accounts: dict[Phase, str] = {}
        self._thread: threading.Thread | None = None  # between steps, and in other threads, nothing is timed

    def start(self) -> None:
        self._marks.clear()
        self._outer_accounts.clear()
        self._thread = threading.current_thread()
        self._mark("other")

    def begin(self, phase: Phase) -> None:
        if threading.current_thread() is not self._thread:
            return
        outer = self._marks[-1][0]
        if (account := _ACCOUNT_OF.get(phase.name, outer)) != outer:
            self._outer_accounts[phase] = outer
            self._mark(account)

    def end(self, phase: Phase) -> None:
        if phase in self._outer_accounts:
            self._mark(self._outer_accounts.pop(phase))

    def stop(self) -> dict[str, float]:
        """Wait for the GPU, and return the seconds in each account."""
        self._mark("other")
        self._thread = None
        if self._on_gpu:
            self._marks[-1][1].synchronize()
        seconds = dict.fromkeys(ACCOUNTS, 0.0)
        for (account, begin), (_, end) in itertools.pairwise(self._marks):
            seconds[account] += begin.elapsed_time(end) / 1000 if self._on_gpu else end - begin
        return seconds

    def _mark(self, account: str) -> None:
        if self._on_gpu:
            self._marks.append((account, event := torch.cuda.Event(enable_timing=True)))
            event.record()
        else:
            self._marks.append((account, time.perf_counter()))


class Speed:
    def __init__(self, device: torch.device, dtype: torch.dtype, counts: Sequence[Counter[str]]) -> None:
        """`counts` are those in which the models and the sampler add up their work."""
        self.clock = Clock(device)
        self._counts = counts
        self._peak_flops = _matmul_flops(device, dtype)
        self._readings: list[Reading] = []

    def start(self) -> None:
        for counts in self._counts:
            counts.clear()
        self.clock.start()

    def stop(self) -> Reading:
        reading = {f"{account}_seconds": seconds for account, seconds in self.clock.stop().items()}
        return {"seconds": sum(reading.values()), **reading, **_sum(self._counts), "peak_flops": self._peak_flops}

    def metrics(self, readings: Sequence[Reading], tokens: int, traced: bool) -> dict[str, float]:
        """Return the speed metrics, from every rank's reading of a step that trained on `tokens`."""
        mean = defaultdict(float, {name: total / len(readings) for name, total in _sum(readings).items()})
        if not traced:
            self._readings.append(mean)
        flops = mean["flops"] / mean["seconds"]
        metrics = {name: value for name, value in mean.items() if name.endswith("seconds")}
        metrics["tokens_per_second"] = tokens / mean["seconds"]
        metrics["tflops"] = flops / 1e12
        metrics["mfu"] = flops / mean["peak_flops"]
        if mean["decode_steps"]:
            metrics["decode_batch"] = mean["decode_rows"] / mean["decode_steps"]
        return metrics

    def totals(self) -> Reading:
        """Return the sums over the steps, leaving out a traced one, and the first, which compiles, if others follow.

        The steps for which the first one sampled ahead are left out with it.
        """
        later = self._readings[1:]
        if later and self._readings[0]["decode_steps"]:
            later = list(itertools.dropwhile(lambda reading: not reading["decode_steps"], later))
        return _sum(later or self._readings)


def _sum(readings: Sequence[Reading]) -> Reading:
    totals: defaultdict[str, float] = defaultdict(float)
    for reading in readings:
        for name, value in reading.items():
            totals[name] += value
    return totals


def _matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the FLOP/s that the device reaches in a large matrix product. `mfu` is a share of that."""
    side = _MATMUL_SIZE[device.type]
    repeats = 8 if device.type == "cuda" else 1
    best = math.inf
    x = torch.linspace(-1, 1, side * side, device=device).mul_(1e4).sin_().view(side, side).to(dtype)
    for _ in range(3):
        began = time.perf_counter()
        for _ in range(repeats):
            product = x @ x
        product[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * side**3 * repeats / best


@contextlib.contextmanager
def traced(path: Path, device: torch.device, notes: list[str]) -> Iterator[None]:
    """Write a trace of what runs inside to `path`, and add to `notes` whether that worked."""
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if device.type == "cuda" else [ProfilerActivity.CPU]
    with profile(activities=activities) as profiler:
        try:
            with record_function("step"):
                yield
        except (Stopped, SharedError):  # the run will still save
            progress.enter("trace", trusted_seconds=_TRACE_SECONDS)
            raise
        progress.enter("trace", trusted_seconds=_TRACE_SECONDS)
    draft = path.with_suffix(".partial")
    try:
        profiler.export_chrome_trace(str(draft))  # if it fails, it may only leave no file
        draft.replace(path)
        notes.append(f"This step's trace is in {path}")
    except OSError as error:
        notes.append(f"warning: this step's trace could not be written to {path}: {error.strerror}.")
    progress.tick_save()  # a save in the background has been held up too
