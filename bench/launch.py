"""Runs the product on a workload as a user would, under torchrun."""

import json
import subprocess
import sys
import time
from pathlib import Path

from workload import WORKLOADS, write_reward_model

BENCH = Path(__file__).resolve().parent


def settings(name: str, root: Path, steps: int) -> list[str]:
    """The flags for a workload, which is written under `root` if it is not there yet."""
    workload, folder = WORKLOADS[name], root.resolve() / name
    if not (folder / "train.jsonl").exists():  # in a process of its own, which gives the card's memory back
        subprocess.run([sys.executable, BENCH / "workload.py", name, folder], check=True)
    values = {"model.path": folder / "model", "data.train": folder / "train.jsonl", "optim.lr": 1e-6}
    values |= {"run.steps": steps, "run.keep-checkpoints": 0, "optim.mini-batches": 1}
    if name == "sft":
        values |= {"algorithm": "sft", "data.tokens-per-step": 32768}
    else:
        values |= {
            "data.max-prompt-tokens": workload.prompt_tokens[1],
            "data.long-prompts": "refuse",
            "rollout.prompts-per-step": workload.prompts_per_step,
            "rollout.group-size": workload.group_size,
            "rollout.max-new-tokens": workload.max_completion,
            "reward.functions": f"{BENCH / 'reward.py'}:parity_reward",
            "loss.kl-coef": workload.kl_coef,
        }
    return [f"--{key}={value}" for key, value in values.items()]


def as_ppo(name: str, root: Path) -> list[str]:
    """Flags to follow `settings`: a critic, a reward model and a reference, each as large as the policy."""
    if not (folder := root.resolve() / name / "reward-model").exists():
        write_reward_model(folder.parent)
    return ["--algorithm=ppo", f"--reward.model={folder}", "--loss.kl-coef=0.01"]


def command(flags: list[str], ranks: int, restarts: int = 0) -> list[str]:
    options = "--standalone", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"
    return [sys.executable, "-m", "torch.distributed.run", *options, str(BENCH.parent / "train.py"), *flags]


def read_lines(path: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(flags: list[str], ranks: int, run_dir: Path, steps: int) -> tuple[list[dict[str, float]], float]:
    """The metrics of the first `steps`, after which the run is stopped, and the seconds from launch to step 1's end."""
    launched, step_ends, program = time.perf_counter(), [], command([*flags, f"--run.dir={run_dir}"], ranks)
    with subprocess.Popen(program, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        for line in job.stdout:
            print(line, end="", file=sys.stderr, flush=True)
            if line.startswith("step "):
                step_ends.append(time.perf_counter() - launched)
            if len(step_ends) == steps:
                job.terminate()
                job.stdout.read()  # torchrun's traceback for the signal
    if len(step_ends) < steps:
        sys.exit(job.returncode)
    return read_lines(run_dir / "metrics.jsonl")[:steps], step_ends[0]
