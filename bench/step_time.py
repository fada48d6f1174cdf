"""Time whole steps of `torchrun train.py` on a workload, and print one JSON line.

    python bench/step_time.py math [--steps 5] [--ranks 1] [--section.key VALUE ...]

The first step is warm-up. Exits with 1 if the median step misses the workload's bar on an H100.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from workload import WORKLOADS

BENCH = Path(__file__).resolve().parent
H100_BAR_SECONDS = {"math": 8.0, "long": 14.0}


def settings(name: str, folder: Path, steps: int) -> list[str]:
    workload = WORKLOADS[name]
    values = {
        "model.path": folder / "model",
        "data.train": folder / "train.jsonl",
        "data.max-prompt-tokens": workload.prompt_tokens[1],
        "data.long-prompts": "refuse",
        "rollout.prompts-per-step": workload.prompts_per_step,
        "rollout.group-size": workload.group_size,
        "rollout.max-new-tokens": workload.max_completion,
        "reward.functions": f"{BENCH / 'reward.py'}:parity_reward",
        "loss.kl-coef": workload.kl_coef,
        "optim.lr": 1e-6,
        "run.steps": steps,
        "run.keep-checkpoints": 0,
    }
    return [f"--{key}={value}" for key, value in values.items()]


def run(flags: list[str], ranks: int) -> tuple[list[dict[str, float]], float]:
    """Each step's metrics, and the seconds from launch to the end of the first."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    with tempfile.TemporaryDirectory() as run_dir:
        command = [*torchrun, str(BENCH.parent / "train.py"), *flags, f"--run.dir={run_dir}"]
        launched, step_ends = time.perf_counter(), []
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                print(line, end="", file=sys.stderr, flush=True)
                if line.startswith("step "):
                    step_ends.append(time.perf_counter() - launched)
        if process.returncode:
            sys.exit(process.returncode)
        return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()], step_ends[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=[name for name in WORKLOADS if name != "sft"])
    parser.add_argument("--steps", type=int, default=5, help="warm-up included; at least 4")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="where workloads are kept")
    args, overrides = parser.parse_known_args()
    if args.steps < 4:
        parser.error("a figure takes a warm-up step and at least three more")

    folder = args.folder.resolve() / args.workload
    if not (folder / "train.jsonl").exists():  # in a process of its own, which gives the card's memory back
        subprocess.run([sys.executable, BENCH / "workload.py", args.workload, folder], check=True)
    (_, *steps), first_step = run([*settings(args.workload, folder, args.steps), *overrides], args.ranks)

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
