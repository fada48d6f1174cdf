"""Whether carried rollouts reach a held-out accuracy sooner, on the task of `arithmetic.py`.

    pip install matplotlib
    python bench/carried.py [--folder runs/carried] [--seeds 0 1 2] [--extra-groups 64]

For each seed, GRPO runs plain and carried from one SFT model, and the carried run gets half as many steps again.
The target is the plain run's last accuracy. A run's time is that of its steps up to its first evaluation that
reaches the target, without step 1, which compiles. It exits with 1 unless the carried runs take less in all.
"""

import argparse
import contextlib
import json
import math
import sys
from pathlib import Path
from typing import Any

from arithmetic import RL_STEPS, fine_tune, rl_settings, train, write_inputs
from launch import read_lines


def seconds_to(target: float, lines: list[dict[str, Any]]) -> float:
    step = next((line["step"] for line in lines if line.get("eval_reward", 0) >= target), None)
    return math.inf if step is None else round(sum(line["seconds"] for line in lines if 1 < line["step"] <= step), 2)


def compare(folder: Path, seed: int, extra_groups: int) -> dict[str, Any]:
    write_inputs(folder, seed)
    start, _ = fine_tune(folder, seed, read_lines(folder / "held-out.jsonl"))
    settings = rl_settings(folder, seed, start) | {"algorithm": "grpo", "run.eval-every": 5}
    carried = settings | {"rollout.extra-groups": extra_groups, "run.steps": RL_STEPS * 3 // 2}
    runs = {"plain": train(folder, "plain", settings), "carried": train(folder, "carried", carried)}
    target = runs["plain"][-1]["eval_reward"]
    return {"seed": seed, "target": target} | {name: seconds_to(target, lines) for name, lines in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("runs/carried"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--extra-groups", type=int, default=64)
    args, results = parser.parse_args(), []
    for seed in args.seeds:
        with contextlib.redirect_stdout(sys.stderr):
            results.append(compare(args.folder.resolve() / f"seed-{seed}", seed, args.extra_groups))
        print(json.dumps(results[-1]), flush=True)
    if sum(result["carried"] for result in results) >= sum(result["plain"] for result in results):
        sys.exit("Carried rollouts were not sooner.")


if __name__ == "__main__":
    main()
