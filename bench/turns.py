"""Time a step whose episodes have 4 turns and one whose episodes have 32, and print a JSON line for each.

    python bench/turns.py [--workload math] [--section.key=VALUE ...]

Either way, each of 128 episodes samples 4,096 tokens and is given about 2,048 in instant replies. The script makes each
turn end after its share of those, and nothing else does. Each is a run's first step, after a run of short turns has
compiled everything. It exits with 1 if 32 turns take over 1.3 times as long.
"""

import argparse
import contextlib
import gc
import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from launch import BENCH, read_lines, settings
from workload import RL_WORKLOADS

from minirl import cli
from minirl.episode import Episode
from minirl.sampler.scheduler import Scheduler

TURNS, PROMPTS, SAMPLED, OBSERVED, MOST_RATIO = (4, 32), 16, 4096, 2048, 1.3
TEMPLATE_TOKENS = 4  # around a reply


def measure(turns: int, flags: list[str], sampled: int) -> dict[str, Any]:
    extend, words = Scheduler._extend, OBSERVED // (turns - 1) - TEMPLATE_TOKENS

    def ending_turns_by_count(sampler: Scheduler, episode: Episode, *results: Any) -> None:
        sampler._end_ids.clear()
        extend(sampler, episode, *results)
        episode.finish = episode.finish and "stop"

    own = {"rollout.prompts-per-step": PROMPTS, "rollout.max-new-tokens": SAMPLED + OBSERVED + 1}
    own |= {"environment.max-turns": turns, "environment.max-turn-tokens": sampled // turns}
    own |= {"environment.function": f"{BENCH / 'reward.py'}:reply", "reward.arguments": f"words={words}"}
    with tempfile.TemporaryDirectory() as run_dir, contextlib.redirect_stdout(sys.stderr):
        with mock.patch.object(Scheduler, "_extend", ending_turns_by_count):
            cli.main(["train", *(f"--{key}={value}" for key, value in own.items()), *flags, f"--run.dir={run_dir}"])
        step = read_lines(Path(run_dir, "metrics.jsonl"))[-1]
    gc.collect()  # the next run needs the GPU's memory
    timed = {key: round(value, 3) for key, value in step.items() if key.endswith("seconds")}
    return {
        "turns": turns,
        "sampled": step["completion_length"],
        "observed": (turns - 1) * (words + TEMPLATE_TOKENS),
    } | timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=RL_WORKLOADS, default="math")
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="where workloads are kept")
    args, overrides = parser.parse_known_args()
    flags = settings(args.workload, args.folder, steps=1)
    flags = [flag for flag in flags if not flag.startswith(("--rollout.prompts-per-step", "--rollout.max-new-tokens"))]
    flags += overrides
    measure(TURNS[0], flags, sampled=max(SAMPLED // 32, TURNS[0]))
    seconds = []
    for turns in TURNS:
        print(json.dumps(result := measure(turns, flags, SAMPLED)), flush=True)
        seconds.append(result["seconds"])
    if (ratio := seconds[1] / seconds[0]) > MOST_RATIO:
        sys.exit(f"{TURNS[1]} turns take {ratio:.2f} times as long as {TURNS[0]}.")


if __name__ == "__main__":
    main()
