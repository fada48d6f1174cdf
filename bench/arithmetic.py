"""The whole pipeline from random weights: SFT on sums with written-out working, then GRPO, and PPO.

    pip install matplotlib
    python bench/arithmetic.py [--folder runs/arithmetic] [--seed 0] [--family llama]

SFT's result is its first checkpoint that gets 30% of the held-out sums right. Each RL run starts from that.
Accuracy is measured by transformers, on the exported folders. The script prints one JSON line and draws
`curves.png`. It exits with 1 unless SFT stays under 60% and each RL run adds 15 points.
"""

import argparse
import contextlib
import json
import math
import random
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from launch import BENCH, read_lines
from matplotlib.figure import Figure
from reward import right_sum
from tokenizers import Tokenizer, decoders, models

from minirl import cli

DIGITS, NEW_TOKENS = 5, 60
SFT_ROWS, RL_ROWS, HELD_OUT_ROWS = 30_000, 10_000, 1000  # no sum is in two of them
SFT_STEPS, SAVE_EVERY, RL_STEPS = 400, 10, 60
START_RL_AT, MOST_AFTER_SFT, LEAST_GAIN = 0.3, 0.6, 0.15
MEASURE_BELOW_LOSS = 0.1  # with a higher loss, hardly a sum comes out right
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ '?' if m.role == 'user' else eos_token }}{% endfor %}"
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 32}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def worked_sum(a: int, b: int) -> dict[str, str]:
    """58+67 is worked as `8+7+0=15 5+6+1=12 #125`."""
    columns, carry = [], 0
    for x, y in zip(str(a)[::-1], str(b)[::-1], strict=True):
        total = int(x) + int(y) + carry
        columns.append(f"{x}+{y}+{carry}={total:02}")
        carry = total // 10
    return {"prompt": f"{a}+{b}", "completion": " ".join([*columns, f"#{a + b}"]), "answer": str(a + b)}


def write_inputs(folder: Path, seed: int, family: str = "llama") -> None:
    words = ["<end>", *"0123456789+=#? "]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, merges=[]))
    core.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "random")
    sizes = dict(hidden_size=128, intermediate_size=384, num_hidden_layers=3, num_attention_heads=4)
    torch.manual_seed(seed)
    sizes |= {"vocab_size": len(words), "bos_token_id": None, "eos_token_id": 0} | FAMILIES[family]
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes)).save_pretrained(
        folder / "random"
    )

    low, count = 10 ** (DIGITS - 1), 9 * 10 ** (DIGITS - 1)
    pairs = iter(random.Random(seed).sample(range(count**2), SFT_ROWS + RL_ROWS + HELD_OUT_ROWS))
    for name, size in [("sft", SFT_ROWS), ("rl", RL_ROWS), ("held-out", HELD_OUT_ROWS)]:
        rows = (worked_sum(*(low + number for number in divmod(next(pairs), count))) for _ in range(size))
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def accuracy(model_folder: Path, rows: list[dict[str, Any]], *, greedy: bool = False) -> float:
    """Of one completion for each row, sampled at temperature 1 unless `greedy`."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model_folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32).to(DEVICE)
    prompts = tokenizer([f"{row['prompt']}?" for row in rows], return_tensors="pt", return_token_type_ids=False)
    sampling = {} if greedy else {"do_sample": True, "top_k": 0}
    outputs = model.generate(**prompts.to(DEVICE), max_new_tokens=NEW_TOKENS, pad_token_id=0, **sampling)
    texts = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    return sum(right_sum(text, row["answer"]) for text, row in zip(texts, rows, strict=True)) / len(rows)


def train(folder: Path, name: str, settings: dict[str, Any]) -> list[dict[str, Any]]:
    settings = {"algorithm": name, "data.eval": folder / "held-out.jsonl", "run.dir": folder / name} | settings
    cli.main(["train", "--run.export-dtype=float32", *(f"--{key}={value}" for key, value in settings.items())])
    return read_lines(folder / name / "metrics.jsonl")


def fine_tune(folder: Path, seed: int, held_out: list[dict[str, Any]]) -> tuple[Path, dict[int, float]]:
    """The model that RL starts from, and the accuracy of each checkpoint up to it."""
    settings = {"model.path": folder / "random", "data.train": folder / "sft.jsonl", "data.tokens-per-step": 4096}
    settings |= {"optim.lr": 1e-3, "optim.warmup-steps": 20, "run.seed": seed, "run.steps": SFT_STEPS}
    settings |= {"run.eval-every": SAVE_EVERY, "run.save-every": SAVE_EVERY, "run.keep-checkpoints": SFT_STEPS}
    curve = {}
    for line in train(folder, "sft", settings):
        if line["step"] and line.get("eval_loss", math.inf) < MEASURE_BELOW_LOSS:
            model = folder / "sft" / f"model-step-{line['step']}"
            if not model.exists():
                cli.main(["export", str(folder / "sft"), f"--step={line['step']}"])
            curve[line["step"]] = accuracy(model, held_out)
            if curve[line["step"]] >= START_RL_AT:
                return model, curve
    sys.exit(f"SFT did not reach {START_RL_AT:.0%} in {SFT_STEPS} steps.")


def rl_settings(folder: Path, seed: int, start: Path) -> dict[str, Any]:
    settings = {"model.path": start, "data.train": folder / "rl.jsonl", "run.seed": seed, "run.steps": RL_STEPS}
    settings |= {"rollout.prompts-per-step": 64, "rollout.group-size": 4, "rollout.max-new-tokens": NEW_TOKENS}
    return settings | {"reward.functions": f"{BENCH / 'reward.py'}:right_sum", "optim.lr": 1e-4, "run.eval-every": 10}


def reinforce(folder: Path, seed: int, algorithm: str, start: Path) -> dict[int, float]:
    """The run's own measure of held-out accuracy, by step."""
    settings = rl_settings(folder, seed, start) | (
        {"critic.lr": 3e-4, "optim.mini-batches": 1} if algorithm == "ppo" else {}
    )
    return {line["step"]: line["eval_reward"] for line in train(folder, algorithm, settings) if "eval_reward" in line}


def draw(path: Path, sft: dict[int, float], rl: dict[str, dict[int, float]]) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    left.plot(sft.keys(), sft.values(), "o-", color="grey")
    left.set(xlabel="SFT step", ylabel="held-out sums right", ylim=(0, 1))
    for algorithm, curve in rl.items():
        right.plot(curve.keys(), curve.values(), "o-", label=algorithm.upper())
    right.set(xlabel="RL step")
    right.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("runs/arithmetic"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--family", choices=FAMILIES, default="llama")
    args = parser.parse_args()
    folder, began = args.folder.resolve() / f"seed-{args.seed}", time.perf_counter()

    with contextlib.redirect_stdout(sys.stderr):
        write_inputs(folder, args.seed, args.family)
        held_out = read_lines(folder / "held-out.jsonl")
        start, sft = fine_tune(folder, args.seed, held_out)
        rl = {algorithm: reinforce(folder, args.seed, algorithm, start) for algorithm in ("grpo", "ppo")}
    results = {"sft": start} | {algorithm: folder / algorithm / "model" for algorithm in rl}
    sampled = {name: accuracy(model, held_out) for name, model in results.items()}
    greedy = {name: accuracy(model, held_out, greedy=True) for name, model in results.items()}
    draw(folder / "curves.png", sft, rl)

    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu"
    facts = {"device": device, "seed": args.seed, "sft_steps": max(sft), "seconds": round(time.perf_counter() - began)}
    print(json.dumps(facts | {"sampled": sampled, "greedy": greedy, "curves": {"sft": sft, **rl}}))
    if sampled["sft"] >= MOST_AFTER_SFT or min(sampled[algorithm] for algorithm in rl) < sampled["sft"] + LEAST_GAIN:
        sys.exit(f"SFT has to stay under {MOST_AFTER_SFT:.0%}, and each RL run has to add {LEAST_GAIN:.0%}.")


if __name__ == "__main__":
    main()
