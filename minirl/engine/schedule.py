"""The gather schedule: every collective of a run, as plain data.

It depends on the settings, the model's shape and the agreed number of micro-batches, and never on a
rank's own data. `Schedule` is what drives FSDP2. `traffic` lists all that a rank then issues, and a
test holds that list against what the ranks really send.
"""

import math
from dataclasses import dataclass

import torch

from minirl.config import Gather, Reduce
from minirl.engine.plan import Plan
from minirl.model.architecture import Architecture
from minirl.model.folder import divide_into_files
from minirl.model.transformer import LanguageModel
from minirl.report.console import table


@dataclass(frozen=True)
class Schedule:
    """One pass of a model over its micro-batches."""

    keep_blocks: bool
    """Gather all blocks before the first micro-batch, rather than each around its use, one block ahead."""
    reduce_after: tuple[bool, ...]
    """For each micro-batch, whether its backward pass ends each unit with a reduce-scatter."""

    @classmethod
    def for_update(cls, gather: Gather, reduce: Reduce, micro_batches: int) -> "Schedule":
        return cls(gather == "update", (*[reduce == "micro_batch"] * (micro_batches - 1), True))

    @classmethod
    def for_scoring(cls, gather: Gather, micro_batches: int) -> "Schedule":
        return cls(gather == "update", (False,) * micro_batches)


@dataclass(frozen=True)
class Collective:
    phase: str
    kind: str
    what: str
    once: int
    per_micro_batch: int = 0
    bytes: int | None = None
    """Of the whole tensor, for weights and gradients. None for Python objects, which go over gloo."""


def traffic(
    shape: Architecture,
    plan: Plan,
    *,
    reference: bool,
    ranks: int,
    shards: int,
    dtype: torch.dtype,
    export_dtype: torch.dtype,
) -> list[Collective]:
    """What each rank issues whenever it goes through a phase."""
    weights = dict(LanguageModel.on_meta(shape).named_parameters())
    padded = {
        name: math.ceil(len(weight) / shards) * shards * math.prod(weight.shape[1:]) for name, weight in weights.items()
    }
    block = sum(size for name, size in padded.items() if name.startswith("model.layers.0."))
    units = [("root", 1, sum(padded.values()) - block * shape.blocks), ("block", shape.blocks, block)]

    def for_units(phase: str, kind: str, element_bytes: float, root: int = 0, blocks: int = 0) -> list[Collective]:
        """`root` and `blocks` say how often in each micro-batch. 0 means once in the phase."""
        return [
            Collective(phase, kind, what, 0 if each else count, each * count, round(size * element_bytes))
            for (what, count, size), each in zip(units, (root, blocks), strict=True)
        ]

    regathers, rereduces = int(plan.gather == "block"), int(plan.reduce == "micro_batch")
    scoring = [
        Collective("reference", "meeting", "stop flag", 0, 1),
        *for_units("reference", "all-gather", dtype.itemsize, blocks=regathers),
    ]
    exported = [size * export_dtype.itemsize for size in padded.values()]
    files = divide_into_files({name: weight.numel() * export_dtype.itemsize for name, weight in weights.items()})
    rows = [
        Collective("exchange", "meeting", "errors and stop flag, then episodes", 2),
        Collective("report", "meeting", "errors in writing the logs or a checkpoint", 1),
        *(scoring if reference else []),
        Collective("update", "meeting", "stop flag", 0, 1),
        *for_units("update", "all-gather", dtype.itemsize, blocks=2 * regathers),
        *for_units("update", "reduce-scatter", 4, root=rereduces, blocks=rereduces),
        *for_units("update", "all-reduce", 4 / shards),
        Collective("update", "meeting", "gradient norm, then metrics", 2),
        *for_units("refresh", "all-gather", dtype.itemsize),
        Collective("save", "meeting", "the end of the save before", 1),
        Collective("background", "meeting", "errors, twice; checksums; the end", 4),
        Collective("background", "gather", "plans, then results", 2),
        Collective("background", "scatter", "plans", 1),
        Collective("background", "broadcast", "metadata", 1),
        Collective("export", "meeting", "around each file", len(files) + 2),
        *(Collective("export", "all-gather", "tensor", exported.count(n), 0, n) for n in dict.fromkeys(exported)),
    ]
    members = {"all-gather": shards, "reduce-scatter": shards, "all-reduce": ranks // shards, "meeting": ranks}
    return [row for row in rows if members.get(row.kind) != 1]  # these are skipped in a group of one


_LEGEND = """\
Every collective that each of the {ranks} ranks issues, each time that it goes through a phase.

A step is: rollout, exchange, report, reference (with a KL term), update, refresh, report. An evaluation
adds evaluation and exchange. A checkpoint adds save, and background on another thread.
Rollout and evaluation issue nothing.

M is the step's number of micro-batches: `micro_batches` in metrics.jsonl. The root is the embeddings,
the last norm and the head. A meeting is an all-gather of Python objects. Rows with bytes, which are
those of the whole tensor, go over NCCL on GPUs. The others go over gloo.
"""


def describe(rows: list[Collective], ranks: int) -> str:
    cells = [
        [row.phase, row.kind, f"{row.once or f'{row.per_micro_batch} x M'}", row.bytes and f"{row.bytes:,}", row.what]
        for row in rows
    ]
    return f"{_LEGEND.format(ranks=ranks)}\n{table([['phase', 'collective', 'count', 'bytes each', 'of'], *cells])}\n"
