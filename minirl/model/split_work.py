"""Several programs of a Triton kernel can share one result: each stores its part, and the last to finish joins them.

That needs no second kernel, and unlike atomic additions it gives the same result every time.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_SPLIT_TILES = 4096


def tile_counters(device: torch.device) -> Tensor:
    """Return a counter of finished programs for each tile. A launch leaves them at 0, for the stream's next."""
    return _counters_of(device, torch.cuda.current_stream(device))


@functools.cache
def _counters_of(device: torch.device, stream: torch.cuda.Stream) -> Tensor:
    return torch.zeros(_MAX_SPLIT_TILES, dtype=torch.int32, device=device)


@triton.jit
def is_last_to_finish(counter: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Return whether all `count` programs that share a counter have now been here. It is then 0 again.

    What they stored before has to be loaded with ".cg", which passes by the multiprocessor's own cache.
    """
    tl.debug_barrier()  # all of the program's threads have stored before one of them says so
    is_last = tl.atomic_add(counter, 1) == count - 1
    tl.store(counter, 0, mask=is_last)
    return is_last


@triton.jit
def sum_over_splits(
    total: tl.tensor, parts: tl.tensor, size: tl.tensor, mask: tl.tensor, counters: tl.tensor, splits: tl.constexpr
) -> tl.tuple:
    """Add up a tile over the grid's third axis. Return the sum, and whether this is the one program that has it.

    `parts` points to the tile's places in the first of `splits` buffers, which have `size` numbers each.
    """
    is_last = True
    if splits > 1:
        tl.store(parts + tl.program_id(2) * size, total, mask=mask)
        is_last = is_last_to_finish(counters + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), splits)
        if is_last:
            total = tl.zeros_like(total)
            for split in tl.static_range(splits):
                total += tl.load(parts + split * size, mask=mask, cache_modifier=".cg")
    return total, is_last
