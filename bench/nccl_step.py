"""Take a workload's steps at full size on two ranks over real NCCL, beside one rank, and print a JSON line for each.

    python bench/nccl_step.py [math] [--steps 3] [--section.key=VALUE ...]
    python bench/nccl_step.py moe --system.reduce=micro_batch    # two whole gradients would not fit

The two ranks gather every block around each use, which is the schedule with the most traffic. They share one GPU and
talk over loopback sockets, so this tests streams and ordering at a real size, and says nothing of speed. A weight
that arrived late or stale would show in `logprob_gap`: the script exits with 1 if that is over a tenth larger.
The lone rank runs `plain_linears.py` in place of `train.py`, so that it rounds as two ranks do.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from launch import BENCH, read_lines, settings
from workload import WORKLOADS

MOST_RATIO, FP32_ROUNDING = 1.1, 1e-5
LEAN = ["--system.gather=block", "--system.reduce=update", "--system.memory-limit-gib=34"]


def train(flags: list[str], world_size: int) -> dict[str, Any]:
    """Each rank is a node with a torchrun of its own. NCCL lets ranks share a GPU if it takes them for two hosts."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = BENCH / "plain_linears.py" if world_size == 1 else BENCH.parent / "train.py"
    with tempfile.TemporaryDirectory() as run_dir, contextlib.ExitStack() as stack:
        agents = []
        for rank in range(world_size):
            meeting = f"--nnodes={world_size} --node-rank={rank} --master-addr=127.0.0.1 --master-port={port}"
            command = [sys.executable, "-m", "torch.distributed.run", *meeting.split(), program]
            nccl = {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
            agent = subprocess.Popen([*command, *flags, f"--run.dir={run_dir}"], env=os.environ | nccl, stdout=2)
            agents.append(stack.enter_context(agent))
        if any([agent.wait() for agent in agents]):
            sys.exit(f"The run on {world_size} ranks failed.")
        steps = read_lines(Path(run_dir, "metrics.jsonl"))
    return {"ranks": world_size} | {name: [step[name] for step in steps] for name in ("logprob_gap", "grad_norm")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", default="math", choices=[name for name in WORKLOADS if name != "sft"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="where workloads are kept")
    args, overrides = parser.parse_known_args()
    flags, gaps = settings(args.workload, args.folder, args.steps), {}
    for world_size, own_flags in [(2, LEAN), (1, [])]:
        result = train([*flags, *own_flags, *overrides], world_size)
        print(json.dumps(result), flush=True)
        gaps[world_size] = statistics.fmean(result["logprob_gap"])
    if gaps[2] > MOST_RATIO * gaps[1] + FP32_ROUNDING:
        sys.exit("The sampler and the trainer differ more on two ranks than on one.")


if __name__ == "__main__":
    main()
