"""Time the forward and backward passes of a workload's blocks, without the head, and print a JSON line.

    python bench/blocks.py moe [--micro-batch-tokens 16384]

The passes are an update's own, over a step's worth of episodes: under FSDP2, from rounding the master weights to adding
up the gradients in fp32. A head that gives one number stands in for the vocabulary's. Only a token's own experts count
towards the FLOPs. On an H100, the script exits with 1 below a fifth of the GPU's rate.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from workload import DEVICE, RL_WORKLOADS, WORKLOADS, Workload, config_of

from minirl.engine.ranks import Ranks
from minirl.engine.schedule import ParallelConfig
from minirl.engine.sharded import ShardedModel
from minirl.episode import Episode, Episodes
from minirl.model.architecture import Architecture
from minirl.model.head import Softmax
from minirl.model.start import Start

H100_FLOPS, LEAST_SHARE, REPEATS = 989e12, 0.2, 3  # its nominal rate, which is above the 798e12 that a product reaches


def made_up_episodes(workload: Workload, vocab_size: int) -> Episodes:
    generator, episodes = random.Random(0), []
    for group in range(workload.prompts_per_step):
        prompt = generator.choices(range(vocab_size), k=generator.randint(*workload.prompt_tokens))
        for _ in range(workload.group_size):
            length = min(1 + int(generator.expovariate(1 / workload.mean_completion)), workload.max_completion)
            episodes.append(Episode(group, 0, prompt, generator.choices(range(vocab_size), k=length), [True] * length))
    return Episodes.of(episodes)


def seconds_for_a_pass(model: ShardedModel, episodes: Episodes) -> float:
    began = time.perf_counter()
    for batch in model.micro_batches(episodes, range(len(episodes)), learns=True):
        model.run(batch)[0].square().mean().backward()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=RL_WORKLOADS)
    parser.add_argument("--micro-batch-tokens", type=int, default=16384)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config_of(WORKLOADS[args.workload].architecture).save_pretrained(folder)
        model_config = replace(Architecture.read(Path(folder, "config.json")), scalar=True)
    device, dtype = torch.empty(0, device=DEVICE).device, torch.bfloat16 if DEVICE == "cuda" else torch.float32
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel = ParallelConfig(dtype, micro_batch_tokens=args.micro_batch_tokens)
    model = ShardedModel("policy", model_config, Softmax(1.0, [], 1, device), parallel, Ranks(0, [0], device))
    model.load(Start(None, seed=0))

    episodes = made_up_episodes(WORKLOADS[args.workload], model_config.vocab_size)
    seconds_for_a_pass(model, episodes)
    flops = model.counts["flops"]
    seconds = statistics.median(seconds_for_a_pass(model, episodes) for _ in range(REPEATS))
    dist.destroy_process_group()
    name, share = torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu", flops / seconds / H100_FLOPS
    print(json.dumps({"device": name, "seconds": seconds, "tflops": flops / seconds / 1e12, "share_of_h100": share}))
    if "H100" in name and share < LEAST_SHARE:
        sys.exit(f"The blocks reach only {share:.0%} of the GPU's rate.")


if __name__ == "__main__":
    main()
