"""Train the recipe `gsm8k-granite` in bf16 and in fp16, and let transformers judge the start and both exports.

    pip install transformers matplotlib
    python bench/gsm8k.py TRAIN.jsonl TEST.jsonl [--output runs/gsm8k-bench] [--section.key=VALUE ...]

The files are GSM8K's, with `question` and `answer`. The two runs share the GPU. Judging is greedy, with the recipe's
prompt, and does not use minirl's reward. `boxed` is the share whose last box holds the right number. `any_format` also
takes the last number of a text with no box, and `lenient` any number in its last line. A gain that those lack is only
format. The script prints JSON lines, and draws `gsm8k.png`. It exits with 1 if bf16 gains under 5 points in any format
or trains for over eight minutes, or if fp16 ends more than two standard errors above it.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from launch import read_lines
from matplotlib.figure import Figure
from torch.nn.attention import SDPBackend, sdpa_kernel

from minirl import recipe
from minirl.config import Config

RECIPE, DTYPES = "gsm8k-granite", ("bfloat16", "float16")
LEAST_GAIN, MOST_SECONDS = 0.05, 480
BATCH, STAGE_TOKENS = 700, 50
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Marks = dict[str, list[bool]]  # for each way of judging, whether each question was answered right


def train(dtype: str, flags: list[str], output: Path) -> int:
    command = [
        sys.executable,
        "-m",
        "minirl",
        "train",
        *flags,
        f"--system.dtype={dtype}",
        f"--run.dir={output / dtype}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            print(f"{dtype:>8}", line, end="", file=sys.stderr, flush=True)
    return run.returncode


def numbers_in(text: str) -> list[float]:
    return list(map(float, re.findall(r"-?\d+(?:\.\d+)?", re.sub(r"(?<=\d)(,|\{,\})(?=\d{3})", "", text))))


def mark(texts: list[str], answers: list[str]) -> Marks:
    marks: Marks = {"boxed": [], "any_format": [], "lenient": []}
    for text, answer in zip(texts, answers, strict=True):
        boxes, key = re.findall(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}", text), numbers_in(answer)[-1]
        is_right = numbers_in(boxes[-1] if boxes else text)[-1:] == [key]
        marks["boxed"].append(is_right and bool(boxes))
        marks["any_format"].append(is_right)
        marks["lenient"].append(is_right or (not boxes and key in numbers_in(text.strip().rpartition("\n")[2])))
    return marks


@sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])  # cuDNN's would make a plan for each length
def complete(model: Any, tokenizer: Any, prompts: list[list[int]], limit: int) -> list[list[int]]:
    """Decode greedily, in stages, because transformers keeps a finished row in its batch."""
    completions: list[list[int]] = [[] for _ in prompts]
    for done in range(0, limit, STAGE_TOKENS):
        unfinished = [row for row, ids in enumerate(completions) if tokenizer.eos_token_id not in ids]
        unfinished.sort(key=lambda row: len(prompts[row]))
        for first in range(0, len(unfinished), BATCH):
            rows = unfinished[first : first + BATCH]
            inputs = tokenizer.pad(
                {"input_ids": [prompts[row] + completions[row] for row in rows]}, return_tensors="pt"
            )
            ids = model.generate(**inputs.to(DEVICE), do_sample=False, max_new_tokens=min(STAGE_TOKENS, limit - done))
            for row, new in zip(rows, ids[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
                completions[row] += new
    return completions


def judge(path: str | Path, config: Config, rows: list[dict[str, str]], record: Path) -> Marks:
    """Mark a model's answers, and write them to `record`.

    Every model computes in fp32. In fp16, transformers' Granite 4 comes within 0.1% of overflowing before any training.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path, padding_side="left")
    torch.backends.cuda.matmul.allow_tf32 = True  # it is as fine as fp16
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).to(DEVICE)
    chats = [[{"role": "user", "content": f"{row['question']}\n\n{config.data.instruction}"}] for row in rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    completions = complete(model, tokenizer, prompts, config.rollout.max_new_tokens)
    texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
    record.write_text(json.dumps(texts))
    return mark(texts, [row["answer"] for row in rows])


def difference(after: list[bool], before: list[bool]) -> tuple[float, float]:
    """Return the mean difference over the questions, and its standard error."""
    differences = [a - b for a, b in zip(after, before, strict=True)]
    return statistics.fmean(differences), statistics.stdev(differences) / len(differences) ** 0.5


def misses(marks: dict[str, Marks], seconds: float) -> list[str]:
    start, bf16, fp16 = (marks[name]["any_format"] for name in ("start", *DTYPES))
    (gain, _), (lead, error) = difference(bf16, start), difference(fp16, bf16)
    checks = {
        f"bf16 gains {gain:.1%}": gain < LEAST_GAIN,
        f"bf16 trains for {seconds:.0f} s": seconds > MOST_SECONDS,
        f"fp16 leads by {lead:.1%}, with a standard error of {error:.1%}": lead > 2 * error,
    }
    return [line for line, is_missed in checks.items() if is_missed]


def draw(metrics: dict[str, list[dict[str, Any]]], path: Path) -> None:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    for dtype, lines in metrics.items():
        points = [(line["step"], 100 * line["eval_reward"]) for line in lines if "eval_reward" in line]
        axes.plot(*zip(*points, strict=True), marker="o", markersize=3, label=dtype)
    axes.set(xlabel="step", ylabel="GSM8K test, % right")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/gsm8k-bench"))
    args, overrides = parser.parse_known_args()
    flags = [RECIPE, f"--data.train={args.train}", f"--data.eval={args.test}", "--run.keep-checkpoints=0"]
    flags += ["--system.memory-limit-gib=20", *overrides]
    with ThreadPoolExecutor() as pool:
        if any(pool.map(lambda dtype: train(dtype, flags, args.output), DTYPES)):
            sys.exit("A run has failed.")

    config, rows = recipe.parse(flags), [json.loads(line) for line in args.test.read_text().splitlines()]
    paths = {"start": config.model.path} | {dtype: args.output / dtype / "model" for dtype in DTYPES}
    metrics = {dtype: read_lines(args.output / dtype / "metrics.jsonl") for dtype in DTYPES}
    seconds = {dtype: sum(line.get("seconds", 0) for line in lines) for dtype, lines in metrics.items()}
    draw(metrics, args.output / "gsm8k.png")
    marks = {}
    for name, path in paths.items():
        marks[name] = own = judge(path, config, rows, args.output / f"{name}.json")
        line = {"model": name, "training_seconds": round(seconds.get(name, 0))}
        line |= {kind: statistics.fmean(each) for kind, each in own.items()}
        line |= {f"{kind}_gain_and_error": difference(own[kind], marks["start"][kind]) for kind in own}
        print(json.dumps(line), flush=True)
    print(json.dumps({"fp16_lead_and_error": difference(*(marks[dtype]["any_format"] for dtype in DTYPES[::-1]))}))
    if found := misses(marks, seconds["bfloat16"]):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
