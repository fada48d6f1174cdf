"""Time a decode step at batch 256 with and without top-p and top-k, and print a JSON line.

    python bench/picking.py

The model has the `math` workload's shape and random weights, each sequence has about 600 keys, and end ids are ignored.
It exits with 1 if a cut costs more than a fifth.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from workload import WORKLOADS, config_of

from minirl.config import RolloutConfig
from minirl.model.architecture import Architecture
from minirl.model.head import Softmax
from minirl.model.inference import InferenceModel
from minirl.model.transformer import on_meta
from minirl.sampler.kv_cache import KVCache
from minirl.sampler.runner import MAX_STEPS, Cursor, Runner
from minirl.sampler.sampling import SamplingParams
from minirl.sampler.seats import Seats

BATCH, KEYS, REPEATS, BAR = 256, 600, 15, 1.2
CUTS = {"plain": {}, "top-p 0.9": {"top_p": 0.9}, "top-p 0.9, top-k 50": {"top_p": 0.9, "top_k": 50}}
ARCHITECTURE = WORKLOADS["math"].architecture
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_runner(architecture: str, batch: int, settings: dict[str, Any]) -> Runner:
    """`settings` are those of the `rollout` section."""
    with tempfile.TemporaryDirectory() as folder:
        config_of(architecture).save_pretrained(folder)
        model_config, device = Architecture.read(Path(folder, "config.json")), torch.device(DEVICE)
    softmax = Softmax(1.0, range(model_config.vocab_size), model_config.vocab_size, device)
    config, dtype = RolloutConfig(**settings), torch.bfloat16 if DEVICE == "cuda" else torch.float32
    cache = KVCache(model_config, batch * (KEYS + MAX_STEPS), batch, dtype, device)
    for keys, values in cache.layers:
        keys.normal_(), values.normal_()
    model = InferenceModel(model_config, dtype, device, config.weights == "int8")
    runner = Runner(model, cache, Seats(cache, end_ids=()), SamplingParams.of(config, softmax), batch)
    weights = on_meta(model_config).named_parameters()
    runner.load((name, torch.normal(float("norm" in name), 0.02, w.shape, device=device)) for name, w in weights)
    return runner


def milliseconds(runner: Runner, batch: int) -> float:
    cursors = [Cursor(0, 0, row * (KEYS + MAX_STEPS), KEYS, KEYS + MAX_STEPS - 1, row, row) for row in range(batch)]
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        runner.decode(cursors, MAX_STEPS)()
        times.append(time.perf_counter() - began)
    return round(1000 * statistics.median(times) / MAX_STEPS, 3)


def main() -> None:
    results = {name: milliseconds(make_runner(ARCHITECTURE, BATCH, cut), BATCH) for name, cut in CUTS.items()}
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu"
    print(json.dumps({"device": device, "milliseconds": results}))
    if max(results.values()) > BAR * results["plain"]:
        sys.exit(f"A cut costs more than {BAR - 1:.0%}.")


if __name__ == "__main__":
    main()
