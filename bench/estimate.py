"""Work out traffic and step time for the `grpo-7b` recipe on many A100s, as a Markdown table.

    python bench/estimate.py

Only the host's work on the exchanged episodes is measured: here, at each size, as `large_step.py` does. All else is
arithmetic on assumed speeds.
"""

import functools
import tempfile

import large_step
from workload import config_of

from minirl import recipe
from minirl.config import Config
from minirl.model.sources import find_model_configs
from minirl.planner import search, timing
from minirl.planner.plan import Machine, Setup

PROMPTS_PER_GPU = 4
CASES = (8, "full"), (64, "full"), (64, "hybrid"), (512, "full"), (512, "hybrid")
# The episodes travel over gloo, which is TCP. The exchange is three all-gathers, each a ring.
GLOO_SPEED, GLOO_HOP_SECONDS, ALL_GATHERS = 1e9, 1e-4, 3
COLUMNS = [
    *("GPUs", "`sharding`", "`gather`, `reduce`", "All-gather", "Reduce-scatter", "All-reduce", "Episodes"),
    *("Sampling", "Arithmetic", "Traffic", "Host copies", "Exchange, host", "Exchange, network", "Step"),
]
measure_once = functools.cache(large_step.measure)


def exchange(config: Config, gpus: int) -> tuple[int, list[float]]:
    """Return the bytes of episodes that each rank gets, and the seconds for those on the host and on the network."""
    rollout, prompt_tokens = config.rollout, config.data.max_prompt_tokens
    shape = large_step.Shape(prompt_tokens, rollout.max_new_tokens // 2, rollout.max_new_tokens, rollout.group_size)
    measured = measure_once("grpo", rollout.prompts_per_step * rollout.group_size, gpus, shape)
    on_the_network = measured["received_bytes"] / GLOO_SPEED + ALL_GATHERS * (gpus - 1) * GLOO_HOP_SECONDS
    return measured["received_bytes"], [measured["seconds"], on_the_network]


def row(gpus: int, sharding: str, folder: str) -> list[str]:
    flags = f"--model.path {folder} --rollout.prompts-per-step {PROMPTS_PER_GPU * gpus} --system.sharding {sharding}"
    config = recipe.parse(["grpo-7b", *flags.split()], "plan")
    setup = Setup.at_the_limits(config, find_model_configs(config), Machine.described(gpus, 8, 80, 1024))
    plan = search.make_plan(setup)
    traffic, kinds = timing.traffic(setup, plan), ("all-gather", "reduce-scatter", "all-reduce")
    sizes = [sum(each.bytes * count for each, count in traffic if each.kind == kind) for kind in kinds]
    received, exchange_seconds = exchange(config, gpus)
    seconds = [*timing.step_seconds(setup, plan).values(), *exchange_seconds]
    return [
        *(str(gpus), sharding, f"{plan.gather}, {plan.reduce}"),
        *(f"{size / 1e9:.0f} GB" for size in sizes),
        f"{received / 1e6:.0f} MB",
        *(f"{each:.2f} s" for each in [*seconds, sum(seconds)]),
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        config_of("Qwen2.5-7B").save_pretrained(folder)
        rows = [row(*case, folder) for case in CASES]
    for cells in [COLUMNS, ["---"] * len(COLUMNS), *rows]:
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
