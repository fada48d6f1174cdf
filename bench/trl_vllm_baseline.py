"""Time TRL's GRPO with colocated vLLM on a workload written by workload.py, and print one JSON line.

    pip install --no-deps -r bench/requirements-vllm.txt    # its header says what it builds on
    python bench/workload.py math runs/bench/math
    python bench/trl_vllm_baseline.py math runs/bench/math [--micro-batch 8] [--no-checkpointing]

One warm-up step comes before the timed ones. TRL gets bf16 weights, fused AdamW and one update a step, and vLLM
stays awake beside it. The script needs a GPU, and the defaults leave room to spare for a 1.5B model on 80 GB.
"""

# ruff: noqa: E402 (the time from launch includes the imports)

import argparse
import itertools
import json
import statistics
import time
from pathlib import Path
from typing import Any

LAUNCHED = time.perf_counter()

from vllm_baseline import throughput  # This comes first, because it sets the environment that the others read.

# isort: split
import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer
from trl_baseline import GPU, Meter, grpo_settings, peak_memory, trainer_settings
from workload import RL_WORKLOADS, WORKLOADS, read_rows


def make_trainer(args: argparse.Namespace, meter: Meter) -> GRPOTrainer:
    workload = WORKLOADS[args.workload]
    config = GRPOConfig(
        **trainer_settings(args, steps=1 + args.steps),
        **grpo_settings(workload, args.micro_batch),
        model_init_kwargs={"dtype": args.dtype},  # The reference model, if there is one, loads with these too.
        use_vllm=True,
        vllm_mode="colocate",
        vllm_gpu_memory_utilization=args.vllm_memory,
        vllm_max_model_length=workload.prompt_tokens[1] + workload.max_completion,
        vllm_enable_sleep_mode=args.sleep,
    )
    return GRPOTrainer(
        str(args.folder / "model"),
        reward_funcs=meter.reward,
        args=config,
        train_dataset=Dataset.from_list(read_rows(args.folder)),
        processing_class=PreTrainedTokenizerFast.from_pretrained(args.folder / "model"),
        callbacks=[meter],
    )


def train(trainer: GRPOTrainer, meter: Meter) -> list[float]:
    """Run the steps, and return the time at which each one's sampling ended."""
    sampling_ends, generate = [], trainer.vllm_generation.generate

    def clocked_generate(*inputs: Any, **options: Any) -> Any:
        result = generate(*inputs, **options)
        sampling_ends.append(time.perf_counter())
        meter.note("sampling ends")
        return result

    trainer.vllm_generation.generate = clocked_generate
    trainer.train()
    return sampling_ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=RL_WORKLOADS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after the warm-up")
    parser.add_argument("--micro-batch", type=int, default=8)
    parser.add_argument("--no-checkpointing", action="store_true")
    parser.add_argument("--vllm-memory", type=float, default=0.2, help="vLLM's share of the GPU")
    parser.add_argument("--sleep", action="store_true", help="vLLM gives its memory back during training")
    parser.add_argument("--dtype", default="bfloat16", help="float32 keeps master weights")
    args = parser.parse_args()
    workload = WORKLOADS[args.workload]
    completions_per_step = workload.prompts_per_step * workload.group_size
    if completions_per_step % args.micro_batch:
        parser.error(f"--micro-batch must divide the {completions_per_step} completions of a step")

    # cuDNN attention builds a new plan for every sequence length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    meter = Meter()
    sampling_ends = train(make_trainer(args, meter), meter)

    step_ends = meter.times[1:]
    seconds = [end - start for start, end in itertools.pairwise(step_ends)]
    sampling = [end - start for start, end in zip(step_ends[:-1], sampling_ends[1:], strict=True)]
    result = {
        **{key: value for key, value in vars(args).items() if key != "folder"},
        "gpu": torch.cuda.get_device_name() if GPU else None,
        "seconds_per_step": round(statistics.median(seconds), 3),
        "sync_and_sampling_seconds": round(statistics.median(sampling), 3),
        **throughput(seconds, meter.completion_tokens[1:]),
        "launch_to_first_step_seconds": round(step_ends[0] - LAUNCHED, 1),
        **peak_memory(),
    }
    print(json.dumps(result), flush=True)
    torch.distributed.destroy_process_group()  # vLLM made it.


if __name__ == "__main__":
    main()
