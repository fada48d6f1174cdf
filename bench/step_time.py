"""Time whole steps of `torchrun train.py` on a workload, and print a JSON line for each run.

    python bench/step_time.py math [--ppo] [--steps 5] [--ranks 1] [--section.key VALUE ...]

The first step is warm-up. Exits with 1 if the median step misses its bar on an H100.
"""

import argparse
import json
import math
import statistics
import sys
from pathlib import Path

import torch
from launch import as_ppo, run, settings
from workload import WORKLOADS

H100_BAR_SECONDS = {"math": 8.0, "long": 14.0}
PPO_BAR = 2.0  # times GRPO's step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=[name for name in WORKLOADS if name != "sft"])
    parser.add_argument("--ppo", action="store_true", help="time PPO as well, after GRPO")
    parser.add_argument("--steps", type=int, default=5, help="warm-up included; at least 4")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="where workloads are kept")
    args, overrides = parser.parse_known_args()
    if args.steps < 4:
        parser.error("a figure takes a warm-up step and at least three more")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"

    def measure(name: str, flags: list[str], bar: float) -> float:
        flags = [*settings(args.workload, args.folder, args.steps), *flags, *overrides]
        (_, *steps), (first_step, *_) = run(flags, args.ranks)
        result = {"workload": name, "device": device, "ranks": args.ranks, "torch": torch.__version__}
        for key in ("seconds", "rollout_seconds", "update_seconds", "completion_tokens", "logprob_gap"):
            result[key] = round(statistics.median(step[key] for step in steps), 4)
        result["peak_reserved_gib"] = steps[-1].get("peak_gib")
        print(json.dumps(result | {"launch_to_first_step_seconds": round(first_step, 1)}), flush=True)
        if "H100" in device and result["seconds"] > bar:
            sys.exit(f"{name} misses its bar of {bar:.1f} seconds a step.")
        return result["seconds"]

    grpo = measure(args.workload, [], H100_BAR_SECONDS.get(args.workload, math.inf))
    if args.ppo:
        measure(f"{args.workload} by PPO", as_ppo(args.workload, args.folder), PPO_BAR * grpo)


if __name__ == "__main__":
    main()
