"""What each rank runs in `test_ranks.py`: several runs in one launch, since starting torch is the slow part."""

import contextlib
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from minirl import recipe
from minirl.checkpoint import lease
from minirl.data import dataset
from minirl.data.examples import Conversations
from minirl.engine import optimizer
from minirl.engine.learner import Learner
from minirl.engine.ranks import Ranks
from minirl.engine.rendezvous import Rendezvous, choose_device
from minirl.engine.sharded import ShardedModel
from minirl.launch import run_loop
from minirl.model.weights import Weights
from minirl.planner import search
from minirl.sampler.scheduler import Scheduler
from minirl.utils.errors import SharedError
from tests.engine.audit import record  # noqa: F401 (used by name)
from tests.routing import erratic_sampler  # noqa: F401


@contextlib.contextmanager
def nan_on_the_last_rank_once(ranks, config):
    run, factors = ShardedModel.run, iter([torch.nan] if ranks.rank == ranks.world_size - 1 else [])
    with mock.patch.object(ShardedModel, "run", lambda *arguments: [run(*arguments)[0] * next(factors, 1)]):
        yield


@contextlib.contextmanager
def overflow_on_the_last_rank_twice(ranks, config):
    """In the backward pass only, from a scale that would otherwise hold."""
    run, factors = ShardedModel.run, iter([torch.inf] * 2 * (ranks.rank == ranks.world_size - 1))
    update, factor = Learner._backward, [1]

    def updating(*arguments):
        factor[0] = next(factors, 1)
        return update(*arguments)

    def overflowing(*arguments):
        [output] = run(*arguments)
        output.register_hook(lambda gradient: gradient * factor[0])
        return [output]

    with (
        mock.patch.object(ShardedModel, "run", overflowing),
        mock.patch.object(Learner, "_backward", updating),
        mock.patch.dict(optimizer._COUNTERS, loss_scale=2**10),
    ):
        yield


@contextlib.contextmanager
def least_memory_on_the_last_rank(ranks, config):
    """It has a little too little for the fastest plan. The others have plenty."""
    sysconf, make_plan, here = os.sysconf, search.make_plan, Path(sys.argv[1]).parent
    pages = int(0.71 * 2**30 * ranks.world_size / sysconf("SC_PAGE_SIZE"))

    def recording(setup):
        plenty = replace(setup.machine, free_bytes=2**40, host_bytes=2**40)
        (here / "plan-with-plenty").write_text(str(make_plan(replace(setup, machine=plenty))))
        (here / f"plan-{ranks.rank}").write_text(str(plan := make_plan(setup)))
        return plan

    def little(name):
        return pages if name == "SC_PHYS_PAGES" and ranks.rank == ranks.world_size - 1 else sysconf(name)

    with mock.patch.object(os, "sysconf", little), mock.patch.object(search, "make_plan", recording):
        yield


@contextlib.contextmanager
def skewed_lengths(ranks, config):
    """Rank 0's completions are one token long, and the others' run to the limit."""
    generate = Scheduler.generate

    def skewed(self, *arguments):
        self._end_ids = set(range(1000) if ranks.is_rank0 else [])
        return generate(self, *arguments)

    with mock.patch.object(Scheduler, "generate", skewed):
        yield


@contextlib.contextmanager
def count_reads(ranks, config):
    read, counts = Weights.read, []

    def counting(*arguments):
        tensor = read(*arguments)
        counts.append(tensor.numel())
        return tensor

    with mock.patch.object(Weights, "read", counting):
        yield
    Path(sys.argv[1]).with_name(f"read-{ranks.rank}").write_text(str(sum(counts)))


@contextlib.contextmanager
def count_tokenised_rows(ranks, config):
    """The data set counts as large, and only one row is read at the start."""
    prepare, places = Conversations.prepare, []
    with (
        mock.patch.object(
            Conversations, "prepare", lambda x, rows: places.extend(r.place for r in rows) or prepare(x, rows)
        ),
        mock.patch.multiple(dataset, READ_WHOLE_UP_TO=0, SAMPLE_ROWS=1),
    ):
        yield
    Path(sys.argv[1]).with_name(f"tokenised-{ranks.rank}").write_text(json.dumps(places))


@contextlib.contextmanager
def no_shared_folder(ranks, config):
    """The last rank has a folder of its own at the same path."""
    wait, other = lease._wait_for_token, Path(f"{config.run.dir}-elsewhere")
    seen = mock.patch.object(
        lease, "_wait_for_token", lambda path, token: wait(other if ranks.rank == 2 else path, token)
    )
    with seen, mock.patch.object(lease, "_VISIBLE_WITHIN_SECONDS", 0.3):
        yield


if __name__ == "__main__":
    rendezvous = Rendezvous.attend()
    ranks = Ranks.join(rendezvous, choose_device(rendezvous)[0])
    for flags, patch in json.loads(Path(sys.argv[1]).read_text()):
        config = recipe.parse([flag.replace("{rank}", str(ranks.rank)) for flag in flags])
        with globals()[patch](ranks, config) if patch else contextlib.nullcontext():
            try:
                run_loop(config, ranks)
            except SharedError as error:
                Path(f"{config.run.dir}-error-{ranks.rank}").write_text(str(error))
    ranks.barrier()
    ranks.leave()
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    Path(sys.argv[1]).with_name(f"threads-{ranks.rank}").write_text("".join(threads))
