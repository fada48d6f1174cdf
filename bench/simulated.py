"""Run a trial as rank 0 of a simulated world, on one GPU: true sizes, FSDP2's real streams, and no traffic.

    python bench/simulated.py RANKS [RECIPE] --run.trial-steps 2 [--section.key VALUE ...]

torch's fake process group stands in for NCCL, and the other ranks are taken to have what this one has.
Each rank counts as a node of its own, so the plan has all of this host's memory, and expects the network's speed.
The console shows the same lines as a trial of `minirl train`.
"""

import argparse
import math
import os
import random
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # as `minirl train` does

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from minirl import launch, recipe
from minirl.config import Config
from minirl.data.examples import Example
from minirl.engine.ranks import Ranks
from minirl.episode import Episodes
from minirl.utils.errors import UserError

shared: list[Any] = []  # all of what rank 0 last took its share of


class Simulated(Ranks):
    """In a trial all episodes are equally long, so any can stand for another."""

    def all_gather(self, value: Any) -> list[Any]:
        return [value] * self.world_size

    def share(self, items: Sequence[Any]) -> list[Any]:
        shared[:] = items
        return shared[: math.ceil(len(items) / self.world_size)]  # the largest share

    def exchange(self, episodes: Episodes) -> Episodes:
        first = episodes[0]
        return Episodes.of(
            [replace(first, group=each.group, prompt_ids=each.prompt_ids, reward=random.random()) for each in shared]
        )

    def all_to_all(self, values: list[Any]) -> list[Any]:
        return values[:1]

    def all_gather_lists(self, items: list[Any]) -> list[Any]:
        """Repeat an example, or a reward model's tokens, for all. A model's outputs on other ranks are left at 0."""
        return [items[0]] * len(shared) if isinstance(items[0], np.ndarray | Example) else items


def all_gather(output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
    output_tensor.view(-1, input_tensor.numel())[1:] = input_tensor  # rank 0's own part is in place already


def reduce_scatter(output: torch.Tensor, input: torch.Tensor, **_: Any) -> None:
    output.copy_(input[: len(output)])


def simulate(world_size: int, config: Config) -> None:
    if not config.run.trial_steps:
        raise UserError("Only a trial can be simulated. Give --run.trial-steps.")
    if config.rollout.extra_groups:
        raise UserError("Partial rollouts cannot be simulated. Set --rollout.extra-groups 0.")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    dist.all_gather_into_tensor = dist.all_gather_single = all_gather
    dist.reduce_scatter_tensor = dist.reduce_scatter_single = reduce_scatter
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    ranks = Simulated(0, list(range(world_size)), device)
    launch.run_loop(config, ranks)
    ranks.leave()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ranks", type=int)
    parser.add_argument("settings", nargs=argparse.REMAINDER, help="a recipe and flags, as for minirl train")
    args = parser.parse_args()
    try:
        simulate(args.ranks, recipe.parse(args.settings))
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
