"""Time vLLM's sampling on workloads written by workload.py, and print one JSON line for each.

    pip install --no-deps -r bench/requirements-vllm.txt    # its header says what it builds on
    python bench/workload.py math runs/bench/math
    python bench/vllm_baseline.py runs/bench math [long reason]

A step samples fresh prompts to their end tokens, with the log-probability of every sampled token and
no detokenising. Each workload starts an engine of its own, which takes about a minute. The one for `math` also
times a decode step at several batch sizes, as the difference between two generation lengths, on a further line.
Set VLLM_USE_V2_MODEL_RUNNER=1 for vLLM's newer model runner. The script needs a GPU.
"""

import argparse
import json
import os
import random
import statistics
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

# Everything stays offline and on loopback. vLLM and huggingface_hub read these as they are imported.
os.environ.update(VLLM_HOST_IP="127.0.0.1", MASTER_ADDR="127.0.0.1", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="spawn")  # A fork cannot use CUDA once its parent has touched it.
os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # It serves only top-k and top-p.
os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")

from transformers import PreTrainedTokenizerFast
from workload import END, RL_WORKLOADS, SPECIALS, WORKLOADS, Workload, config_of, read_rows, write_multimodal

# vLLM is imported late, because trl_vllm_baseline.py imports this file, and TRL has to be the first to import vLLM.
if TYPE_CHECKING:
    from vllm import LLM

DECODE_BATCHES = (1, 16, 64, 256)
DECODE_CONTEXT, SHORT, LONG = 600, 32, 160
# vLLM caches a state only at the end of a block, which is longer than a prompt here, and its newer runner not at all.
QWEN3_5_SETTINGS = {"language_model_only": True, "gdn_prefill_backend": "triton", "enable_prefix_caching": False}


def sample(llm: "LLM", prompts: list[list[int]], **settings: Any) -> tuple[float, int]:
    """Return the seconds taken and the number of tokens sampled."""
    from vllm import SamplingParams

    params = SamplingParams(
        temperature=1.0, top_k=0, top_p=1.0, logprobs=0, flat_logprobs=True, detokenize=False, **settings
    )
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    started = time.perf_counter()
    results = llm.generate(requests, params, use_tqdm=False)
    seconds = time.perf_counter() - started
    return seconds, sum(len(output.token_ids) for result in results for output in result.outputs)


def time_steps(llm: "LLM", workload: Workload, folder: Path, steps: int) -> dict[str, Any]:
    """Warm up on the first step's prompts, and then time each of `steps` on prompts that the cache has not seen."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder / "model")
    size = workload.prompts_per_step
    chats = [row["prompt"] for row in read_rows(folder)[: (steps + 1) * size]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    group = dict(n=workload.group_size, stop_token_ids=[END])

    sample(llm, prompts[:size], max_tokens=32, **group)
    sample(llm, prompts[:1], max_tokens=4)  # A batch of one, as in a step's tail, compiles separately.
    seconds, tokens = [], []
    for step in range(1, steps + 1):
        fresh = prompts[step * size : (step + 1) * size]
        elapsed, count = sample(llm, fresh, max_tokens=workload.max_completion, **group)
        print(f"step {step}: {count} tokens in {elapsed:.2f} s", file=sys.stderr)
        seconds.append(elapsed)
        tokens.append(count)
    return {"sampling_seconds": round(statistics.median(seconds), 3), **throughput(seconds, tokens)}


def throughput(seconds: list[float], tokens: list[int]) -> dict[str, Any]:
    """Return the figures that both vLLM baselines give, from each timed step's seconds and sampled tokens."""
    return {
        "tokens_per_step": sum(tokens) // len(tokens),
        "tokens_per_second": round(sum(tokens) / sum(seconds)),
        "seconds": [round(step, 3) for step in seconds],
        "tokens": tokens,
    }


def time_decode_step(llm: "LLM", batch: int, vocab_size: int) -> float:
    """Return the milliseconds for one decode step of `batch` sequences that share no prefix."""
    rng = random.Random(batch)
    length = DECODE_CONTEXT - (SHORT + LONG) // 2
    prompts = [rng.choices(range(len(SPECIALS), vocab_size), k=length) for _ in range(batch)]

    def seconds(tokens: int) -> float:
        return sample(llm, prompts, max_tokens=tokens, ignore_eos=True)[0]

    seconds(4)  # This fills the prefix cache, so that both lengths pay the same small prefill.
    extra = statistics.median(seconds(LONG) - seconds(SHORT) for _ in range(3))
    return round(1000 * extra / (LONG - SHORT), 3)


def run(name: str, args: argparse.Namespace) -> None:
    """Start an engine for one workload, print its lines, and shut the engine down."""
    import vllm
    from vllm import LLM
    from vllm.platforms import current_platform

    workload, decode = WORKLOADS[name], name == args.decode_on
    batch = max(workload.prompts_per_step * workload.group_size, DECODE_BATCHES[-1] if decode else 0)
    context = max(workload.prompt_tokens[1] + workload.max_completion, DECODE_CONTEXT + LONG)
    settings = dict(
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_model_len=context,
        max_num_seqs=batch,  # CUDA graphs are captured up to twice this size, 512 at most.
        enable_prefix_caching=True,
        async_scheduling=True,
        gpu_memory_utilization=0.85,
    )
    model = args.folder / name / "model"
    if config_of(workload.architecture).model_type == "qwen3_5_text":  # vLLM 0.23 loads it only in its wrapper
        settings, model = settings | QWEN3_5_SETTINGS, model.with_name("multimodal")
        if not model.exists():
            write_multimodal(model.parent)
    started = time.perf_counter()
    llm = LLM(str(model), **settings | args.engine)
    config = llm.llm_engine.vllm_config
    common = {
        "workload": name,
        "vllm": vllm.__version__,
        "gpu": current_platform.get_device_name(),
        "model_runner": 2 if config.use_v2_model_runner else 1,
        "largest_graph": config.compilation_config.max_cudagraph_capture_size,
        "engine": args.engine,
        "engine_start_seconds": round(time.perf_counter() - started, 1),
    }
    try:
        steps = args.steps or (1 if name == "reason" else 3)
        print(json.dumps(common | time_steps(llm, workload, args.folder / name, steps)), flush=True)
        if decode:
            vocab_size = config_of(workload.architecture).vocab_size
            table = {size: time_decode_step(llm, size, vocab_size) for size in DECODE_BATCHES}
            print(json.dumps(common | {"context": DECODE_CONTEXT, "decode_step_ms": table}), flush=True)
    finally:
        llm.llm_engine.engine_core.shutdown(timeout=30)  # This waits for the engine to end and free the GPU.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where workloads are kept, each in a folder of its name")
    parser.add_argument("workloads", nargs="+", choices=RL_WORKLOADS)
    parser.add_argument("--steps", type=int, choices=range(1, 16), help="3 by default, and 1 for `reason`")
    parser.add_argument("--decode-on", default="math", help="the workload that times decode steps, or none")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments for LLM, as JSON")
    args = parser.parse_args()
    for name in args.workloads:
        run(name, args)


if __name__ == "__main__":
    main()
