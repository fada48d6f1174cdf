"""Show that the quickstart learns as fast in 16 bits as in fp32, with real weights and several seeds.

    pip install matplotlib
    python bench/precision.py [--model FOLDER] [--seeds 6] [--cases quickstart] [--jobs 12] [--output runs/precision]

Each variant trains the quickstart as it is, and as `tenth-rate`: at a tenth of its rate, for ten times the steps.
`nearest` is bf16 with the dither turned off. The script prints a JSON line for each run, then a table of held-out
accuracy, and it draws `precision.png`. It exits with 1 if bf16 is over 5 points behind fp32 at step 5 or 10 of the
quickstart, or behind by more than the seeds' standard deviation at any evaluation at the lower rate.
"""

import argparse
import contextlib
import gc
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any
from unittest import mock

from matplotlib.figure import Figure

import minirl
from minirl.utils.console import table

VARIANTS = {"fp32": "float32", "bf16": "bfloat16", "nearest": "bfloat16", "fp16": "float16"}
CASES = {
    "quickstart": {"run.eval_every": 5},
    "tenth-rate": {"optim.lr": 2e-6, "run.steps": 200, "run.eval_every": 20},
}
MOST_BEHIND, EARLY_STEPS = 0.05, (5, 10)
Run = dict[str, Any]


def train(case: str, variant: str, seed: int, model: str) -> Run:
    with mock.patch.dict("minirl.model.rounding._DROPPED_BITS", clear=variant == "nearest"):
        settings = CASES[case] | {"system.dtype": VARIANTS[variant]}
        return {"case": case, "variant": variant} | train_quickstart("quickstart", settings, seed, model)


def train_quickstart(recipe: str, settings: dict[str, Any], seed: int, model: str) -> Run:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        common = {"model.path": model, "run.dir": folder, "run.seed": seed}
        common |= {"run.keep_checkpoints": 0, "reward.workers": 1, "system.memory_limit_gib": 5.0}
        minirl.train(minirl.configure(recipe, common | settings))
        lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    gc.collect()  # the process goes on to other runs
    accuracy = [(line["step"], line["eval_reward"]) for line in lines if "eval_reward" in line]
    gaps = [line["logprob_gap"] for line in lines if line.get("logprob_gap") is not None]
    return {"seed": seed, "accuracy": accuracy, "logprob_gaps": gaps}


def side_by_side(work: Callable[..., Run], tasks: Iterable[tuple[Any, ...]], jobs: int) -> Iterator[Run]:
    """Yield the result for each task's arguments as it finishes."""
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for finished in as_completed([pool.submit(work, *task) for task in tasks]):
            yield finished.result()


def cases_in(runs: list[Run]) -> list[str]:
    return [case for case in CASES if any(run["case"] == case for run in runs)]


def by_step(runs: list[Run], case: str, variant: str) -> dict[int, list[float]]:
    """Return every seed's accuracy at each evaluation."""
    curves = [dict(run["accuracy"]) for run in runs if (run["case"], run["variant"]) == (case, variant)]
    return {step: [curve[step] for curve in curves] for step in curves[0]}


def misses(runs: list[Run]) -> list[str]:
    found = []
    for case in cases_in(runs):
        fp32, bf16 = by_step(runs, case, "fp32"), by_step(runs, case, "bf16")
        for step in EARLY_STEPS if case == "quickstart" else fp32:
            spread = ((statistics.variance(fp32[step]) + statistics.variance(bf16[step])) / 2) ** 0.5
            behind = statistics.fmean(fp32[step]) - statistics.fmean(bf16[step])
            if behind > (MOST_BEHIND if case == "quickstart" else spread):
                found.append(f"{case}: bf16 is {behind:.1%} behind at step {step}")
    return found


def report(runs: list[Run], output: Path) -> None:
    """Print the mean and the standard deviation over seeds, and draw them."""
    cases, figure = cases_in(runs), Figure(figsize=(9, 3.2), layout="constrained")
    variants = [variant for variant in VARIANTS if any(run["variant"] == variant for run in runs)]
    for case, axes in zip(cases, figure.subplots(1, len(cases), sharey=True, squeeze=False)[0], strict=True):
        rows: list[list[object]] = [[case, *by_step(runs, case, "fp32"), "logprob_gap"]]
        for variant in variants:
            curve = by_step(runs, case, variant)
            means, spreads = (list(map(each, curve.values())) for each in (statistics.fmean, statistics.stdev))
            own = [run for run in runs if (run["case"], run["variant"]) == (case, variant)]
            gap = statistics.fmean([gap for run in own for gap in run["logprob_gaps"]] or [0])
            cells = [f"{100 * mean:.1f} ± {100 * spread:.1f}" for mean, spread in zip(means, spreads, strict=True)]
            rows.append([variant, *cells, f"{gap:.4f}"])
            label = "bf16, rounded to the nearest" if variant == "nearest" else variant
            axes.errorbar(list(curve), means, spreads, marker="o", markersize=3, capsize=2, label=label)
        axes.set(title=case, xlabel="step", ylim=(0, 1.05))
        print(table(rows), end="\n\n")
    figure.axes[0].set(ylabel="held-out accuracy")
    figure.axes[0].legend(loc="lower right")
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "precision.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=minirl.configure("quickstart").model.path)
    parser.add_argument("--seeds", type=int, default=6, help="at least 2")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS), help="with fp32 and bf16")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--jobs", type=int, default=12, help="processes side by side, each with 6 GiB of the GPU")
    parser.add_argument("--output", type=Path, default=Path("runs/precision"))
    args = parser.parse_args()
    if args.seeds < 2 or not {"fp32", "bf16"} <= set(args.variants):
        parser.error("the comparison takes fp32, bf16 and at least two seeds")

    # The slowest go first: the longer case, and fp32.
    tasks = itertools.product(sorted(args.cases, reverse=True), args.variants, range(args.seeds), [args.model])
    runs = []
    for run in side_by_side(train, tasks, args.jobs):
        runs.append(run)
        print(json.dumps(run), flush=True)
    report(runs, args.output)
    if found := misses(runs):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
