"""This process's memory: its cap and its peak, garbage, tensors that are released for a while, and copies to a GPU."""

import contextlib
import functools
import gc
import math
import mmap
import os
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

GIB = 2**30


def host_bytes(root: Path = Path("/")) -> int:
    """Return the host's memory, or less if a cgroup limits this process, as a container's or a Slurm job's does."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # in cgroups v1 and v2
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):  # a parent's limit binds too
            with contextlib.suppress(OSError, ValueError):  # it has no limit, or "max"
                limits.append(int((root / "sys/fs/cgroup" / controllers / folder / name).read_text()))
    return min(limits)


def cap(device: torch.device, gib: float) -> None:
    """Let torch reserve no more than this on a GPU. 0 means all of it."""
    if device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(min(gib * GIB / total, 1.0) or 1.0, device.index)


def usage(device: torch.device) -> dict[str, float]:
    """Return the peak so far, and how often the allocator ran short and stopped the GPU to free all it had cached."""
    if device.type != "cuda":
        unit = 1 if sys.platform == "darwin" else 1024
        return {"peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / GIB, "allocator_retries": 0}
    stats = torch.cuda.memory_stats(device)
    return {"peak_gib": stats["reserved_bytes.all.peak"] / GIB, "allocator_retries": stats["num_alloc_retries"]}


@contextlib.contextmanager
def no_full_collections() -> Iterator[None]:
    """Inside, only `gc.collect` looks at old objects.

    After compiling, a full collection takes 0.4 s, and each rank would hold up the others in a different step.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 2**30)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


class Released:
    """This frees the memory under some tensors. They stay the same objects, so views and compiled code hold."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._sizes = {tensor.untyped_storage(): tensor.untyped_storage().nbytes() for tensor in tensors}
        for storage in self._sizes:
            storage.resize_(0)

    def reclaim(self, zeroed: bool = False) -> None:
        """Give the tensors memory again, at new addresses. It holds anything, unless it is to be `zeroed`."""
        for storage, size in self._sizes.items():
            storage.resize_(size)
            if zeroed:
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Queue a copy to the device. A plain `to` would wait until the GPU has done all that is queued."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Queue a copy to the host. Calling the result waits for that, and not for what has been queued since."""
    copy = tensor.to("cpu", non_blocking=True, copy=True)
    arrived = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait() -> Tensor:
        if arrived:
            arrived.synchronize()
        return copy

    return wait


def host_zeros(shape: Iterable[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return zeros on the host, pinned if `device` is a GPU, which can then copy them while it computes.

    torch's own `pin_memory` rounds each size up to a power of two, which nearly doubles Qwen2.5-7B's.
    """
    shape = tuple(shape)
    if device.type != "cuda" or not math.prod(shape):
        return torch.zeros(shape, dtype=dtype)
    pages = _Pages(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(pages, dtype=dtype).view(shape).zero_()  # touches the pages with all cores
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), len(pages), 0))
    pages.unpin = functools.partial(torch.cuda.cudart().cudaHostUnregister, tensor.data_ptr())
    return tensor


class _Pages(mmap.mmap):
    unpin: Callable[[], object] | None = None

    def __del__(self) -> None:
        if self.unpin:
            self.unpin()
