"""Every collective that a rank issues in a run, as plain data, for `schedule.txt` and for the estimate of traffic.

The list depends on the settings, the models' sizes and the agreed number of micro-batches, and never on a rank's own
data. A test holds it against what the ranks really send.
"""

from collections import Counter
from dataclasses import dataclass, replace

import torch

from minirl.algorithms import UPDATE_PHASES, Role
from minirl.model.folder import divide_into_files
from minirl.planner.plan import Plan, Setup, meta_model
from minirl.utils.console import table


@dataclass(frozen=True)
class Collective:
    phase: str
    kind: str
    what: str
    count: int = 1
    per_micro_batch: bool = False
    """Whether the count is for each micro-batch, and not for the whole phase."""
    bytes: int | None = None
    """The size of the whole tensor, for weights and gradients. It is None for Python objects, which go over gloo."""


def in_a_step(setup: Setup, plan: Plan) -> list[Collective]:
    """Return what each rank issues whenever it goes through a phase of a step."""

    def for_units(role: Role, phase: str, kind: str, itemsize: float, repeats: bool = False) -> list[Collective]:
        """Return a collective for each of FSDP2's units: once in the phase, or if it `repeats`, in each micro-batch."""
        sizes = setup.sizes[role].sharded if kind == "all-gather" else setup.sizes[role].trainable
        units = [("root", sizes.root, 1), *(("layer", size, count) for size, count in sizes.layers.items())]
        return [Collective(phase, kind, unit, count, repeats, round(size * itemsize)) for unit, size, count in units]

    def all_gathers(role: Role, phase: str, uses: int) -> list[Collective]:
        """Return a pass's all-gathers. A layer that is not kept has one for each of its `uses` in a micro-batch."""
        root, *layers = for_units(role, phase, "all-gather", plan.torch_dtype.itemsize)
        if plan.gather == "block":
            layers = [replace(row, count=row.count * uses, per_micro_batch=True) for row in layers]
        return [root, *layers]

    def fetching_routes(phase: str) -> list[Collective]:
        rows = [Collective(phase, "meeting", "whose routes each rank needs, then their sizes", 2)]
        return [*rows, Collective(phase, "all-to-all", "routes")] if setup.replayed_routes else []

    rows = [Collective("data", "meeting", "errors in the step's rows")]
    if not setup.samples:
        rows.append(Collective("data", "meeting", "their tokens"))
    if setup.config.rollout.extra_groups:
        rows += fetching_routes("routes")
    if setup.samples:
        rows.append(Collective("exchange", "meeting", "errors and stop flag, then episodes", 2))
        rows.append(Collective("exchange", "byte-gather", "their tokens"))
    if "reward_model" in setup.model_configs:
        rows.append(Collective("reward_model", "meeting", "errors, then its tokens", 2))
    for role in setup.model_configs:
        if role != "policy" or not setup.samples or setup.scores_the_policy:
            rows += fetching_routes(role) if role == "policy" else []
            rows.append(Collective(role, "meeting", "stop flag", per_micro_batch=True))
            rows += all_gathers(role, role, uses=1)
            rows.append(Collective(role, "meeting", "outputs"))
    if setup.samples and setup.config.loss.has_custom_advantage:
        rows.append(Collective("advantages", "meeting", "errors in the user's function"))
        rows.append(Collective("advantages", "byte-broadcast", "rank 0's advantages"))
    rows.append(Collective("report", "meeting", "errors in writing the logs or a checkpoint"))
    for role in setup.learners:
        phase = UPDATE_PHASES[role]
        rows += fetching_routes(phase) if role == "policy" else []
        rows.append(Collective(phase, "meeting", "stop flag", per_micro_batch=True))
        rows += all_gathers(role, phase, uses=2)
        rows += for_units(role, phase, "reduce-scatter", 4, repeats=plan.reduce == "micro_batch")
        rows += for_units(role, phase, "all-reduce", 4 / setup.shards)
        rows.append(Collective(phase, "meeting", "gradient norm, then metrics", 2))
    if setup.samples:
        rows += for_units("policy", "refresh", "all-gather", plan.torch_dtype.itemsize)
    rows.append(Collective("measure", "meeting", "memory, and whether a save is due"))
    return _issued(setup, rows)


def everything(setup: Setup, plan: Plan, export_dtype: torch.dtype) -> list[Collective]:
    """Return the collectives of a step, and then those of saving and of the export."""
    policy = setup.model_configs["policy"]
    itemsize = 4 if policy.lora else export_dtype.itemsize
    gathered = Counter(size * itemsize for size in setup.sizes["policy"].trainable_tensors)
    weights = meta_model(policy).named_parameters()
    files = {} if policy.lora else divide_into_files({name: weight.numel() * itemsize for name, weight in weights})
    rows = [
        Collective("save", "meeting", "the end of the save before"),
        Collective("background", "meeting", "errors, twice; checksums; the end", 4),
        Collective("background", "gather", "plans, then results", 2),
        Collective("background", "scatter", "plans"),
        Collective("background", "broadcast", "metadata"),
        Collective("export", "meeting", "around the adapter" if policy.lora else "around each file", len(files) + 2),
        *(Collective("export", "all-gather", "tensor", count, bytes=size) for size, count in gathered.items()),
        Collective("finish", "meeting", "errors in the upload"),
    ]
    return in_a_step(setup, plan) + _issued(setup, rows)


def _issued(setup: Setup, rows: list[Collective]) -> list[Collective]:
    """Leave out the collectives that are skipped in a group of one rank, or for a unit with no such parameters."""
    world, shards = setup.machine.world_size, setup.shards
    members = {"all-gather": shards, "reduce-scatter": shards, "all-reduce": world // shards}
    members |= {"meeting": world, "byte-gather": world, "byte-broadcast": world, "all-to-all": world}
    return [row for row in rows if members.get(row.kind) != 1 and row.bytes != 0]


_LEGEND = """\
Every collective that a rank issues, each time that it goes through a phase. The world size is {ranks}.

An RL step is: data, routes, rollout, exchange and reward_model, for each round; reference, teacher, critic; advantages;
report; policy; update and critic_update, for each mini-batch; refresh; measure; report. A supervised
step is: data, reference, update, measure, report. A phase named after a model is a pass of it with no gradient. An
evaluation adds evaluation, the phases that it needs, and report. A checkpoint adds save, and background on
another thread. In fp16, an update that overflows is done again.
Rollout and evaluation issue nothing. Other phases that are not listed below do not occur in this run.

M is the number of micro-batches in the pass, which all ranks work out alike. The root is the embeddings,
the last norm and the head. A meeting is an all-gather of Python objects, and a byte-gather is one of
raw bytes. Rows with bytes, which are
those of the whole tensor, go over NCCL on GPUs. The others go over gloo.
"""


def describe(rows: list[Collective], world_size: int) -> str:
    cells = [["phase", "collective", "count", "bytes each", "of"]]
    for row in rows:
        count = f"{row.count} x M" if row.per_micro_batch else str(row.count)
        cells.append([row.phase, row.kind, count, f"{row.bytes:,}" if row.bytes else "-", row.what])
    return f"{_LEGEND.format(ranks=world_size)}\n{table(cells)}\n"
