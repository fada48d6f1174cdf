"""Train the tiny workload for a long time while killing ranks at random, and print one JSON line.

    python bench/soak.py [--steps 2000] [--ranks 3] [--kill-every 100]

torchrun restarts the job after each kill. The workload's completions have 1 to 48 tokens, so the ranks'
shares are skewed. Exits with 1 if the job hangs or fails, if any step is not logged exactly once, or
if the ranks' memory grows. Linux only.
"""

import argparse
import contextlib
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from launch import command, read_lines, settings
from workload import WORKLOADS

HANG_SECONDS = 180
MOST_GROWTH = 0.05
WINDOW = 10  # steps over which memory is averaged


def rank_pids(torchrun: int) -> list[int]:
    return [int(pid) for pid in Path(f"/proc/{torchrun}/task/{torchrun}/children").read_text().split()]


def resident_mib(pids: list[int]) -> float:
    return (
        sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids) * os.sysconf("SC_PAGE_SIZE") / 2**20
    )


def torment(job: subprocess.Popen[str], steps: int, kill_every: int) -> tuple[list[list[float]], int, int]:
    """Gives the ranks' memory at each step of each life of the job, and the numbers of kills and of verdicts."""
    generator, lives, kills, verdicts = random.Random(0), [], 0, 0
    next_kill = generator.uniform(0.5, 1.5) * kill_every if kill_every else float("inf")
    alarm = threading.Timer(HANG_SECONDS, job.terminate)
    alarm.start()
    for line in job.stdout:
        if line.startswith("model "):
            lives.append([])
        elif re.match(r"rank \d+ .* at step \d+$", line):
            verdicts += 1
            print(line, end="", file=sys.stderr)
        elif match := re.match(r"step +(\d+)/", line):
            alarm.cancel()
            alarm = threading.Timer(HANG_SECONDS, job.terminate)
            alarm.start()
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the line's ranks may be dead by now
                lives[-1].append(resident_mib(pids := rank_pids(job.pid)))
                if next_kill <= int(match[1]) < steps - WINDOW and len(lives) > kills:
                    time.sleep(generator.uniform(0, 1))  # to land anywhere in a step
                    os.kill(generator.choice(pids), signal.SIGKILL)
                    kills, next_kill = kills + 1, next_kill + generator.uniform(0.5, 1.5) * kill_every
    alarm.cancel()
    return lives, kills, verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--kill-every", type=int, default=100, help="steps, on average; 0 for never")
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="where workloads are kept")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as run_dir:
        flags = settings("tiny", args.folder, args.steps)
        flags += [f"--run.dir={run_dir}", "--run.save-every=5", "--run.keep-checkpoints=2", "--reward.workers=1"]
        started = time.monotonic()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command(flags, args.ranks, restarts=args.steps), **pipes) as job:
            lives, kills, verdicts = torment(job, args.steps, args.kill_every)
        logged = [line["step"] for line in read_lines(Path(run_dir, "metrics.jsonl"))]
        samples = Counter(line["step"] for line in read_lines(Path(run_dir, "samples.jsonl")))

    # A kill resets memory, so growth is judged within each life, after warm-up, as well as over the whole run.
    ends = [
        (statistics.median(life[WINDOW : 2 * WINDOW]), statistics.median(life[-2 * WINDOW : -WINDOW]))
        for life in lives
        if len(life) > 4 * WINDOW
    ]
    if not ends:
        sys.exit(
            f"The job ended with code {job.returncode}, and never ran more than {4 * WINDOW} steps on end, so its "
            "memory cannot be judged. If the code is 0, raise --steps and --kill-every."
        )
    growth = max(late / early - 1 for early, late in [*ends, (ends[0][0], ends[-1][1])])
    every_step = list(range(1, args.steps + 1))
    episodes = WORKLOADS["tiny"].prompts_per_step * WORKLOADS["tiny"].group_size
    checks = {
        "finished": job.returncode == 0,
        "each_step_logged_once": logged == every_step and samples == dict.fromkeys(every_step, episodes),
        "one_verdict_and_restart_for_each_kill": kills == verdicts == len(lives) - 1,
        "flat_memory": growth < MOST_GROWTH,
    }
    figures = {
        "steps": args.steps,
        "kills": kills,
        "minutes": round((time.monotonic() - started) / 60, 1),
        "resident_mib_first_and_last": [round(ends[0][0]), round(ends[-1][1])],
        "largest_growth": round(growth, 4),
    }
    print(json.dumps(figures | checks))
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
