"""Show that the quickstart learns by LoRA and with an 8-bit sampler, with real weights and several seeds.

    pip install matplotlib
    python bench/lora_int8.py [--model FOLDER] [--seeds 3] [--jobs 9]

It prints a JSON line for each run, and then a table of held-out accuracy. It exits with 1 if a variant's mean ends
below 90%, or if LoRA's `logprob_gap` is over 1.5 times that of the plain run.
"""

import argparse
import itertools
import json
import statistics
import sys

from precision import Run, by_step, side_by_side, train_quickstart

import minirl
from minirl.utils.console import table

VARIANTS = {
    "plain": ("quickstart", {}),
    "lora": ("quickstart-lora", {}),
    "int8": ("quickstart", {"rollout.weights": "int8"}),
}
SETTINGS = {"run.eval_every": 5}
LEAST_ACCURACY, MOST_GAP_RATIO = 0.9, 1.5


def train(variant: str, seed: int, model: str) -> Run:
    recipe, settings = VARIANTS[variant]
    return {"case": "quickstart", "variant": variant} | train_quickstart(recipe, SETTINGS | settings, seed, model)


def mean_gap(runs: list[Run], variant: str) -> float:
    return statistics.fmean(gap for run in runs if run["variant"] == variant for gap in run["logprob_gaps"])


def misses(runs: list[Run]) -> list[str]:
    found = []
    for variant in VARIANTS:
        *_, last = by_step(runs, "quickstart", variant).values()
        if statistics.fmean(last) < LEAST_ACCURACY:
            found.append(f"{variant} ends at {statistics.fmean(last):.0%}")
    if mean_gap(runs, "lora") > MOST_GAP_RATIO * mean_gap(runs, "plain"):
        found.append(f"LoRA's logprob_gap is over {MOST_GAP_RATIO} times the plain run's")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=minirl.configure("quickstart").model.path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=9, help="processes side by side, each with 6 GiB of the GPU")
    args = parser.parse_args()
    runs = []
    for run in side_by_side(train, itertools.product(VARIANTS, range(args.seeds), [args.model]), args.jobs):
        runs.append(run)
        print(json.dumps(run), flush=True)
    rows: list[list[object]] = [["step", *by_step(runs, "quickstart", "plain"), "logprob_gap"]]
    for variant in VARIANTS:
        means = (f"{100 * statistics.fmean(each):.1f}" for each in by_step(runs, "quickstart", variant).values())
        rows.append([variant, *means, f"{mean_gap(runs, variant):.4f}"])
    print(table(rows))
    if found := misses(runs):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
