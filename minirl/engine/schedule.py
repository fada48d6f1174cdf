"""The gather schedule: when a pass of a model gathers its weights and reduces its gradients.

It follows from the settings and the number of micro-batches, on which all ranks agree, and never from a rank's own
data. A unit is one layer, or the root: the embeddings, the last norm and the head. An update issues these collectives:

1. Before each micro-batch, a barrier over gloo that also carries the stop flag (`Ranks.stop_if_asked`).
2. An all-gather of each unit's weights. Under `gather = "update"` that is once, before the first micro-batch. Under
   "block" only the root is gathered once, and FSDP2 gathers a layer for each forward and each backward pass.
3. A reduce-scatter of each unit's gradient, by FSDP2 in the backward pass of the micro-batches in `reduce_after`.
4. With hybrid sharding, an all-reduce of each unit's shard across the replicas, in the last micro-batch.
5. Over gloo, an all-gather of the squared norms (`Optimizer.gradient_norm`), and one of the loss's terms (`Learner`).

`planner/collectives.py` counts these and all others of a run for `schedule.txt`, which a test holds against what the
ranks really issue.
"""

from dataclasses import dataclass

import torch

from minirl.config import Gather, HeadLogits, Place, Reduce, Sharding


@dataclass(frozen=True)
class ParallelConfig:
    """How the sharded models use the GPUs. These are `system` settings, with the values that the planner chose."""

    dtype: torch.dtype = torch.float32
    sharding: Sharding = "full"
    gather: Gather = "update"
    reduce: Reduce = "update"
    micro_batch_tokens: int = 4096
    scoring_tokens: int = 4096
    """The budget of a micro-batch with no gradient."""
    activation_checkpointing: int = 0
    frozen_models: Place = "card"
    """Whether they wait on the GPU, which the setting calls "card", or on the host."""
    head_logits: HeadLogits = "recompute"


@dataclass(frozen=True)
class Schedule:
    """One pass of a model over its micro-batches."""

    keep_layers: bool
    """Whether all layers are gathered before the first micro-batch, or each around its use and one layer ahead."""
    reduce_after: tuple[bool, ...]
    """For each micro-batch, whether its backward pass ends each unit with a reduce-scatter."""

    @classmethod
    def of(cls, config: ParallelConfig, micro_batches: int, learns: bool, world_size: int) -> "Schedule":
        reduces = learns and world_size > 1  # see `one_rank.py`
        reduce_after = [reduces and config.reduce == "micro_batch"] * (micro_batches - 1) + [reduces]
        return cls(config.gather == "update", tuple(reduce_after))

    @property
    def first_to_need_gradients(self) -> int:
        """The number of the first micro-batch that adds to the master weights' gradients, in a pass that learns."""
        is_alone = not any(self.reduce_after)
        return 0 if is_alone else self.reduce_after.index(True)
