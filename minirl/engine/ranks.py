"""The ranks of a job, and the channels on which they talk.

Weights and gradients travel over NCCL, which gives up after ten minutes. Episodes, metrics and errors
go over gloo, where waiting is allowed, and ranks meet there before each phase that uses NCCL. So
healthy waiting never runs into a timeout, and stalls are left to the watchdog.
"""

import contextlib
import gc
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Self, TypeVar, TypeVarTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from minirl.config import Sharding
from minirl.engine.rendezvous import Rendezvous, choose_gloo_interface
from minirl.episode import Episodes
from minirl.utils.errors import Diverged, SharedError, Stopped, UserError, differences
from minirl.utils.phases import phase
from minirl.utils.private_torch import collectives_issued, forget_process_groups

_Value = TypeVar("_Value")
_Arguments = TypeVarTuple("_Arguments")
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Ranks:
    rank: int
    nodes: list[int]
    """The node of each rank."""
    device: torch.device
    check_stop: Callable[[], None] = lambda: None
    """It raises `Stopped` if this rank has been asked to stop."""
    _channels: dict[str, Any] = field(default_factory=dict)
    """The gloo group of each thread. Saving has its own, since its order among the main thread's collectives varies."""
    _thread: str = "main"
    _meshes: dict[tuple[int, ...], DeviceMesh] = field(default_factory=dict)
    _weight_channels: list[Any] = field(default_factory=list)

    @classmethod
    def join(
        cls, rendezvous: Rendezvous, device: torch.device, check_stop: Callable[[], None] = lambda: None
    ) -> "Ranks":
        """Open the channels and use them once, so that a network which cannot carry them shows at the start."""
        rank, nodes = rendezvous.rank, rendezvous.nodes
        options: dict[str, Any] = {"store": rendezvous.store, "rank": rank, "world_size": len(nodes)}
        choose_gloo_interface(rendezvous)
        if device.type == "cuda":
            dist.init_process_group("nccl", device_id=device, **options)
            dist.all_gather(list(torch.zeros(len(nodes), 1, device=device)), torch.zeros(1, device=device))
            torch.cuda.synchronize(device)  # NCCL connects its rings only for their first collective
        else:
            dist.init_process_group("gloo", **options)
        with phase("connecting") as connecting:
            connecting.tick()  # the first channel is open
            channels = {thread: dist.new_group(backend="gloo", timeout=_PATIENCE) for thread in ("main", "save")}
        ranks = cls(rank, nodes, device, check_stop, channels)
        ranks.barrier()
        return ranks

    def leave(self) -> None:
        """Close the channels, and wait for gloo's threads to end.

        Such a thread frees a collective's tensors after the caller has gone on, for which it takes the GIL. If Python
        is exiting by then, the process aborts. The threads end only when nothing refers to their group any more.
        """
        dist.destroy_process_group()
        self._channels.clear()
        if self.device.type == "cpu" and self.world_size > 1:  # the weights have travelled over gloo too
            self._weight_channels.clear()
            for mesh in self._meshes.values():
                forget_process_groups(mesh)
            gc.collect()  # FSDP2's state refers to the groups, and to itself
            gc.collect()  # after an error in a pass, autograd's graph held that state until the first collection

    @property
    def channel(self) -> Any:
        """The gloo process group."""
        return self._channels.get(self._thread)

    @property
    def world_size(self) -> int:
        return len(self.nodes)

    @property
    def node(self) -> int:
        return self.nodes[self.rank]

    @property
    def on_this_node(self) -> int:
        return self.nodes.count(self.node)

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def num_shards(self, sharding: Sharding) -> int:
        """Return over how many ranks one copy of the model is spread. Rank r holds shard r % num_shards."""
        if sharding == "full":
            return self.world_size
        if len(sizes := {self.nodes.count(node) for node in self.nodes}) > 1:
            raise SharedError(f'system.sharding = "hybrid" needs nodes of one size, not of {sorted(sizes)} ranks.')
        return self.on_this_node

    def mesh(self, sharding: Sharding) -> DeviceMesh:
        """Return the ranks as FSDP2 sees them. The first call is a collective."""
        shards = self.num_shards(sharding)
        shape = (shards,) if shards == self.world_size else (self.world_size // shards, shards)
        if shape not in self._meshes:
            names = ("replica", "shard")[-len(shape) :]
            self._meshes[shape] = mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
            self._weight_channels.extend(mesh.get_all_groups())
        return self._meshes[shape]

    def for_saving(self) -> Self:
        return replace(self, _thread="save")

    def collectives_issued(self) -> tuple[int, int]:
        """Return how many collectives the main thread has queued, and how many the thread that saves has."""
        main, save = self._channels.get("main"), self._channels.get("save")
        return collectives_issued([main, *self._weight_channels]), collectives_issued([save])

    def all_gather(self, value: _Value) -> list[_Value]:
        """Return every rank's value, on every rank. `schedule.txt` calls this a meeting."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        with phase("rank_wait"):
            dist.all_gather_object(values, value, group=self.channel)
        return values

    def barrier(self) -> None:
        self.all_gather(None)

    def share(self, items: Sequence[_Value]) -> list[_Value]:
        """Return this rank's slice of the items. `all_gather_lists` puts the slices back in order."""
        first, end = (len(items) * rank // self.world_size for rank in (self.rank, self.rank + 1))
        return list(items[first:end])

    def all_gather_lists(self, items: list[_Value]) -> list[_Value]:
        """Return the items of all ranks as one list, in the ranks' order."""
        return [item for part in self.all_gather(items) for item in part]

    def broadcast(self, values: np.ndarray) -> None:
        """Overwrite an array with rank 0's, which has the same size."""
        if self.world_size > 1:
            with phase("rank_wait"):
                dist.broadcast(torch.from_numpy(values), 0, group=self.channel)

    def exchange(self, episodes: Episodes) -> Episodes:
        """Return the episodes of all ranks, in the ranks' order.

        Their tokens can be hundreds of megabytes, so they travel as raw bytes, and only the rest is pickled.
        """
        if self.world_size == 1:
            return episodes
        with phase("rank_wait"):
            header, payload = episodes.to_bytes()
            headers, sizes = zip(*self.all_gather((header, len(payload))), strict=True)
            payloads = np.empty((self.world_size, max(*sizes, 1)), np.uint8)
            padded = torch.from_numpy(np.pad(payload, (0, payloads.shape[1] - len(payload))))
            dist.all_gather(list(torch.from_numpy(payloads)), padded, group=self.channel)
            parts = list(map(Episodes.from_bytes, headers, payloads))
            parts[self.rank] = episodes  # with their routes
            return Episodes.concatenate(parts)

    def fetch_routes(self, episodes: Episodes, rows: Sequence[int]) -> Episodes:
        """Return the episodes with the routes of these rows, from whichever ranks hold them, and with no others."""
        held = episodes.routes
        replies = [{row: held[row] for row in asked if held[row]} for asked in self.all_gather(rows)]
        fetched = {row: routes for reply in self.all_to_all(replies) for row, routes in reply.items()}
        return replace(episodes, routes=[fetched.get(row) for row in range(len(episodes))])

    def all_to_all(self, values: list[_Value]) -> list[_Value]:
        """Send each rank its own one of the values, and return those that each has sent to this rank."""
        if self.world_size == 1:
            return values
        with phase("rank_wait"):
            parts = [np.frombuffer(pickle.dumps(value), np.uint8) for value in values]
            sent_sizes = list(map(len, parts))
            sizes = [theirs[self.rank] for theirs in self.all_gather(sent_sizes)]
            sent, received = torch.from_numpy(np.concatenate(parts)), torch.empty(sum(sizes), dtype=torch.uint8)
            dist.all_to_all_single(received, sent, sizes, sent_sizes, group=self.channel)
            return [pickle.loads(part.numpy().data) for part in received.split(sizes)]

    @contextlib.contextmanager
    def together(self, meet_in: str = "barrier") -> Iterator[None]:
        """End a block of this rank's own work with a barrier, which is in the phase `meet_in`.

        A `UserError` or `Stopped` on any rank is then raised on all.
        """
        outcome: UserError | Stopped | None = None
        try:
            yield
        except (UserError, Stopped) as error:
            outcome = error
        with phase(meet_in):
            outcomes = self.all_gather(outcome)
        raise_together(outcomes)

    def on_rank0(self, work: Callable[[*_Arguments], object], *arguments: *_Arguments) -> None:
        """Do the work on rank 0. The others wait for it here, and share its errors."""
        with self.together():
            if self.is_rank0:
                work(*arguments)

    def stop_if_asked(self) -> None:
        """Meet at a barrier, and raise `Stopped` on every rank if any has been asked to stop."""
        with self.together():
            self.check_stop()

    def require_same(self, facts: dict[str, Any]) -> None:
        """Refuse ranks that disagree about a run, since sooner or later they would disagree about its collectives."""
        first, *others = self.all_gather(facts)
        for rank, other in enumerate(others, 1):
            if lines := differences(first, other):
                raise SharedError(f"Ranks 0 and {rank} were not started alike:\n{lines}")


def raise_together(outcomes: Sequence[UserError | Stopped | None]) -> None:
    """Given every rank's error or None, raise the one that speaks for all, if there is any."""
    for outcome in outcomes:
        if isinstance(outcome, Stopped):  # comes first, because the signal may have caused the errors
            raise outcome
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, Diverged):
            raise outcome
        if outcome:
            where = f"On rank {rank}: " if rank and not isinstance(outcome, SharedError) else ""
            raise SharedError(f"{where}{outcome}")
