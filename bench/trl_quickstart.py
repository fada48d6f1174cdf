"""Time the quickstart's steps on a CPU, here and then in TRL, and print a JSON line.

    pip install trl==1.20.0 datasets==4.8.5 dill==0.4.1 multiprocess==0.70.19
    CUDA_VISIBLE_DEVICES= python bench/trl_quickstart.py [--steps 8]

Both have the same model, rows, reward and sizes, in fp32 on all cores. TRL has no activation checkpointing.
The first step is warm-up. It exits with 1 if our median step takes more than half of TRL's.
"""

import argparse
import contextlib
import itertools
import json
import runpy
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from launch import read_lines
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer
from trl_baseline import Meter

from minirl import cli, recipe

BAR = 0.5


def ours(steps: int, folder: Path) -> list[float]:
    cli.main(f"train quickstart --run.dir {folder} --run.steps {steps} --run.keep-checkpoints 0 --data.eval".split())
    return [line["seconds"] for line in read_lines(folder / "metrics.jsonl")]


def trl(steps: int, folder: Path, micro_batch: int) -> list[float]:
    config, meter = recipe.parse(["quickstart"]), Meter()
    file, _, name = config.reward.functions[0].rpartition(":")
    score, rollout = runpy.run_path(file)[name], config.rollout

    def reward(completions: list[Any], answer: list[str], words: list[list[str]], **_: Any) -> list[float]:
        return list(map(score, (messages[-1]["content"] for messages in completions), answer, words))

    settings = GRPOConfig(
        output_dir=str(folder),
        max_steps=steps,
        learning_rate=config.optim.lr,
        lr_scheduler_type="constant",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=rollout.prompts_per_step * rollout.group_size // micro_batch,
        num_generations=rollout.group_size,
        max_completion_length=rollout.max_new_tokens,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(config.model.path, dtype=torch.float32)
    rows = Dataset.from_list(read_lines(Path(config.data.train[0])))
    GRPOTrainer(model, reward_funcs=reward, args=settings, train_dataset=rows, callbacks=[meter]).train()
    return [end - begin for begin, end in itertools.pairwise(meter.times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--micro-batch", type=int, default=32, help="TRL's, in sequences")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        each = {
            "minirl": ours(args.steps, Path(folder, "ours")),
            "trl": trl(args.steps, Path(folder), args.micro_batch),
        }
    medians = {name: round(statistics.median(seconds[1:]), 2) for name, seconds in each.items()}
    steps = {name: [round(step, 1) for step in seconds] for name, seconds in each.items()}
    print(json.dumps({"threads": torch.get_num_threads(), "median_seconds": medians, "steps": steps}))
    if medians["minirl"] > BAR * medians["trl"]:
        sys.exit(f"A step takes more than {BAR:.0%} of TRL's.")


if __name__ == "__main__":
    main()
