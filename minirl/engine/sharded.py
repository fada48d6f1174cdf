"""A model sharded over the ranks by FSDP2, which gathers and reduces only as a `Schedule` says."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from minirl.algorithms import UPDATE_PHASES, Role
from minirl.engine.one_rank import DirectGradients
from minirl.engine.packing import balance, pack, with_routes
from minirl.engine.ranks import Ranks
from minirl.engine.rounded_gather import gather_rounded, shard_of
from minirl.engine.schedule import ParallelConfig, Schedule
from minirl.episode import Episodes, MicroBatch, Sequences
from minirl.model import kept_head
from minirl.model.architecture import Architecture
from minirl.model.attention import keys_seen
from minirl.model.compiling import compile_layers, compiles_on
from minirl.model.head import Softmax
from minirl.model.mixing import copies_keys, for_training
from minirl.model.rounding import ShardRounder
from minirl.model.start import Start
from minirl.model.transformer import LanguageModel, ScalarModel, on_meta, set_parameters
from minirl.routes import RouteFormat
from minirl.utils.memory import Released, host_zeros
from minirl.utils.phases import phase
from minirl.utils.private_torch import local, sharded_zeros


class ShardedModel:
    def __init__(
        self,
        role: Role,
        model_config: Architecture,
        softmax: Softmax,
        config: ParallelConfig,
        ranks: Ranks,
        whole_base: Mapping[str, nn.Parameter] | None = None,
    ) -> None:
        """Parameters that learn have fp32 shards, and frozen ones have them in the dtype of the arithmetic.

        With LoRA, the frozen ones can be given as a `whole_base`. They are then not sharded, and never gathered.
        """
        self.role, self.model_config, self.softmax, self.config, self.ranks = role, model_config, softmax, config, ranks
        self.num_shards = ranks.num_shards(config.sharding)
        self.counts: Counter[str] = Counter()  # of the work done, for the speed metrics
        self.replays: RouteFormat | None = None  # with routing replay, the policy's
        self._learns = role in UPDATE_PHASES
        self.module = on_meta(model_config)
        names = dict(self.module.named_parameters())  # a critic has no use for the base's head
        self.whole_base = {name: weight for name, weight in (whole_base or {}).items() if name in names}
        set_parameters(self.module, dict.fromkeys(self.whole_base))  # FSDP2 takes all that it finds
        for parameter in self.module.parameters():
            if not (self._learns and parameter.requires_grad):
                parameter.requires_grad_(False).data = parameter.data.to(config.dtype)
        layers = self.module.model.layers
        compile_layers(layers, ranks.device)
        if self._learns:
            for layer in list(layers)[: config.activation_checkpointing]:
                layer.forward = functools.partial(
                    checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
                )
        if config.head_logits == "keep" and isinstance(self.module, LanguageModel):
            self.module.token_logprobs = kept_head.token_logprobs
        self._units = _fully_shard(self.module, config, ranks)
        self._root, *self._layers = self._units

        self.module.to_empty(device=ranks.device)
        self._shards = dict(self.module.named_parameters())  # while it is gathered, the module lists whole weights
        set_parameters(self.module, self.whole_base)
        self._direct_gradients = None
        if ranks.world_size == 1:
            masters = self.trainable_parameters()
            in_products = compiles_on(ranks.device)  # a CPU computes in fp32, and would gain nothing
            self._direct_gradients = DirectGradients(self.module, masters, in_products)
        self._on_host: list[Tensor] = []
        self._rounders: list[ShardRounder] = []
        if config.dtype != torch.float32:
            for parameters in filter(None, self._trainable_by_unit()):
                shards = [shard_of(parameter, name) for name, parameter in parameters.items()]
                self._rounders.append(ShardRounder(shards, config.dtype))
                gather_rounded(parameters, self._rounders[-1])

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return those that have gradients, Adam's moments and a place in a checkpoint."""
        return {name: parameter for name, parameter in self._shards.items() if parameter.requires_grad}

    def load(self, start: Start) -> None:
        """Read this rank's rows, and no others."""
        with phase("loading", total=len(self._shards)) as loading:
            for name, parameter in self._shards.items():
                if len(shard := local(parameter)):
                    start.fill(shard, name, parameter.shape, shard_of(parameter, name).first_row)
                if not self._learns and self.config.frozen_models == "host":
                    self._on_host.append(host_zeros(shard.shape, shard.dtype, shard.device).copy_(shard))
                loading.tick()
        self._offload()

    def micro_batches(
        self,
        sequences: Sequences,
        rows: Sequence[int],
        whole_groups: bool = False,
        learns: bool = False,
        may_replay: bool = True,
    ) -> Iterator[MicroBatch]:
        """Yield this rank's micro-batches of a pass, each with FSDP2 set to communicate as the schedule says.

        Every rank has to go through all of them, and `run` each once. Unless it `may_replay`, the routers choose.
        """
        budget = self.config.micro_batch_tokens if learns else self.config.scoring_tokens
        costs = self.model_config.least_tokens, copies_keys(self.model_config, self.ranks.device)
        shares = balance(sequences, rows, self.ranks.world_size, budget, whole_groups, *costs)[self.ranks.rank]
        schedule = Schedule.of(self.config, len(shares), learns, self.ranks.world_size)
        replays = self.replays if may_replay else None
        if replays:
            sequences = self.ranks.fetch_routes(cast(Episodes, sequences), [row for share in shares for row in share])
        self._reload()
        self.module.zero_grad()
        for layer in self._layers:
            layer.set_reshard_after_forward(not schedule.keep_layers)
            layer.set_reshard_after_backward(not schedule.keep_layers)
        with phase("learning" if learns else "scoring", total=len(shares)) as running:
            for number, reduces in enumerate(schedule.reduce_after):
                self.ranks.stop_if_asked()  # this is also the barrier over gloo that comes before NCCL
                if number == 0:
                    for _ in _gather_in_turn(self._units if schedule.keep_layers else [self._root]):
                        pass  # they stay gathered until the pass ends
                if learns and number == schedule.first_to_need_gradients:
                    self._make_gradients()
                self._root.set_requires_gradient_sync(reduces)
                self._root.set_requires_all_reduce(number == len(shares) - 1)  # across replicas, once
                batch = pack(sequences, shares[number], self.ranks.device)
                yield with_routes(batch, cast(Episodes, sequences), replays) if replays else batch
                running.tick(batch.tokens)
        if learns and self._direct_gradients:
            self._direct_gradients.finish_pass()
        for unit in self._units:
            unit.reshard()  # or the optimizer would see no gradients, and the next pass stale weights
        self._offload()

    def run(self, batch: MicroBatch) -> tuple[Tensor, ...]:
        """Return the head's outputs, [N] each."""
        outputs, flops = forward(self.module, batch, self.softmax)
        self.counts["flops"] += flops * (self.model_config.passes_to_learn if torch.is_grad_enabled() else 1)
        return outputs

    def inference_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each weight, whole and in the arithmetic's dtype, by one all-gather a unit. It lasts until the next."""
        yield from self.whole_base.items()
        if self.num_shards == 1 and self._rounders:  # there is nothing to gather, and FSDP2 would only make copies
            for round_unit in self._rounders:
                yield from round_unit().items()
            return
        names = {module: name for name, module in self.module.named_modules()}
        for unit in _gather_in_turn(self._units):
            module = cast(nn.Module, unit)
            for name, weight in module.named_parameters(prefix=names[module]):
                # The root also lists its layers, which are still sharded.
                if name in self._shards and not isinstance(weight, DTensor):
                    yield name, weight
            unit.reshard()

    def _trainable_by_unit(self) -> list[dict[str, Tensor]]:
        """Return the trainable parameters of each layer, and then the rest, which are the root's."""
        rest: dict[str, Tensor] = dict(self.trainable_parameters())
        layers = [
            {name: rest.pop(name) for name, _ in module.named_parameters(prefix=prefix) if name in rest}
            for prefix, module in self.module.named_modules()
            if module in self._layers
        ]
        return [*layers, rest]

    def _make_gradients(self) -> None:
        """Allocate the gradients here. FSDP2 would do so on its own stream, whose freed memory nothing else can use."""
        for parameter in self.trainable_parameters().values():
            parameter.grad = sharded_zeros(parameter)
        if self._direct_gradients:
            self._direct_gradients.start_pass()

    def _offload(self) -> None:
        """Free the GPU's copy of a frozen model that stays on the host between its passes."""
        if self._on_host:
            self._released = Released(map(local, self._shards.values()))

    def _reload(self) -> None:
        if self._on_host:
            self._released.reclaim()
            for parameter, on_host in zip(self._shards.values(), self._on_host, strict=True):
                local(parameter).copy_(on_host, non_blocking=True)


def _fully_shard(module: LanguageModel | ScalarModel, config: ParallelConfig, ranks: Ranks) -> list[FSDPModule]:
    """Apply FSDP2, and return its units in the order of a forward pass: the root, and then each layer."""
    layers = list(module.model.layers)
    # Inputs are not cast, because the rotation is meant to stay in fp32.
    precision = MixedPrecisionPolicy(config.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for part in [*layers, module]:
        unit = fully_shard(part, mesh=ranks.mesh(config.sharding), mp_policy=precision, reshard_after_forward=False)
        unit.set_reshard_after_backward(False, recurse=False)
        if ranks.world_size > 1:  # alone, FSDP2 would make a copy to divide by 1
            unit.set_gradient_divide_factor(1.0)  # sum gradients: it takes both calls, on every unit
            unit.set_force_sum_reduction_for_comms(True)
    units = cast(list[FSDPModule], [module, *layers])
    for earlier, later in itertools.pairwise(units):
        earlier.set_modules_to_forward_prefetch([later])
        later.set_modules_to_backward_prefetch([earlier])
    return units


def _gather_in_turn(units: Sequence[FSDPModule]) -> Iterator[FSDPModule]:
    """Yield each unit whole, while the next one's all-gather is under way."""
    pending: Any = units[0].unshard(async_op=True)
    for unit, following in itertools.zip_longest(units, units[1:]):
        with phase("all_gather") as gathering:
            pending.wait()
            gathering.tick(next(cast(nn.Module, unit).parameters()))
        pending = following and following.unshard(async_op=True)
        yield unit


def forward(module: LanguageModel | ScalarModel, batch: MicroBatch, softmax: Softmax) -> tuple[tuple[Tensor, ...], int]:
    """Return the head's outputs for a micro-batch, and the FLOPs that they took."""
    model_config = module.model.model_config
    flops = model_config.flops(len(batch.tokens), len(batch.targets), keys_seen(batch.layout))
    mixing = for_training(model_config, batch.layout, batch.tokens.device)
    inputs = batch.tokens, batch.positions, mixing, batch.output_index
    if isinstance(module, ScalarModel):
        return module(*inputs), round(flops)
    return module(*inputs, batch.targets, softmax, batch.routing), round(flops)
