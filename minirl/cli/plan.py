"""`minirl plan`: whether a run fits on some GPUs, with which settings, and what it sends between them."""

import json
import sys
from collections import Counter
from typing import Any

from minirl.config import Config
from minirl.inputs import with_limit_from_rows
from minirl.model.sources import find_model_configs
from minirl.planner import search, timing
from minirl.planner.footprint import ITEMS, footprint
from minirl.planner.plan import Machine, Plan, Setup
from minirl.planner.remedies import remedies
from minirl.report import plans
from minirl.utils.console import say, table
from minirl.utils.memory import GIB


def plan(config: Config, machine: Machine, as_json: bool) -> None:
    """Print the fastest plan, and exit with 1 if the run cannot fit."""
    model_configs = find_model_configs(config)
    config, warnings = with_limit_from_rows(config)
    setup = Setup.at_the_limits(config, model_configs, machine)
    warnings += plans.context_warnings(setup)
    best = search.make_plan(setup)
    if search.fits(setup, best):
        warnings += plans.decoding_warnings(setup, best)
    say(json.dumps(_as_json(setup, best, warnings)) if as_json else _as_text(setup, best, warnings))
    if not search.fits(setup, best):
        sys.exit(1)


def _as_text(setup: Setup, plan: Plan, warnings: list[str]) -> str:
    rows = [[*key, count, f"{size / GIB:,.2f}"] for key, (count, size) in _traffic(setup, plan).items()]
    traffic = table([["phase", "collective", "count", "GiB"], *rows]) if rows else "None, on one rank."
    heading = "The gather schedule for a step in which the mean completion has half the maximum length"
    schedule = f"{heading if setup.samples else 'The gather schedule for a step'}\n{traffic}"
    lines = [f"{plans.decoding(setup, plan)}."] if setup.samples and search.fits(setup, plan) else []
    lines += [f"warning: {warning}" for warning in warnings]
    return "\n\n".join([plans.memory_table(setup, plan), schedule, *lines, plans.whether_it_fits(setup, plan)])


def _as_json(setup: Setup, plan: Plan, warnings: list[str]) -> dict[str, Any]:
    needs = footprint(setup, plan)
    fits = search.fits(setup, plan)
    return {
        "fits": fits,
        "peak_gib": needs.peak / GIB,
        "available_gib": setup.available_bytes / GIB,
        "host_gib": sum(needs.host.values()) * setup.machine.ranks_per_node / GIB,
        "phases": {
            phase: {item: sizes[item] / GIB for item in ITEMS if sizes.get(item)}
            for phase, sizes in needs.phases.items()
        },
        "system": plans.chosen(setup, plan),
        "decoding_at_once": plans.decoding_at_once(setup, plan) if setup.samples else None,
        "traffic": [
            {"phase": phase, "collective": kind, "count": count, "bytes": size}
            for (phase, kind), (count, size) in _traffic(setup, plan).items()
        ],
        "warnings": warnings,
        "cause": None if fits else plans.cause(setup, plan),
        "remedies": [] if fits else remedies(setup),
    }


def _traffic(setup: Setup, plan: Plan) -> dict[tuple[str, str], tuple[int, int]]:
    """Return the count and the bytes of a step's collectives, by phase and kind."""
    counts: Counter[tuple[str, str]] = Counter()
    sizes = counts.copy()
    for row, count in timing.traffic(setup, plan):
        counts[row.phase, row.kind] += count
        sizes[row.phase, row.kind] += count * (row.bytes or 0)
    return {key: (counts[key], sizes[key]) for key in counts}
