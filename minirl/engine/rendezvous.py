"""The first meeting of the ranks, through torchrun's key-value store, before there is any channel.

torchrun keeps one store across restarts. A new rank could read a dead rank's address from it, and
the count of restarts is no help, since it differs between nodes. So rank 0 names the attempt, and
tells each rank that name under a key which the rank has just made up.
"""

import json
import os
import time
import uuid
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from minirl.base.errors import UserError

_JOIN_SECONDS = 300


@dataclass(frozen=True)
class Rendezvous:
    store: dist.Store
    """Clean of every earlier start of the job."""
    address: tuple[str, int, str] | None
    """The store's host, port and key prefix."""
    rank: int
    nodes: list[int]
    """Each rank's node."""

    @classmethod
    def attend(cls) -> "Rendezvous":
        """Find the other ranks that torchrun started, or else be a job of one."""
        if "RANK" not in os.environ:
            return cls(dist.HashStore(), None, 0, [0])
        store, rank, count = next(dist.rendezvous("env://", timeout=timedelta(seconds=2 * _JOIN_SECONDS)))
        name = uuid.uuid4().hex
        if rank:
            store.set(f"minirl/hello/{rank}", name)
            name = store.get(f"minirl/welcome/{name}").decode()
            store.set(f"minirl/{name}/joined/{rank}", "")
        else:
            _welcome(store, name, count)
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), f"minirl/{name}"
        meeting = cls(dist.PrefixStore(address[2], store), address, rank, [0] * count)
        return replace(meeting, nodes=meeting.gather("node", int(os.environ.get("GROUP_RANK", 0))))

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Every rank's value, as JSON. A topic serves once."""
        self.store.set(f"{topic}/{self.rank}", json.dumps(value))
        return [json.loads(text) for text in self.store.multi_get([f"{topic}/{n}" for n in range(len(self.nodes))])]


def _welcome(store: dist.Store, attempt: str, count: int) -> None:
    missing, deadline = list(range(1, count)), time.monotonic() + _JOIN_SECONDS
    while missing := [rank for rank in missing if not store.check([f"minirl/{attempt}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise UserError(f"rank {missing[0]} did not join the job within {_JOIN_SECONDS} seconds.")
        for key in (f"minirl/hello/{rank}" for rank in missing):
            if store.check([key]):
                store.set(f"minirl/welcome/{store.get(key).decode()}", attempt)
        time.sleep(0.02)
