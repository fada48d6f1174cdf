"""The gather schedule: when weights are gathered and gradients reduced, as plain data.

It depends on two settings and the agreed number of micro-batches, and never on a rank's own data.
A unit is one block, or the root: the embeddings, the last norm and the head. Each costs, for an
update of M micro-batches:

    gather = "update"        1 all-gather
    gather = "block"         2 M all-gathers, forward and backward; the root, needed at both ends, 1
    reduce = "update"        1 reduce-scatter
    reduce = "micro_batch"   M reduce-scatters
"""

from dataclasses import dataclass

from minirl.config import Gather, Reduce


@dataclass(frozen=True)
class Schedule:
    """One pass of a model over its micro-batches."""

    keep_blocks: bool
    """Gather all blocks before the first micro-batch, rather than each around its use, one block ahead."""
    reduce_after: tuple[bool, ...]
    """For each micro-batch, whether its backward pass ends each unit with a reduce-scatter."""

    @classmethod
    def for_update(cls, gather: Gather, reduce: Reduce, micro_batches: int) -> "Schedule":
        return cls(gather == "update", (*[reduce == "micro_batch"] * (micro_batches - 1), True))

    @classmethod
    def for_scoring(cls, gather: Gather, micro_batches: int) -> "Schedule":
        return cls(gather == "update", (False,) * micro_batches)
