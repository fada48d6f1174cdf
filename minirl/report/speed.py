"""How fast a run goes: each step's speed metrics, a profiler's trace, and a closing word on the largest waste."""

import contextlib
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from minirl.clock import clock
from minirl.engine.plan import Plan, Setup
from minirl.progress import computing, progress
from minirl.report.reporter import Metrics

_PRODUCT_SIDE = {"cuda": 4096, "cpu": 512}
_WORTH_A_WORD = 0.05  # of the time
Reading = Mapping[str, float]  # of one rank's clock, for one step


class Speed:
    def __init__(self, setup: Setup, plan: Plan, device: torch.device) -> None:
        self._setup, self._plan, self._device = setup, plan, device
        self._best_flops = _product_flops(device, plan.torch_dtype)
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._steps = 0

    def reading(self) -> Reading:
        """Stops the clock."""
        seconds = {f"{account}_seconds": value for account, value in clock.stop().items()}
        counts = {name: clock.counts[name] for name in ("flops", "decode_steps", "decode_rows")}
        return {"seconds": sum(seconds.values())} | seconds | counts | {"best_flops": self._best_flops}

    def metrics(self, readings: Sequence[Reading], tokens: int) -> Metrics:
        """From every rank's reading of a step that trained on `tokens`."""
        mean = {name: statistics.fmean(reading[name] for reading in readings) for name in readings[0]}
        if self._steps == 1:
            self._totals.clear()  # the first step compiles
        self._steps += 1
        for name, value in mean.items():
            self._totals[name] += value
        flops = mean["flops"] / mean["seconds"]
        metrics = {name: value for name, value in mean.items() if name.endswith("seconds")}
        metrics |= {"tokens_per_second": tokens / mean["seconds"], "tflops": flops / 1e12}
        metrics |= {"mfu": flops / mean["best_flops"]}
        return metrics | ({"decode_batch": _batch(mean)} if self._setup.samples else {})

    def verdict(self) -> str | None:
        return largest_waste(self._totals, self._setup, self._plan) if self._steps else None


def largest_waste(totals: Reading, setup: Setup, plan: Plan) -> str:
    seconds, what, remedy = max(_wastes(totals, setup, plan))
    if (share := seconds / totals["seconds"]) < _WORTH_A_WORD:
        return f"No waste that a setting could address took {_WORTH_A_WORD:.0%} of the steps' time."
    return f"The largest waste, {share:.0%} of the steps' time, was {what}. {remedy}."


def _wastes(totals: Reading, setup: Setup, plan: Plan) -> Iterator[tuple[float, str, str]]:
    """Each with its seconds, and what to do about it."""
    rollout, blocks = setup.config.rollout, setup.shapes["policy"].blocks
    room = "needs more memory: more cards, or a higher system.memory_limit_gib"
    again = min(plan.activation_checkpointing / blocks, 1)  # a forward pass is a third of the usual work
    yield (
        totals["backward_seconds"] * again / (3 + again),
        "computing activations again",
        f"A lower system.activation_checkpointing {room}",
    )
    yield (
        totals["optimizer_seconds"] * (plan.optimizer_state == "host"),
        "streaming Adam's state from the host",
        f'optim.state = "8bit" has a quarter of the bytes, and system.optimizer_state = "card" {room}',
    )
    evens_out = "rollout.prompts_per_step" if setup.samples else "data.tokens_per_step"
    yield totals["rank_wait_seconds"], "waiting for other ranks", f"A higher {evens_out} evens out their work"
    if not setup.samples:
        return
    yield totals["reward_wait_seconds"], "waiting for rewards", "Raise reward.workers"
    yield (
        totals["refresh_seconds"] * (plan.sampler_memory == "release"),
        "setting the sampler up again",
        f'system.sampler_memory = "keep" {room}',
    )
    batch, most = _batch(totals), min(plan.decode_batch, setup.episodes)
    if plan.kv_pool_tokens < most * setup.longest_row + batch * rollout.max_new_tokens:
        remedy = f"A higher system.kv_pool_tokens {room}"
    else:
        remedy = "A higher rollout.extra_groups keeps it fuller, by carrying long completions into the next step"
    thin = f"decoding a batch that held {batch:.0f} of {most} sequences on average"
    yield totals["decode_seconds"] * (1 - batch / most), thin, remedy


def _batch(reading: Reading) -> float:
    return reading["decode_rows"] / (reading["decode_steps"] or 1)


def _product_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate that the device reaches in a large product."""
    side, repeats, best = _PRODUCT_SIDE[device.type], 8 if device.type == "cuda" else 1, math.inf
    x = torch.linspace(-1, 1, side * side, device=device).mul_(1e4).sin_().view(side, side).to(dtype)
    for _ in range(3):
        began = time.perf_counter()
        for _ in range(repeats):
            product = x @ x
        product[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * side**3 * repeats / best


@contextlib.contextmanager
def traced(path: Path, device: torch.device) -> Iterator[None]:
    """Write a trace of what runs inside, for Perfetto or chrome://tracing."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    with contextlib.ExitStack() as stack:
        with profile(activities=activities) as profiler:
            with torch.profiler.record_function("step"):
                yield
            stack.enter_context(progress.shown_by(computing()))
        profiler.export_chrome_trace(str(path))
