"""Records every collective that a rank really issues, and holds the record against `schedule.txt`."""

import contextlib
import json
import re
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from minirl.checkpoint.checkpoints import Checkpoints
from minirl.engine import sharded
from minirl.utils.phases import watched_by
from minirl.watchdog.progress import progress

TENSOR_KINDS = {"_allgather_base_": "all-gather", "_reduce_scatter_base_": "reduce-scatter", "allreduce_": "all-reduce"}
# torch sends a Python object as its size, and then its bytes.
OBJECT_OPERATORS = {
    "meeting": ["allgather_", "allgather_"],
    "byte-gather": ["allgather_"],
    "all-to-all": ["alltoall_base_"],
    "byte-broadcast": ["broadcast_"],
    "gather": ["allgather_", "gather_"],
    "scatter": ["broadcast_", "scatter_", "scatter_"],
    "broadcast": ["broadcast_", "broadcast_"],
}


class Recorder(TorchDispatchMode):
    def __init__(self, visits):
        super().__init__()
        self.visits = (
            visits  # [phase, step, [[kind, bytes], ...], and M if there is one] for each time that a phase is entered
        )

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or blocks would run uncompiled under this mode

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = function(*args, **kwargs or {})
        name = function.__name__.split(".")[0]
        if "c10d" in function.namespace:
            tensors = [leaf for leaf in tree_leaves([args, result]) if isinstance(leaf, torch.Tensor)]
            if name == "_allgather_base_" and not tensors[0].is_floating_point():  # how newer torch sends objects
                name = "allgather_"
            kind = TENSOR_KINDS.get(name)
            self.visits[-1][2].append([kind, max(tensor.nbytes for tensor in tensors)] if kind else [name, None])
        return result


@contextlib.contextmanager
def record(ranks, config):
    main, background, write = [["start", 0, []]], [], Checkpoints._write

    def recorded_write(*arguments):
        background.append(["background", progress.saving, []])
        with Recorder(background):
            write(*arguments)

    def entered():
        main.append([progress.phase, progress.step, []])

    def recorded_balance(*arguments, balance=sharded.balance):
        shares = balance(*arguments)
        main[-1].append(len(shares[0]))
        return shares

    progress.reset()
    saving = mock.patch.object(Checkpoints, "_write", recorded_write)
    with (
        mock.patch.object(progress, "on_change", entered),
        saving,
        mock.patch.object(sharded, "balance", recorded_balance),
        watched_by(progress),
        Recorder(main),
    ):
        yield
    Path(config.run.dir, f"issued-{ranks.rank}.json").write_text(json.dumps(main + background))


def assert_as_scheduled(run, ranks, phases):
    first, *others = (json.loads((run.path / f"issued-{rank}.json").read_text()) for rank in range(ranks))
    assert all(other == first for other in others)  # in the same order, too

    _, table = (run.path / "schedule.txt").read_text().split("\nphase ")
    rows = [re.split(r"\s{2,}", line) for line in table.splitlines()[1:]]
    assert {phase for phase, *_ in first} == {
        "start",
        "data",
        "evaluation",
        "report",
        "measure",
        "update",
        "save",
        "background",
        "export",
        "finish",
        *phases,
    }
    silent = {"start", "rollout", "evaluation"}
    assert {row[0] for row in rows} <= {phase for phase, *_ in first} - silent
    for phase, step, issued, *micro_batches in first[1:]:
        expected = Counter()
        for _, kind, count, size, _ in (row for row in rows if row[0] == phase):
            times = int(count.split()[0]) * (micro_batches[0] if count.endswith("M") else 1)
            if size == "-":
                expected.update((name, None) for name in OBJECT_OPERATORS[kind] * times)
            else:
                expected[kind, int(size.replace(",", ""))] += times
        issued = Counter(map(tuple, issued))
        assert issued == expected, (phase, step)
