"""Time the host's work in a large step, as one rank of 64, on a CPU: the exchange, the advantages and the packing.

    python bench/large_step.py [--episodes 8192 816] [--algorithms grpo ppo] [--ranks 64]

Completions have a mean of 4,096 tokens and a longest of 32,768, after a prompt of 512, in groups of 8. The other
ranks' episodes are read from files, in place of a network. No model runs:
PPO's values and reference are made up, outside the time but inside the memory, which is the whole process's peak.
Each case has a new process, and prints a JSON line with the median of three steps after a first. The script exits
with 1 if one takes over 2 s or 1.5 GiB.
"""

import argparse
import itertools
import json
import multiprocessing
import pickle
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import minirl
from minirl.config import Config
from minirl.data.prompts import Prompt
from minirl.data.rows import Row
from minirl.engine.packing import balance, pack
from minirl.engine.ranks import Ranks
from minirl.episode import Episode, Episodes, Ragged
from minirl.objectives.advantages import ESTIMATORS, AdvantageInputs, advantage_metrics, final_rewards
from minirl.objectives.losses import mini_batches
from minirl.rollout.rewards import fail_unscored, give_lowest
from minirl.rollout.rollout import Rollouts
from minirl.utils import memory

MICRO_BATCH_TOKENS = 16384
MAX_SECONDS, MAX_GIB = 2.0, 1.5
CPU = torch.device("cpu")


class Shape(NamedTuple):
    prompt_tokens: int
    mean_tokens: int
    longest: int
    group_size: int


LARGE = Shape(prompt_tokens=512, mean_tokens=4096, longest=32768, group_size=8)


def make_episodes(numbers: list[int], shape: Shape) -> list[Episode]:
    generator, episodes = np.random.default_rng(numbers[:1]), []
    for number in numbers:
        length = shape.longest if number == 0 else min(1 + int(generator.exponential(shape.mean_tokens)), shape.longest)
        ids, logprobs = generator.integers(150_000, size=length).tolist(), (-generator.random(length)).tolist()
        facts: dict[str, Any] = {"finish": "stop", "reward": float(generator.integers(2))}
        facts["entropies"] = generator.random(length).tolist()
        group, prompt = number // shape.group_size, [7] * shape.prompt_tokens
        episodes.append(Episode(group, number, prompt, ids, [True] * length, logprobs, **facts))
    return episodes


class RankOfMany(Ranks):
    """What each rank would send is in files of `folder`: the pickled header, and the bytes."""

    folder: ClassVar[Path]

    def all_gather(self, value: Any) -> list[Any]:
        pickle.dumps(value)
        return [pickle.loads((self.folder / f"{rank}.header").read_bytes()) for rank in range(self.world_size)]

    def receive_bytes(self, outputs: list[torch.Tensor], own: torch.Tensor, group: Any) -> None:
        for rank, output in enumerate(outputs):
            with (self.folder / f"{rank}.bytes").open("rb") as file:
                file.readinto(output.numpy())


def time_a_step(config: Config, ranks: RankOfMany, local_episodes: list[Episode]) -> dict[str, float]:
    began = time.perf_counter()
    with mock.patch.object(dist, "all_gather", ranks.receive_bytes):
        episodes = ranks.exchange(Episodes.of(local_episodes))
    seconds = {"exchange_seconds": time.perf_counter() - began}

    prompts = {group: Prompt([], Row({}, "")) for group in episodes.groups}
    ref_logprobs = values = None
    if config.loss.advantage == "gae":
        ref_logprobs, values = (Ragged(episodes.logprobs.values * x, episodes.logprobs.offsets) for x in (0.9, 0.5))
    began = time.perf_counter()
    episodes = replace(episodes, infos=give_lowest(fail_unscored(episodes.infos, prompts), {}))
    rollouts = Rollouts.keeping(prompts.keys(), episodes, prompts, needs_rewards=True)
    rewards = final_rewards(rollouts.episodes, config.reward, config.rollout.max_new_tokens)
    inputs = AdvantageInputs(rollouts.episodes, rewards, ref_logprobs, None, values)
    advantages, returns = ESTIMATORS[config.loss.advantage](inputs, config.loss)
    advantage_metrics(inputs, returns, config.loss)
    seconds["advantage_seconds"] = time.perf_counter() - began

    began, packed_tokens = time.perf_counter(), 0
    for batch in mini_batches(rollouts.episodes, rollouts.kept_groups, advantages, config, step=1):
        for rows in balance(batch.episodes, batch.policy_rows, ranks.world_size, MICRO_BATCH_TOKENS)[0]:
            micro_batch = pack(batch.episodes, rows, CPU)
            micro_batch.take(episodes.logprobs)
            packed_tokens += len(micro_batch.take(advantages))
    seconds["packing_seconds"] = time.perf_counter() - began
    sizes = {"episodes": len(episodes), "tokens": int(episodes.lengths.sum()), "packed_tokens": packed_tokens}
    return sizes | seconds | {"seconds": sum(seconds.values())}


def measure(algorithm: str, count: int, world_size: int, shape: Shape = LARGE) -> dict[str, Any]:
    torch.set_num_threads(1)  # a rank has a share of its node's cores
    config = minirl.configure(settings={"algorithm": algorithm, "rollout.max_new_tokens": shape.longest})
    ranks = RankOfMany(0, [0] * world_size, CPU)
    with tempfile.TemporaryDirectory() as folder:
        RankOfMany.folder = Path(folder)
        for rank in range(world_size):
            numbers = replace(ranks, rank=rank).share(range(count))
            header, payload = Episodes.of(make_episodes(numbers, shape)).to_bytes()
            Path(folder, f"{rank}.header").write_bytes(pickle.dumps((header, len(payload))))
            payload.tofile(Path(folder, f"{rank}.bytes"))
        received = sum(path.stat().st_size for path in Path(folder).iterdir())
        local_episodes = make_episodes(ranks.share(range(count)), shape)
        first, *steps = (time_a_step(config, ranks, local_episodes) for _ in range(4))
    figures = {name: statistics.median(step[name] for step in steps) for name in first}
    figures["received_bytes"] = received
    figures |= {"first_step_seconds": first["seconds"], "peak_gib": memory.usage(CPU)["peak_gib"]}
    return {"algorithm": algorithm} | {name: round(value, 3) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, nargs="+", default=[8192, 816])
    parser.add_argument("--algorithms", nargs="+", choices=["grpo", "ppo"], default=["grpo", "ppo"])
    parser.add_argument("--ranks", type=int, default=64)
    args = parser.parse_args()
    results = []
    for algorithm, count in itertools.product(args.algorithms, args.episodes):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results.append(pool.apply(measure, (algorithm, count, args.ranks)))
        print(json.dumps(results[-1]), flush=True)
    if any(result["seconds"] > MAX_SECONDS or result["peak_gib"] > MAX_GIB for result in results):
        sys.exit(f"A case took over {MAX_SECONDS} s or {MAX_GIB} GiB.")


if __name__ == "__main__":
    main()
