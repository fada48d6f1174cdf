"""Measure how long one checkpoint holds up training, and print one JSON line.

    python bench/save_pause.py math [--section.key VALUE ...]

Step 1 is warm-up, steps 2 to 6 give the usual time between steps, and the save begins after step 6.
The pause is all that the next five steps take beyond the usual, so it includes any slowing while the
save goes on in the background. Exits with 1 if it misses the bar on an H100.
"""

import argparse
import json
import statistics
import sys
from itertools import pairwise
from pathlib import Path

import torch
from launch import run, settings

SAVED, STEPS = 6, 11
H100_BAR_SECONDS = 10.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=["tiny", "math"], help="these have steps of even length")
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="where workloads are kept")
    args, overrides = parser.parse_known_args()

    saving = [f"--run.save-every={SAVED}", "--run.keep-checkpoints=1"]
    _, step_ends = run([*settings(args.workload, args.folder, STEPS), *saving, *overrides], ranks=1)
    gaps = [later - earlier for earlier, later in pairwise(step_ends)]
    usual, after = statistics.median(gaps[: SAVED - 1]), gaps[SAVED - 1 :]
    pause = sum(after) - usual * len(after)

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    result = {"workload": args.workload, "device": device, "pause_seconds": round(pause, 2)}
    print(json.dumps(result | {"usual_step": round(usual, 2), "steps_after_save": [round(gap, 2) for gap in after]}))
    if "H100" in device and pause > H100_BAR_SECONDS:
        sys.exit(f"The pause misses its bar of {H100_BAR_SECONDS} seconds.")


if __name__ == "__main__":
    main()
