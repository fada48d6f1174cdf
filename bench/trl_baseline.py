"""Time TRL on a workload written by workload.py, and print one JSON line.

    pip install trl==1.20.0 datasets==4.8.5 dill==0.4.1 multiprocess==0.70.19
    python bench/trl_baseline.py math runs/bench/math --steps 3 [--continuous] [--micro-batch 16]

The first step is warm-up and is left out, unless it is the only one. TRL gets its fastest settings
that need no other engine: bf16 weights, fused AdamW, and the micro-batch that the caller gives.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from reward import parity_reward
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Trainer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from workload import WORKLOADS, Workload, read_rows

GPU = torch.cuda.is_available()
SFT_SEQUENCE_TOKENS = 1024


class Meter(TrainerCallback):
    """Notes when each step ends, and how many tokens it sampled."""

    def __init__(self) -> None:
        self.times: list[float] = []  # the start, then each step's end
        self.completion_tokens: list[int] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if GPU:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        self.note(f"step {len(self.times) - 1} ends")

    def reward(self, completions: list, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.completion_tokens.append(sum(map(len, completion_ids)))
        self.note(f"{self.completion_tokens[-1]} tokens sampled")
        return parity_reward(completions)

    def note(self, event: str) -> None:
        print(f"{event} at {time.perf_counter() - self.times[0]:.1f} s", file=sys.stderr)


def trainer_settings(args: argparse.Namespace, steps: int) -> dict[str, Any]:
    """Return the settings that TRL gets for any algorithm, with vLLM or without."""
    return dict(
        output_dir=str(args.folder / "trl"),
        max_steps=steps,
        learning_rate=1e-6,
        per_device_train_batch_size=args.micro_batch,
        gradient_checkpointing=not args.no_checkpointing,
        bf16=GPU,
        use_cpu=not GPU,
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )


def grpo_settings(workload: Workload, micro_batch: int) -> dict[str, Any]:
    """Return the settings with which one GRPO update takes one step's completions."""
    return dict(
        gradient_accumulation_steps=workload.prompts_per_step * workload.group_size // micro_batch,
        num_generations=workload.group_size,
        max_completion_length=workload.max_completion,
        beta=workload.kl_coef,
    )


def peak_memory() -> dict[str, float | None]:
    return {
        "peak_allocated_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1) if GPU else None,
        "peak_reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 1) if GPU else None,
    }


def make_trainer(args: argparse.Namespace, meter: Meter) -> Trainer:
    workload = WORKLOADS[args.workload]
    rows = read_rows(args.folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(args.folder / "model")
    model = AutoModelForCausalLM.from_pretrained(args.folder / "model", dtype=getattr(torch, args.dtype))
    common = trainer_settings(args, args.steps)
    inputs = dict(train_dataset=Dataset.from_list(rows), processing_class=tokenizer, callbacks=[meter])
    if args.workload == "sft":
        config = SFTConfig(
            **common,
            packing=True,
            packing_strategy="wrapped",
            max_length=SFT_SEQUENCE_TOKENS,
            gradient_accumulation_steps=args.accumulation,
        )
        return SFTTrainer(model, args=config, **inputs)
    config = GRPOConfig(
        **common,
        **grpo_settings(workload, args.micro_batch),
        use_transformers_continuous_batching=args.continuous,
    )
    return GRPOTrainer(model, reward_funcs=meter.reward, args=config, **inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--micro-batch", type=int, default=16)
    parser.add_argument("--accumulation", type=int, default=2, help="SFT only")
    parser.add_argument("--continuous", action="store_true", help="transformers' continuous batching")
    parser.add_argument("--no-checkpointing", action="store_true")
    parser.add_argument("--dtype", default="bfloat16", help="float32 keeps master weights")
    args = parser.parse_args()

    # cuDNN attention builds a new plan for every sequence length, which cripples token-by-token decoding.
    torch.backends.cuda.enable_cudnn_sdp(args.workload == "sft")
    meter = Meter()
    make_trainer(args, meter).train()

    steps = max(len(meter.times) - 2, 1)
    seconds = meter.times[-1] - meter.times[-steps - 1]
    sft_tokens = steps * args.micro_batch * args.accumulation * SFT_SEQUENCE_TOKENS
    tokens = sft_tokens if args.workload == "sft" else sum(meter.completion_tokens[-steps:])
    result = {
        **{key: value for key, value in vars(args).items() if key != "folder"},
        "seconds_per_step": round(seconds / steps, 3),
        "tokens_per_step": tokens // steps,
        "tokens_per_second": round(tokens / seconds),
        **peak_memory(),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
