"""Whether partial rollouts get more of GSM8K's test set right than plain ones, after the same time in training.

    pip install transformers matplotlib
    python bench/gsm8k_partial.py TRAIN.jsonl TEST.jsonl [--seeds 0 1 2] [--seconds 150] [--section.key=VALUE ...]

The recipe `gsm8k-granite` trains at a constant rate, one run at a time, until its steps have taken the seconds. Those
include step 1, for which a short run has filled the compiler's cache. The exports are judged as in `gsm8k.py`, in any
format. The script prints JSON lines, whose standard errors are over the seeds. It exits with 1 unless partial rollouts
lead by more than two of those.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from gsm8k import RECIPE, judge
from launch import read_lines

from minirl import recipe
from minirl.checkpoint.run_folder import RunFolder
from minirl.cli.export import export_checkpoint

WAYS = {"plain": "--rollout.extra-groups=0", "partial": "--rollout.extra-groups=auto"}
ENDLESS = "--run.steps=100000", "--optim.schedule=constant", "--run.save-every=0", "--data.eval"


def train_for(seconds: float, flags: list[str], folder: Path) -> dict[str, Any]:
    """Stop a run, which then saves, once its steps have taken this long. Return how far its checkpoint has got."""
    command, log = [sys.executable, "-m", "minirl", "train", *flags, f"--run.dir={folder}"], folder / "metrics.jsonl"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            print(line, end="", file=sys.stderr, flush=True)
            if line.startswith("step ") and seconds_in(steps := read_lines(log)) >= seconds and steps:
                run.terminate()
                run.stdout.read()
    if not (saved := RunFolder(folder).checkpoints.steps()) or seconds_in(read_lines(log)) < seconds:
        sys.exit(f"The run in {folder} has failed.")
    return {"steps": saved[0], "seconds": round(seconds_in(read_lines(log)[: saved[0]]), 1)}


def seconds_in(steps: list[dict[str, float]]) -> float:
    return sum(step["seconds"] for step in steps)


def mean_and_error(values: list[float]) -> tuple[float, float]:
    return statistics.fmean(values), statistics.stdev(values) / len(values) ** 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=150)
    parser.add_argument("--output", type=Path, default=Path("runs/gsm8k-partial"))
    args, overrides = parser.parse_known_args()
    if len(set(args.seeds)) < 2 or args.output.exists():
        parser.error("it takes two seeds or more, and an --output that does not exist yet")
    flags = [RECIPE, f"--data.train={args.train}", *ENDLESS, *overrides]
    config, rows = recipe.parse(flags), read_lines(args.test)

    accuracies: dict[str, list[float]] = {way: [] for way in WAYS}
    for way, flag in WAYS.items():
        train_for(0, [*flags, flag], args.output / f"{way}-warm-up")
        for seed in args.seeds:
            folder = args.output / f"{way}-{seed}"
            reached = train_for(args.seconds, [*flags, flag, f"--run.seed={seed}"], folder)
            marks = judge(export_checkpoint(folder, "last", None, "auto"), config, rows, folder / "answers.json")
            accuracies[way].append(statistics.fmean(marks["any_format"]))
            print(json.dumps({"way": way, "seed": seed, **reached, "accuracy": accuracies[way][-1]}), flush=True)

    leads = [partial - plain for partial, plain in zip(accuracies["partial"], accuracies["plain"], strict=True)]
    summary = {name: mean_and_error(values) for name, values in (accuracies | {"lead": leads}).items()}
    print(json.dumps(summary))
    if summary["lead"][0] <= 2 * summary["lead"][1]:
        sys.exit("Partial rollouts do not lead by more than two standard errors.")


if __name__ == "__main__":
    main()
