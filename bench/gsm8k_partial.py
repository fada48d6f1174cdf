"""Whether partial rollouts get more of GSM8K's test set right than plain ones, after the same time in training.

    pip install transformers matplotlib
    python bench/gsm8k_partial.py TRAIN.jsonl TEST.jsonl [--seeds 0 1 2] [--seconds 150] [--section.key=VALUE ...]

The recipe `gsm8k-granite` trains at a constant rate, one run at a time, until the seconds have passed. They count from
the start of step 1, for which a short run has compiled everything. The run's own sampler then answers the test
questions greedily, and those texts are marked as in `gsm8k.py`, in any format. The script prints a JSON line after each
run, and then one with the means and their standard errors over the seeds. It exits with 1 unless partial rollouts lead,
by a one-sided t-test at 5%. After a failure, the same command keeps the runs that were finished.
"""

import argparse
import gc
import json
import shutil
import statistics
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from gsm8k import RECIPE, mark
from launch import read_lines

from minirl import cli, rl
from minirl.config import Config

WAYS = {"plain": "--rollout.extra-groups=0", "partial": "--rollout.extra-groups=auto"}
ENDLESS = "--run.steps=100000", "--optim.schedule=constant", "--run.eval-every=0", "--run.keep-checkpoints=0"
CRITICAL_T = {2: 6.31, 3: 2.92, 4: 2.35, 5: 2.13, 6: 2.02}  # by the number of seeds; more are held to the last


class TimeIsUp(Exception):
    """This ends a run with no checkpoint and no export."""


def train_for(seconds: float, flags: list[str], folder: Path) -> None:
    """Begin steps until the seconds have passed, and then evaluate."""
    train_step, step_starts = rl.train_step, []

    def train_or_end(parts: rl.Parts, config: Config, state: rl.State, step: int) -> Any:
        step_starts.append(time.perf_counter())
        if step_starts[-1] - step_starts[0] > seconds:
            rl.evaluate(parts, config, step - 1)
            raise TimeIsUp
        return train_step(parts, config, state, step)

    with mock.patch.object(rl, "train_step", train_or_end), redirect_stdout(sys.stderr), suppress(TimeIsUp):
        cli.main(["train", *flags, f"--run.dir={folder}"])
    gc.collect()  # the next run needs the GPU's memory


def summarise(folder: Path, answers: list[str]) -> dict[str, Any]:
    """Return how far a run has got, and the share of the questions that it gets right, at its start and at its end."""
    steps = [line for line in read_lines(folder / "metrics.jsonl") if line["step"]]
    samples = read_lines(folder / "eval_samples.jsonl")

    def accuracy(step: int) -> float:
        texts = {sample["row_number"]: sample["completion"] for sample in samples if sample["step"] == step}
        return statistics.fmean(mark(list(texts.values()), [answers[row - 1] for row in texts])["any_format"])

    seconds, tokens = (sum(line[name] for line in steps) for name in ("seconds", "completion_tokens"))
    progress = {"steps": len(steps), "seconds": round(seconds, 1), "tokens_per_second": round(tokens / seconds)}
    return progress | {"at_start": accuracy(0), "accuracy": accuracy(len(steps))}


def result_of(seconds: float, flags: list[str], folder: Path, answers: list[str]) -> dict[str, Any]:
    """Train and evaluate, unless that was done before."""
    record, asked = folder / "result.json", {"seconds": seconds, "flags": flags}
    if not record.exists():
        shutil.rmtree(folder, ignore_errors=True)
        train_for(seconds, flags, folder)
        record.write_text(json.dumps([asked, summarise(folder, answers)]))
    asked_then, result = json.loads(record.read_text())
    if asked_then != asked:
        sys.exit(f"The run in {folder} had other settings. Give another --output.")
    return result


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
    flags = [RECIPE, f"--data.train={args.train}", f"--data.eval={args.test}", *ENDLESS, *overrides]
    answers = [row["answer"] for row in read_lines(args.test)]

    for way, flag in WAYS.items():
        shutil.rmtree(warm_up := args.output / f"{way}-warm-up", ignore_errors=True)
        train_for(0, [*flags, flag], warm_up)
    accuracies: dict[str, list[float]] = {way: [] for way in WAYS}
    for seed in seeds:
        for way, flag in WAYS.items():
            result = result_of(
                args.seconds, [*flags, flag, f"--run.seed={seed}"], args.output / f"{way}-{seed}", answers
            )
            accuracies[way].append(result["accuracy"])
            print(json.dumps({"way": way, "seed": seed} | result), flush=True)

    leads = [partial - plain for partial, plain in zip(accuracies["partial"], accuracies["plain"], strict=True)]
    summary = {name: mean_and_error(values) for name, values in (accuracies | {"lead": leads}).items()}
    print(json.dumps(summary))
    (lead, error), critical = summary["lead"], CRITICAL_T[min(len(seeds), max(CRITICAL_T))]
    if lead <= critical * error:
        sys.exit(f"Partial rollouts do not lead by more than {critical} standard errors.")


if __name__ == "__main__":
    main()
