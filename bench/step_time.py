"""Time whole steps of `torchrun train.py` on a workload, and print one JSON line.

    python bench/step_time.py math [--steps 5] [--ranks 1] [--section.key VALUE ...]

The first step is warm-up. Exits with 1 if the median step misses the workload's bar on an H100.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import torch
from launch import run, settings
from workload import WORKLOADS

H100_BAR_SECONDS = {"math": 8.0, "long": 14.0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=[name for name in WORKLOADS if name != "sft"])
    parser.add_argument("--steps", type=int, default=5, help="warm-up included; at least 4")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="where workloads are kept")
    args, overrides = parser.parse_known_args()
    if args.steps < 4:
        parser.error("a figure takes a warm-up step and at least three more")

    (_, *steps), (first_step, *_) = run([*settings(args.workload, args.folder, args.steps), *overrides], args.ranks)

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    result = {"workload": args.workload, "device": device, "ranks": args.ranks, "torch": torch.__version__}
    for name in ("seconds", "rollout_seconds", "update_seconds", "completion_tokens", "logprob_gap"):
        result[name] = round(statistics.median(step[name] for step in steps), 4)
    result |= {"peak_reserved_gib": steps[-1].get("peak_gib"), "launch_to_first_step_seconds": round(first_step, 1)}
    print(json.dumps(result))
    if "H100" in device and result["seconds"] > (bar := H100_BAR_SECONDS.get(args.workload, float("inf"))):
        sys.exit(f"{args.workload} misses its bar of {bar} seconds a step.")


if __name__ == "__main__":
    main()
