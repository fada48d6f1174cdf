"""Time whole steps of `torchrun train.py`, and print a JSON line for each case.

    python bench/step_time.py CASE [CASE ...] [--trace] [--steps 3] [--ranks 1] [--section.key=VALUE ...]

It exits with 1 if a case is slower than its limit on an H100. A limit that is a multiple of `math` needs that first.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from launch import BENCH, as_ppo, run, settings
from profile_summary import summarise

TRL_SFT_GIB = 60.7  # by trl_baseline.py
LEAST_BUSY = 0.9
# None occurs, so the work stays the same. But 7% of the tokens could complete the last, and lead to a look at the text.
STOP_STRINGS = ("</search>", "</answer>", "Question: w2")
Result = dict[str, Any]


class Case(NamedTuple):
    workload: str
    flags: tuple[str, ...] = ()
    is_within_limit: Callable[[Result, dict[str, Result]], bool] = lambda own, earlier: True
    cycle: int = 1
    """Steps that differ by design, and count as one: in the warm-up, and by their mean."""
    least_steps: int = 3
    """A figure needs this many timed steps. One is enough where a step takes over 20 s."""


def times_math(factor: float) -> Callable[[Result, dict[str, Result]], bool]:
    return lambda own, earlier: own["seconds"] <= factor * earlier["math"]["seconds"]


CASES = {
    "tiny": Case("tiny"),
    "math": Case(
        "math", is_within_limit=lambda own, _: own["seconds"] <= 4.5 and own["launch_to_first_step_seconds"] <= 90
    ),
    "long": Case("long", is_within_limit=lambda own, _: own["seconds"] <= 7.8),
    "reason": Case("reason", is_within_limit=lambda own, _: own["seconds"] <= 30, least_steps=1),
    "long-7b": Case("long-7b"),
    "moe": Case("moe"),
    "hybrid": Case("hybrid", is_within_limit=lambda own, _: own["seconds"] <= 9),
    "sft": Case(
        "sft",
        is_within_limit=lambda own, _: own["tokens_per_second"] >= 51_000 and own["peak_gib"] < TRL_SFT_GIB,
    ),
    "carried": Case(
        "math",
        ("--rollout.extra-groups=96", "--rollout.max-staleness=3", "--system.kv-pool-tokens=400000"),
        lambda own, _: own["tokens_per_second"] >= 25_000,
        cycle=4,
    ),
    "carried-auto": Case("math", ("--rollout.extra-groups=auto",), cycle=5),
    "reason-carried": Case(
        "reason",
        ("--rollout.extra-groups=auto",),
        lambda own, _: own["tokens_per_second"] >= 14_000,
        cycle=5,
        least_steps=1,
    ),
    "math-ppo": Case("math", is_within_limit=times_math(2)),
    "math-stop": Case("math", ("--rollout.stop", *STOP_STRINGS), times_math(1.03)),
    "math-lora": Case("math", ("--lora.rank=32",), times_math(1.15)),
    "math-slow-reward": Case(
        "math", (f"--reward.functions={BENCH / 'reward.py'}:slow_parity", "--reward.workers=8"), times_math(1.1)
    ),
    "math-10x": Case("math", ("--rollout.prompts-per-step=320",), times_math(10)),
}


def mean_of(key: str, steps: list[dict[str, float]]) -> float:
    return statistics.fmean(step[key] for step in steps if key in step)


def measure(name: str, args: argparse.Namespace, overrides: list[str]) -> Result:
    case = CASES[name]
    last = case.cycle * (1 + (args.steps or case.least_steps))
    flags = [
        *settings(case.workload, args.folder, steps=1000),
        *case.flags,
        f"--run.trace-step={(last + 1) * args.trace}",
    ]
    flags += as_ppo(case.workload, args.folder) if name == "math-ppo" else []
    with tempfile.TemporaryDirectory() as run_dir:
        lines, launch_seconds = run([*flags, *overrides], args.ranks, Path(run_dir), last + args.trace)
        profile = summarise(Path(run_dir, "trace.json")) if args.trace else {}
    steps = lines[case.cycle : last]
    cycles = [steps[first : first + case.cycle] for first in range(0, len(steps), case.cycle)]
    timed = [key for key in steps[0] if key.endswith("seconds") or key in ("decode_batch", "mfu", "staleness")]
    result = {key: round(statistics.median(mean_of(key, cycle) for cycle in cycles), 3) for key in timed}
    tokens = sum(step.get("completion_tokens") or step["tokens"] for step in steps)
    return result | {
        "tokens": tokens // len(steps),
        "tokens_per_second": round(tokens / sum(step["seconds"] for step in steps)),
        "peak_gib": round(lines[-1]["peak_gib"], 1),
        "launch_to_first_step_seconds": round(launch_seconds, 1),
        **profile,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--trace", action="store_true", help="profile one step more")
    parser.add_argument(
        "--steps", type=int, help="to time after the warm-up; the default and least is 3, or 1 on reason"
    )
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="where workloads are kept")
    args, overrides = parser.parse_known_args()
    least_steps = max(CASES[name].least_steps for name in args.cases)
    if args.steps is not None and args.steps < least_steps:
        parser.error(f"--steps must be at least {least_steps} for these cases")
    if any(name.startswith("math-") and "math" not in args.cases[:place] for place, name in enumerate(args.cases)):
        parser.error("the cases that begin with math- are held against math, so give that first")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"

    results: dict[str, Result] = {}
    for name in args.cases:
        results[name] = result = measure(name, args, overrides)
        print(json.dumps({"case": name, "device": device, "torch": torch.__version__} | result), flush=True)
    missed = [name for name, own in results.items() if not CASES[name].is_within_limit(own, results)]
    if results.get("math", {}).get("busy", 1) < LEAST_BUSY:
        missed.append("math, in the share of time that the card is busy")
    if missed and "H100" in device:
        sys.exit(f"These are over their limits: {', '.join(missed)}")


if __name__ == "__main__":
    main()
