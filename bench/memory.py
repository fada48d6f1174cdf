"""Hold the plan against the peak of reserved memory, and print a JSON line for each case.

    python bench/memory.py [CASE ...] [--folder runs/bench]

It exits with 1 if a run fails or retries an allocation, or if a plan is below the peak or more than 15% above it.
"""

import argparse
import json
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from launch import BENCH, as_ppo, read_lines, settings
from workload import config_of

MOST_ABOVE = 1.15
# name: workload, steps, further flags
WORKLOAD_CASES = {
    "math": ("math", 4, ""),
    "long": ("long", 2, ""),
    "sft": ("sft", 4, ""),
    "math-ppo": ("math", 4, ""),
    "long-7b": ("long-7b", 2, ""),
    "math-lora": ("math", 4, "--lora.rank 32"),
    "moe": ("moe", 4, ""),
    "hybrid": ("hybrid", 4, ""),
    "math-40": ("math", 20, "--system.memory-limit-gib 40"),
}
# name: recipe, architecture, ranks (more than one are simulated), further flags
TRIAL_CASES = {
    "sft-32gb-28": ("sft-32gb", "Qwen2.5-1.5B", 1, "--system.memory-limit-gib 28"),
    "sft-32gb-16": ("sft-32gb", "Qwen2.5-1.5B", 1, "--system.memory-limit-gib 16"),
    "grpo-long": ("grpo-long", "Qwen2.5-7B", 8, "--system.memory-limit-gib 40"),
    "grpo-7b": ("grpo-7b", "Qwen2.5-7B", 8, ""),
    "ppo-reward-model": ("ppo-reward-model", "Qwen2.5-7B", 8, "--reward.model {classifier}"),
    "sft-fp16": ("sft-fp16", "Qwen2.5-7B", 8, "--system.memory-limit-gib 31 --system.attention portable"),
    "grpo-14b": ("grpo-7b", "Qwen2.5-14B", 8, "--rollout.prompts-per-step 16 --rollout.max-new-tokens 1024"),
    "lora-7b": ("lora-7b", "Qwen2.5-7B", 1, "--system.memory-limit-gib 21"),
    "lora-32b": ("lora-7b", "Qwen2.5-32B", 1, ""),
    "grpo-32b": ("grpo-32b", "Qwen2.5-32B", 16, "--system.memory-limit-gib 74"),
    "lora-30b-a3b": ("lora-7b", "Qwen3-30B-A3B", 1, ""),
    "grpo-30b-a3b": ("grpo-32b", "Qwen3-30B-A3B", 16, "--system.memory-limit-gib 74 --rollout.max-new-tokens 1024"),
    "qwen35-9b": ("qwen35-9b", "Qwen3.5-9B", 8, "--system.memory-limit-gib 74"),
}


def command(case: str, folder: Path, scratch: Path) -> list[Any]:
    if case in WORKLOAD_CASES:
        workload, steps, more = WORKLOAD_CASES[case]
        flags = [*settings(workload, folder, steps + 1), *(as_ppo(workload, folder) if case == "math-ppo" else [])]
        return ["-m", "minirl", "train", *flags, *more.split(), "--run.dir", scratch]
    recipe, architecture, ranks, more = TRIAL_CASES[case]
    config_of(architecture).save_pretrained(scratch / "policy")
    config_of(architecture, architectures=["Qwen2ForSequenceClassification"], num_labels=1).save_pretrained(scratch)
    flags = [
        recipe,
        "--model.path",
        scratch / "policy",
        "--run.trial-steps=2",
        "--data.eval",  # none
        *more.format(classifier=scratch).split(),
    ]
    return ["-m", "minirl", "train", *flags] if ranks == 1 else [BENCH / "simulated.py", str(ranks), *flags]


def measure(case: str, folder: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        scratch, console = Path(name), ""
        with subprocess.Popen(
            [sys.executable, *command(case, folder, scratch)], stdout=subprocess.PIPE, text=True
        ) as run:
            for line in run.stdout:
                print(line, end="", file=sys.stderr, flush=True)
                console += line
                if case in WORKLOAD_CASES and re.match(rf"step +{WORKLOAD_CASES[case][1]}/", line):
                    run.terminate()  # it was given one step more, so that it never comes to the export
        if run.returncode not in (0, 128 + signal.SIGTERM):
            return {"case": case, "ok": False}
        timed = {}
        if case in WORKLOAD_CASES:
            _, *steps = read_lines(scratch / "metrics.jsonl")
            peak, retries = round(steps[-1]["peak_gib"], 1), steps[-1]["allocator_retries"]
            names = [name for name in steps[0] if name.endswith("seconds")]
            timed = {name: round(statistics.median(step[name] for step in steps), 2) for name in names}
        else:
            peak, retries = map(json.loads, re.search(r"Used: (\S+) GiB, with (\d+)", console).groups())
            if batch := re.search(r"(\S+) sequences decoded", console):
                timed = {"decode_batch": float(batch[1])}
    planned = float(re.search(r"(\S+) GiB at the peak", console)[1])
    result = {"case": case, "ok": peak <= planned <= MOST_ABOVE * peak and not retries}
    result |= {"planned_gib": planned, "peak_gib": peak, "allocator_retries": retries, **timed}
    return result | {
        "system": re.sub(r"\s+", " ", re.search(r"^system +(.*?)\nrun ", console, re.MULTILINE | re.DOTALL)[1])
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cases = [*WORKLOAD_CASES, *TRIAL_CASES]
    parser.add_argument("cases", nargs="*", default=cases, metavar="CASE", help=f"by default all: {', '.join(cases)}")
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="where workloads are kept")
    args, failed = parser.parse_args(), []
    if unknown := set(args.cases) - set(cases):
        parser.error(f"there is no case {unknown.pop()}")
    for case in args.cases:
        print(json.dumps(result := measure(case, args.folder)), flush=True)
        failed += [] if result["ok"] else [case]
    if failed:
        sys.exit(f"These failed a check: {', '.join(failed)}")


if __name__ == "__main__":
    main()
