"""Whether partial rollouts get more of GSM8K's test set right than plain ones, after the same time in training.

    pip install transformers matplotlib
    python bench/gsm8k_partial.py TRAIN.jsonl TEST.jsonl [--seeds 0 1 2] [--seconds 150] [--section.key=VALUE ...]

The recipe `gsm8k-granite` trains at a constant rate, one run at a time, until its steps have taken the seconds. Those
include step 1, for which a short run has filled the compiler's cache. Then the exports are judged as in `gsm8k.py`, in
any format. The script prints JSON lines, whose standard errors are over the seeds. It exits with 1 unless partial
rollouts lead, by a one-sided t-test at 5%. After a failure, the same command keeps the runs that were finished.
"""

import argparse
import json
import shutil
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
CRITICAL_T = {2: 6.31, 3: 2.92, 4: 2.35, 5: 2.13, 6: 2.02}  # by the number of seeds; more are held to the last
LEAST_STEPS = 2  # the second is the first to prefill partial rollouts


def train_for(seconds: float, flags: list[str], folder: Path) -> dict[str, Any]:
    """Stop a run, which then saves, once its steps have taken this long. Return how far its checkpoint has got."""
    command, log = [sys.executable, "-m", "minirl", "train", *flags, f"--run.dir={folder}"], folder / "metrics.jsonl"

    def is_long_enough() -> bool:
        metrics = read_lines(log)
        return len(metrics) >= LEAST_STEPS and seconds_in(metrics) >= seconds

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            print(line, end="", file=sys.stderr, flush=True)
            if line.startswith("step ") and log.exists() and is_long_enough():
                run.terminate()
                run.stdout.read()
    if not (saved := RunFolder(folder).checkpoints.steps()) or not is_long_enough():
        sys.exit(f"The run in {folder} has failed.")
    return {"steps": saved[0], "seconds": round(seconds_in(read_lines(log)[: saved[0]]), 1)}


def trained(seconds: float, flags: list[str], folder: Path) -> dict[str, Any]:
    """Train and export, unless that was done before. Return the steps, their seconds, and the model's folder."""
    record, asked = folder / "reached.json", {"least_seconds": seconds, "flags": flags}
    if not record.exists():
        shutil.rmtree(folder, ignore_errors=True)
        reached = train_for(seconds, flags, folder) | {"model": str(export_checkpoint(folder, "last", None, "auto"))}
        shutil.rmtree(folder / "checkpoints")
        record.write_text(json.dumps([asked, reached]))
    asked_then, reached = json.loads(record.read_text())
    if asked_then != asked:
        sys.exit(f"The run in {folder} had other settings. Give another --output.")
    return reached


def seconds_in(metrics: list[dict[str, float]]) -> float:
    return sum(step["seconds"] for step in metrics)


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
    if len(seeds := sorted(set(args.seeds))) < 2:
        parser.error("it takes two seeds or more")
    flags = [RECIPE, f"--data.train={args.train}", *ENDLESS, *overrides]
    config, rows = recipe.parse(flags), read_lines(args.test)

    for way, flag in WAYS.items():
        trained(0, [*flags, flag], args.output / f"{way}-warm-up")
    # All runs come first. The judge would hold on to GPU memory, and a run plans by what is free.
    runs = {
        (way, seed): trained(args.seconds, [*flags, flag, f"--run.seed={seed}"], args.output / f"{way}-{seed}")
        for seed in seeds
        for way, flag in WAYS.items()
    }
    accuracies: dict[str, list[float]] = {way: [] for way in WAYS}
    for (way, seed), reached in runs.items():
        marks = judge(reached["model"], config, rows, args.output / f"{way}-{seed}" / "answers.json")
        accuracies[way].append(statistics.fmean(marks["any_format"]))
        print(json.dumps({"way": way, "seed": seed, **reached, "accuracy": accuracies[way][-1]}), flush=True)

    leads = [partial - plain for partial, plain in zip(accuracies["partial"], accuracies["plain"], strict=True)]
    summary = {name: mean_and_error(values) for name, values in (accuracies | {"lead": leads}).items()}
    print(json.dumps(summary))
    (lead, error), critical = summary["lead"], CRITICAL_T[min(len(seeds), max(CRITICAL_T))]
    if lead <= critical * error:
        sys.exit(f"Partial rollouts do not lead by more than {critical} standard errors.")


if __name__ == "__main__":
    main()
