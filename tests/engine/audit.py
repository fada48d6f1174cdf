"""Records every collective that a rank really issues, and holds the record against `schedule.txt`."""

import contextlib
import functools
import json
import re
import threading
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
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


@contextlib.contextmanager
def on_each_collective(note):
    """Call `note` with the kind and the bytes of each of c10d's operators that runs, on any thread.

    A dispatch mode would see them too, but it makes every other operator several times slower.
    """

    def noting(operator, keys, *args, **kwargs):
        result = operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)
        name = operator.__name__.split(".")[0]
        tensors = [leaf for leaf in tree_leaves([args, result]) if isinstance(leaf, torch.Tensor)]
        if name == "_allgather_base_" and not tensors[0].is_floating_point():  # how newer torch sends objects
            name = "allgather_"
        kind = TENSOR_KINDS.get(name)
        note([kind, max(tensor.nbytes for tensor in tensors)] if kind else [name, None])
        return result

    names = [name.removeprefix("c10d::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name in names:
            operator = getattr(torch.ops.c10d, name).default
            library.impl(operator, functools.partial(noting, operator), "BackendSelect", with_keyset=True)
        yield


@contextlib.contextmanager
def record(ranks, config):
    # Each has [phase, step, [[kind, bytes], ...], and M if there is one] for each time that a phase is entered.
    main, background = [["start", 0, []]], []
    write, this_thread = Checkpoints._write, threading.local()

    def recorded_write(*arguments):
        background.append(["background", progress.saving, []])
        with mock.patch.object(this_thread, "visits", background, create=True):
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
        on_each_collective(lambda issued: getattr(this_thread, "visits", main)[-1][2].append(issued)),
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
