"""The ranks of a job, and the channel on which they talk about everything but weights.

Weights and gradients travel over NCCL, which gives up after ten minutes. Episodes, metrics and errors
go over gloo, where waiting is allowed, and ranks meet there before each phase that uses NCCL.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from minirl.errors import SharedError, UserError

_Value = TypeVar("_Value")
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    on_this_node: int
    device: torch.device
    mesh: DeviceMesh
    _channel: Any

    @classmethod
    def join(cls) -> "Ranks":
        """Join the job that torchrun started, or else be a job of one."""
        on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        options: dict[str, Any] = (
            {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        )
        # With too few GPUs the ranks still meet, on the CPU, so that `check_devices` can say so once.
        if torch.cuda.device_count() >= on_this_node:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
            dist.init_process_group("nccl", device_id=device, **options)
        else:
            device = torch.device("cpu")
            dist.init_process_group("gloo", **options)
        count = dist.get_world_size()
        channel = dist.new_group(backend="gloo", timeout=_PATIENCE)
        return cls(dist.get_rank(), count, on_this_node, device, init_device_mesh(device.type, (count,)), channel)

    def leave(self) -> None:
        self.meet()
        dist.destroy_process_group()

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the arithmetic. Master weights, gradients and Adam's state are always fp32."""
        return torch.bfloat16 if self.device.type == "cuda" else torch.float32

    def check_devices(self) -> None:
        if 0 < (gpus := torch.cuda.device_count()) < self.on_this_node:
            raise UserError(f"This node has {gpus} GPUs for {self.on_this_node} ranks. Lower --nproc-per-node.")
        if self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) < (8, 0):
            name = torch.cuda.get_device_name(self.device)
            raise UserError(f"The {name} lacks bf16 and flash attention. An A100 or a newer card is needed.")

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's value, on every rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, group=self._channel)
        return values

    def meet(self) -> None:
        self.gather(None)

    def share(self, items: list[_Value]) -> list[_Value]:
        """This rank's run of the items. `concatenate` puts the runs back in order."""
        return items[len(items) * self.rank // self.count : len(items) * (self.rank + 1) // self.count]

    def concatenate(self, items: list[_Value]) -> list[_Value]:
        return [item for run in self.gather(items) for item in run]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Meet after a block that has no collective. A `UserError` on any rank is then raised on all."""
        message = None
        try:
            yield
        except UserError as error:
            message = str(error)
        messages = self.gather(message)
        for rank, message in enumerate(messages):
            if message is not None:
                raise SharedError(message if rank == 0 else f"On rank {rank}: {message}")

    def require_same(self, facts: dict[str, Any]) -> None:
        """Ranks that disagree about a run would sooner or later disagree about its collectives."""
        first, *others = self.gather(facts)
        for rank, other in enumerate(others, 1):
            if lines := [
                f"  {name}: {first[name]} and {other.get(name)}" for name in first if first[name] != other.get(name)
            ]:
                raise SharedError("\n".join([f"Ranks 0 and {rank} were not started alike:", *lines]))

    def free_bytes(self) -> int:
        """The memory that this rank can count on."""
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // self.on_this_node
