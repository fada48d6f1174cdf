"""A key-value store for this start of the job, clean of every earlier one.

torchrun keeps one store across restarts. A new rank could read a dead rank's address from it, and
the count of restarts is no help, since it differs between nodes. So rank 0 names the attempt, and
tells each rank that name under a key which the rank has just made up.
"""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from minirl.errors import UserError

_JOIN_SECONDS = 300


def fresh_store() -> tuple[dist.Store, str, int, int]:
    """The store, the prefix of its keys in torchrun's, this rank, and the number of ranks."""
    if "RANK" not in os.environ:
        return dist.HashStore(), "", 0, 1
    store, rank, count = next(dist.rendezvous("env://", timeout=timedelta(seconds=2 * _JOIN_SECONDS)))
    name = uuid.uuid4().hex
    if rank:
        store.set(f"minirl/hello/{rank}", name)
        name = store.get(f"minirl/welcome/{name}").decode()
        store.set(f"minirl/{name}/joined/{rank}", "")
    else:
        _welcome(store, name, count)
    return dist.PrefixStore(f"minirl/{name}", store), f"minirl/{name}", rank, count


def _welcome(store: dist.Store, attempt: str, count: int) -> None:
    missing, deadline = list(range(1, count)), time.monotonic() + _JOIN_SECONDS
    while missing := [rank for rank in missing if not store.check([f"minirl/{attempt}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise UserError(f"rank {missing[0]} did not join the job within {_JOIN_SECONDS} seconds.")
        for key in (f"minirl/hello/{rank}" for rank in missing):
            if store.check([key]):
                store.set(f"minirl/welcome/{store.get(key).decode()}", attempt)
        time.sleep(0.02)
