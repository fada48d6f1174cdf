"""What a plan is, and what it is made from. `search.py` chooses one by its memory and its speed."""

import contextlib
import functools
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import torch

from minirl.algorithms import UPDATE_PHASES, Role, shares_policys_base
from minirl.config import Config, Dtype, Gather, HeadLogits, Kernels, Place, Reduce, RolloutConfig, Sharding, Tenure
from minirl.engine.ranks import Ranks
from minirl.engine.schedule import ParallelConfig
from minirl.model.architecture import Architecture
from minirl.model.compiling import portable_kernels, require_c_compiler
from minirl.model.fla_scan import slow_scan_warnings
from minirl.model.int8 import stored_bytes
from minirl.model.transformer import layer_matrices, on_meta
from minirl.routes import RouteFormat
from minirl.sampler.scheduler import Capacity
from minirl.utils.memory import GIB, host_bytes

ENOUGH_TOKENS = 16384  # a larger micro-batch is no faster
# What a GPU holds outside torch's allocator.
_CONTEXT_BYTES = 1.5 * GIB  # before a run starts; with the driver's own, it is why "80 GB" has 78.5 GiB free
_KERNEL_BYTES = 0.75 * GIB
_NCCL_BYTES = 3 * GIB


@dataclass(frozen=True)
class Plan:
    """The settings in `SystemConfig` that can be automatic, each with a definite value."""

    sharding: Sharding
    dtype: Dtype
    attention: Kernels
    gather: Gather
    reduce: Reduce
    micro_batch_tokens: int
    activation_checkpointing: int
    decode_batch: int
    kv_pool_tokens: int
    sampler_memory: Tenure
    optimizer_state: Place
    frozen_models: Place
    head_logits: HeadLogits

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def check_compiler(self) -> None:
        """Refuse the fast path on a machine that cannot compile it."""
        if self.attention == "flash":
            require_c_compiler()

    def kernels(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        """Return the context inside which models have to be built and run."""
        return portable_kernels() if (self.attention, device.type) == ("portable", "cuda") else contextlib.nullcontext()

    @property
    def parallel(self) -> ParallelConfig:
        return ParallelConfig(
            self.torch_dtype,
            self.sharding,
            self.gather,
            self.reduce,
            self.micro_batch_tokens,
            self.scoring_tokens,
            self.activation_checkpointing,
            self.frozen_models,
            self.head_logits,
        )

    @property
    def capacity(self) -> Capacity:
        return Capacity(self.decode_batch, self.kv_pool_tokens, prefill_tokens=self.micro_batch_tokens)

    @property
    def scoring_tokens(self) -> int:
        """The budget in a pass with no gradient. A token takes under a third of the memory there."""
        return max(self.micro_batch_tokens, min(3 * self.micro_batch_tokens, ENOUGH_TOKENS))


@dataclass(frozen=True)
class Machine:
    """The least that any rank has."""

    device: str
    world_size: int
    ranks_per_node: int
    free_bytes: float
    """The GPU's free memory. On a CPU it is the same memory as `host_bytes`."""
    host_bytes: float
    """A rank's share of its node's memory."""
    has_bf16: bool = True
    has_flash: bool = True
    has_fla: bool = False
    """Whether DeltaNet can use fla's kernels, whose memory differs from the plain scan's."""
    gpus_per_node: int = 8

    @classmethod
    def described(cls, gpus: int, gpus_per_node: int, gpu_gib: float, host_gib: float) -> Self:
        """Return a machine of idle GPUs, A100s or newer."""
        one = cls("cuda", 1, 1, gpu_gib * GIB - _CONTEXT_BYTES, host_gib * GIB, gpus_per_node=gpus_per_node)
        return one.with_world_size(gpus)

    @classmethod
    def of(cls, ranks: Ranks) -> Self:
        """Return the least that any of the ranks has. This is a collective."""
        device = ranks.device
        free = host = host_bytes() // ranks.on_this_node
        has_bf16, has_flash, has_fla = True, True, False
        if device.type == "cuda":
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info(device)[0]
            has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
            has_flash = has_bf16 and not torch.version.hip
            has_fla = has_flash and not slow_scan_warnings()
        by_rank = ranks.all_gather((ranks.on_this_node, free, host, has_bf16, has_flash, has_fla))
        return cls(device.type, ranks.world_size, *map(min, zip(*by_rank, strict=True)))

    def with_world_size(self, world_size: int) -> Self:
        """Return a machine whose ranks fill this node before they take another like it."""
        per_node = self.ranks_per_node
        if self.world_size == per_node:
            per_node = max(per_node, min(world_size, self.gpus_per_node))
        host_bytes = self.host_bytes * self.ranks_per_node / per_node
        return replace(self, world_size=world_size, ranks_per_node=per_node, host_bytes=host_bytes)


@dataclass(frozen=True)
class Setup:
    """All that a plan depends on. Every rank has the same, and so makes the same plan."""

    config: Config
    model_configs: dict[Role, Architecture]
    machine: Machine
    longest_row: int
    """The tokens in the longest prompt, or for SFT and reward models in the longest whole sequence."""
    step_tokens: int = 0
    """For SFT and reward models, the most tokens in a step."""
    median_row: int = 0
    """The median row's tokens, if the rows were read. A limit below that would lose most rows, so none is advised."""
    eval_prompts: int = 0
    """The number of held-out prompts, if the rows were read."""

    @classmethod
    def at_the_limits(cls, config: Config, model_configs: dict[Role, Architecture], machine: Machine) -> Self:
        """Return a setup for when no data has been read, with rows as long as the settings allow."""
        if not config.method.is_supervised:
            return cls(config, model_configs, machine, config.data.max_prompt_tokens)
        setup = cls(config, model_configs, machine, config.data.max_tokens)
        return replace(setup, step_tokens=config.data.tokens_per_step + setup.indivisible)

    @property
    def samples(self) -> bool:
        """Whether the run has a sampler, as RL does."""
        return not self.config.method.is_supervised

    @property
    def longest(self) -> int:
        """The most tokens that a sequence can have in training, its completion included."""
        return self.longest_row + (self.config.rollout.max_new_tokens if self.samples else 0)

    @property
    def eval_rollout(self) -> RolloutConfig:
        """How an evaluation samples. With no held-out rows there is none, and this asks no more than training."""
        return self.config.eval_rollout if self.config.data.holds_out else self.config.rollout

    @property
    def longest_sampled(self) -> int:
        """The most tokens that a sequence can have, in training or in an evaluation."""
        return max(self.longest, self.longest_row + self.eval_rollout.max_new_tokens) if self.samples else self.longest

    def longest_for(self, role: Role) -> int:
        """Return the most tokens in a sequence for this model. The reference and the critic see no evaluation."""
        return self.longest if role in ("reference", "critic") else self.longest_sampled

    def length_setting(self) -> str:
        """Return the name of the setting that limits the longest completions."""
        return "eval.max_new_tokens" if self.longest_sampled > self.longest else "rollout.max_new_tokens"

    @property
    def indivisible(self) -> int:
        """The most tokens that have to share a micro-batch, whatever its budget."""
        return self.longest * (2 if self.config.method.rows == "pairs" else 1)

    @property
    def episodes(self) -> int:
        """The number of episodes that a rank samples at a time, in training."""
        rollout, world_size = self.config.rollout, self.machine.world_size
        if rollout.extra_groups and not self.config.pins_groups:  # then a group is whole on one rank
            return math.ceil(rollout.groups_in_flight / world_size) * rollout.group_size
        if rollout.extra_groups:  # and here it also stays there, which can be less even
            whole_steps, rest = divmod(rollout.groups_in_flight, rollout.prompts_per_step)
            groups = whole_steps * math.ceil(rollout.prompts_per_step / world_size) + math.ceil(rest / world_size)
            return groups * rollout.group_size
        return math.ceil(rollout.prompts_per_step * rollout.group_size / world_size)

    @property
    def slots_per_sequence(self) -> int:
        """The room in the KV cache that the planner expects a running sequence to take.

        That is its full length. But partial rollouts are for lengths that vary, and run so many sequences that the mean
        can be counted on: half of the limit, and a share of the prompt.
        """
        rollout = self.config.rollout
        mean = math.ceil(self.longest_row / rollout.group_size + rollout.max_new_tokens / 2)
        return mean if rollout.extra_groups else self.longest

    @property
    def scores_the_policy(self) -> bool:
        """Whether an RL step has a pass of the policy with no gradient."""
        return self.config.optim.updates_per_step > 1 or self.config.rescores_samples

    @property
    def replayed_routes(self) -> RouteFormat | None:
        """The format of the policy's routes, if the trainer replays the sampler's."""
        replays = self.samples and self.config.rollout.routing_replay
        return self.model_configs["policy"].route_format if replays else None

    @property
    def learners(self) -> list[Role]:
        return [role for role in self.model_configs if role in UPDATE_PHASES]

    @property
    def reduces(self) -> bool:
        """Whether gradients go through a reduce-scatter. Those of a rank that is alone do not."""
        return self.machine.world_size > 1

    @property
    def shards(self) -> int:
        return self.machine.world_size if self.config.system.sharding == "full" else self.machine.ranks_per_node

    @property
    def available_bytes(self) -> float:
        """The memory that torch may reserve."""
        free = self.machine.free_bytes
        if self.machine.device == "cuda":
            free -= _KERNEL_BYTES + (_NCCL_BYTES if self.machine.world_size > 1 else 0)
        return min(max(free, 0), self.config.system.memory_limit_gib * GIB or math.inf)

    @property
    def sampler_shares_base(self) -> bool:
        """Whether the sampler runs on the trainer's own frozen base, so that only adapters cross between ranks."""
        return self.samples and bool(self.model_configs["policy"].lora) and self.config.rollout.weights == "exact"

    def sampler_bytes(self, itemsize: int) -> int:
        """Return the size of the weights that the sampler runs on, be they its own or shared."""
        sizes = self.sizes["policy"]
        if self.config.rollout.weights == "int8":
            return (sizes.unpadded - sizes.matrices) * itemsize + sizes.int8_bytes
        return sizes.unpadded * itemsize

    def can_keep_logits(self, role: Role) -> bool:
        """Return whether `system.head_logits` matters to a learner. An entropy's gradient needs the logits again."""
        return not self.model_configs[role].scalar and not self.config.has_entropy_bonus

    def has_whole_base(self, role: Role) -> bool:
        """Return whether a model's frozen base is whole on each rank, for the sampler or as the only shard."""
        is_the_samplers = self.sampler_shares_base and (role == "policy" or shares_policys_base(self.config, role))
        return bool(self.model_configs[role].lora) and (is_the_samplers or self.shards == 1)

    def has_policys_whole_base(self, role: Role) -> bool:
        return self.has_whole_base(role) and shares_policys_base(self.config, role)

    def runs_on_the_policy(self, role: Role) -> bool:
        """Return whether this is a LoRA run's reference, which is the policy's own model with other adapters."""
        return role == "reference" and role in self.model_configs and shares_policys_base(self.config, role)

    @property
    def frozen_models(self) -> list[Role]:
        """The models that do not learn, and have weights of their own."""
        return [role for role in self.model_configs if role not in UPDATE_PHASES and not self.runs_on_the_policy(role)]

    @functools.cached_property
    def sizes(self) -> dict[Role, "Sizes"]:
        return {
            role: _sizes(model_config, self.shards, self.has_whole_base(role))
            for role, model_config in self.model_configs.items()
        }


@dataclass(frozen=True)
class Units:
    """The numbers of parameters in FSDP2's units, with the rows that pad each tensor until the shards divide it."""

    root: int
    """The embeddings, the last norm and the head."""
    layers: Counter[int]
    """How many layers have each size."""

    @functools.cached_property
    def total(self) -> int:
        return self.root + sum(size * count for size, count in self.layers.items())

    @property
    def largest_layer(self) -> int:
        return max(self.layers)


@dataclass(frozen=True)
class Sizes:
    """A model's numbers of parameters."""

    sharded: Units
    """Those that are gathered. That is all, but for a LoRA model's whole base."""
    trainable: Units
    """Those that have gradients, if the model learns."""
    trainable_tensors: list[int]
    whole_base: int
    unpadded: int
    """All of the model's."""
    matrices: int
    """Those of the layers' linear maps, which an 8-bit sampler quantises."""
    int8_bytes: int
    """What those then take."""


@functools.cache
def _sizes(model_config: Architecture, shards: int, has_whole_base: bool) -> Sizes:
    model = meta_model(model_config)

    def padded(weight: torch.Tensor) -> int:
        return math.ceil(len(weight) / shards) * shards * weight.shape[1:].numel()

    def units(only_trainable: bool) -> Units:
        def size(module: torch.nn.Module) -> int:
            return sum(padded(weight) for weight in module.parameters() if weight.requires_grad or not only_trainable)

        layers = list(map(size, model.model.layers))
        return Units(size(model) - sum(layers), Counter(layers))

    weights, matrices = list(model.parameters()), layer_matrices(model).values()
    return Sizes(
        sharded=units(only_trainable=has_whole_base),
        trainable=units(only_trainable=True),
        trainable_tensors=[padded(weight) for weight in weights if weight.requires_grad],
        whole_base=sum(weight.numel() for weight in weights if has_whole_base and not weight.requires_grad),
        unpadded=sum(weight.numel() for weight in weights),
        matrices=sum(matrix.numel() for matrix in matrices),
        int8_bytes=sum(stored_bytes(*matrix.shape) for matrix in matrices),
    )


meta_model = functools.cache(on_meta)
