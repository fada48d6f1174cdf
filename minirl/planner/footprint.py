"""The memory that a plan takes on each GPU, phase by phase, when every sequence has the maximum length.

It is arithmetic on the architectures, and follows what the code allocates. `bench/memory.py` holds it against a GPU.
"""

import math
from dataclasses import dataclass

from minirl.algorithms import UPDATE_PHASES, Role
from minirl.engine.adam import CHUNK_ELEMENTS
from minirl.engine.packing import KEYS_PER_TOKEN
from minirl.model.architecture import DELTANET_CHUNK, Architecture, AttentionSpec, DeltaNetSpec, LayerSpec
from minirl.model.folder import FILE_BYTES
from minirl.model.head import chunk_tokens
from minirl.model.int8 import CHUNK_ELEMENTS as INT8_CHUNK_ELEMENTS
from minirl.model.tiled_attention import has_tiled_kernel
from minirl.planner.plan import Plan, Setup
from minirl.rollout.evaluation import ROUND_TOKENS
from minirl.sampler.prefill import KEYS_PER_TOKEN as PREFILL_KEYS_PER_TOKEN
from minirl.sampler.sampling import TILE
from minirl.utils.memory import GIB

ITEMS = (
    *("base", "weights", "gradients", "optimizer", "reference", "critic", "reward_model", "teacher"),
    *("sampler", "kv_pool", "states", "activations", "buffers", "slack"),
)
_SLACK_SHARE, _SLACK_BYTES = 0.02, 0.2 * GIB  # for gaps between tensors, small ones, and cuBLAS
_GAPS = 2.5  # in tensors of the KV cache. `long-7b` lost 1.3 beyond the usual slack
_PROCESS_BYTES = {"cuda": 4 * GIB, "cpu": 0.5 * GIB}  # torch itself, and compiling
_ROUTE_COPIES = 5  # those that a rank holds, two on their way out, and two on their way in
# An evaluation, on the host.
_EPISODE_BYTES = 2000
_ARRAY_TOKEN_BYTES = 2 * 13  # an id, a flag, a log-probability and an entropy, and a copy as the rounds are joined
_LIST_TOKEN_BYTES = 112  # the same as Python's objects
Bytes = dict[str, float]  # by item


@dataclass(frozen=True)
class Footprint:
    phases: dict[str, Bytes]
    host: Bytes
    """What each rank takes of its host's memory."""

    @property
    def fullest(self) -> str:
        return max(self.phases, key=lambda phase: _total(self.phases[phase]))

    @property
    def peak(self) -> float:
        return _total(self.phases[self.fullest])


def footprint(setup: Setup, plan: Plan) -> Footprint:
    memory = _Memory(setup, plan)
    sampler = memory.sampler() if setup.samples else {}
    idle_sampler = sampler if plan.sampler_memory == "keep" else {}
    phases = {}
    if setup.samples:
        phases["rollout"] = [sampler, memory.rollout(), memory.gaps()]
    for role in setup.model_configs:
        if role not in UPDATE_PHASES:  # a reward model runs between rounds of sampling, and a teacher in evaluation
            phases[role] = [idle_sampler if role == "reference" else sampler, memory.scoring(role)]
    if setup.config.rescores_samples and "teacher" in setup.model_configs:  # in an evaluation too
        phases["policy"] = [sampler, memory.scoring("policy", in_evaluation=True)]
    for role in setup.learners:  # their passes with no gradient count here too
        phases[UPDATE_PHASES[role]] = [idle_sampler, max(memory.update(role), memory.scoring(role), key=_total)]
    resident = memory.resident()
    return Footprint({phase: _with_slack(_add(resident, *parts)) for phase, parts in phases.items()}, memory.host())


def sampling_peak(setup: Setup, plan: Plan) -> float:
    """Return the peak with no training. Another model is then whole, beside the sampler or in its place."""
    memory = _Memory(setup, plan)
    phases = [_add(memory.sampler(), memory.rollout(), {"buffers": memory.decoding()})]
    for role in setup.model_configs:
        if role != "policy":
            weights: Bytes = {role: setup.sizes[role].sharded.total * plan.torch_dtype.itemsize}
            phases.append(_add(weights, phases[0] if plan.sampler_memory == "keep" else memory.rollout()))
    return max(_total(_with_slack(phase)) for phase in phases)


def evaluation_bytes(setup: Setup) -> float:
    """Return a rank's host memory for an evaluation: all of its episodes as arrays, and one round's as lists."""
    samples, tokens = setup.eval_rollout.group_size, setup.eval_rollout.max_new_tokens
    episodes = setup.eval_prompts * samples if setup.samples else 0
    in_lists = min(episodes * tokens / setup.machine.world_size, max(ROUND_TOKENS, samples * tokens))
    in_arrays = episodes * (_EPISODE_BYTES + 8 * setup.longest_row + _ARRAY_TOKEN_BYTES * tokens)
    return in_arrays + in_lists * _LIST_TOKEN_BYTES


def portable_logit_bytes(learns: bool, with_entropy: bool) -> int:
    """Return the uncompiled head's peak, in bytes for each logit. Each of its temporaries is an fp32 chunk."""
    fp32_tensors = 5 if with_entropy else 3
    if learns:  # the backward pass holds one more, and a bool mask of the targets
        return 4 * (fp32_tensors + 1) + 1
    return 4 * fp32_tensors


def _add(*parts: Bytes) -> Bytes:
    total: Bytes = {}
    for part in parts:
        for item, size in part.items():
            total[item] = total.get(item, 0) + size
    return total


def _total(items: Bytes) -> float:
    return sum(items.values())


def _with_slack(items: Bytes) -> Bytes:
    return _add(items, {"slack": _SLACK_BYTES + _SLACK_SHARE * _total(items)})


def _pair_outputs(layer: LayerSpec) -> int:
    """Return the number of elements that a token's experts give, before they are added up."""
    return layer.experts.top_k * layer.hidden_size if layer.experts else 0


def _learning_head_elements(model_config: Architecture) -> int:
    return 0 if model_config.scalar or model_config.lora else model_config.vocab_size * model_config.hidden_size


def _largest_state(model_config: Architecture) -> int:
    return max(layer.mixer.state_bytes(4) for layer in model_config.distinct_layers)


class _Memory:
    """Each method returns the bytes that one part of a run takes. A factor of 4 is fp32's size."""

    def __init__(self, setup: Setup, plan: Plan) -> None:
        self._setup = setup
        self._plan = plan
        self._policy = setup.model_configs["policy"]
        self._itemsize = plan.torch_dtype.itemsize
        self._compiled = plan.attention == "flash"

    def resident(self) -> Bytes:
        """Count what every phase holds. Each CUDA stream keeps the memory that it has once used, for itself alone."""
        setup, plan = self._setup, self._plan
        parts: list[Bytes] = []
        for role, sizes in setup.sizes.items():
            if setup.runs_on_the_policy(role):
                parts.append({role: sizes.trainable.total * self._itemsize})
                continue
            if plan.gather == "block" and setup.shards > 1:  # the all-gather's stream
                parts.append({"buffers": sizes.sharded.largest_layer * self._itemsize * (3 + 1 / setup.shards)})
            if role not in UPDATE_PHASES:
                parts.append({role: self._weights(role) if plan.frozen_models == "card" else 0})
                continue
            parts.append({"weights" if role == "policy" else role: self._weights(role)})
            parts.append({"base" if role == "policy" else role: self._base(role)})
            if setup.reduces:  # the reduce-scatter's stream
                parts.append({"buffers": max(sizes.trainable.root, sizes.trainable.largest_layer) * 4 / setup.shards})
            if setup.shards < setup.machine.world_size:  # there, gradients wait for the one all-reduce across nodes
                parts.append({"gradients": self._gradients(role)})
            on_gpu = plan.optimizer_state == "card"
            parts.append({"optimizer": self._moments(role) if on_gpu else 2 * self._adam_chunk(role)})
        if setup.samples:
            parts.append({"buffers": self.decoding()})  # the CUDA graphs'
        return _add(*parts)

    def sampler(self) -> Bytes:
        setup, sizes = self._setup, self._setup.sizes["policy"]
        weights = setup.sampler_bytes(self._itemsize)
        if setup.sampler_shares_base:
            weights -= sizes.whole_base * self._itemsize
        if self._policy.lora:  # with the zeros beside the fused adapters' diagonal
            weights += sizes.trainable.total * self._itemsize
        return {
            "sampler": weights,
            "kv_pool": self._plan.kv_pool_tokens * self._policy.kv_elements * self._itemsize,
            "states": (self._plan.decode_batch + 1) * self._policy.state_bytes(self._itemsize),
        }

    def decoding(self) -> float:
        setup, vocab_size = self._setup, self._policy.vocab_size
        logits = vocab_size * (8 if self._compiled else 40)
        top_k = 24 * min(setup.config.rollout.top_k * TILE, vocab_size)
        gathered_keys = 0 if self._compiled else setup.longest_sampled
        layer_elements = max(
            4 * layer.active_size + _pair_outputs(layer) + gathered_keys * 2 * layer.mixer.kv_size
            for layer in self._policy.distinct_layers
        )
        widening = self._int8_chunk() if not self._compiled else 0  # the plain product does so in fp32
        states = 0 if self._compiled else 4 * _largest_state(self._policy)  # the plain step makes copies
        return self._plan.decode_batch * (logits + top_k + states + layer_elements * self._itemsize) + widening

    def rollout(self) -> Bytes:
        """Count the largest of a prefill, a move within the KV cache, the sampler's refresh, and fusing a layer."""
        setup, plan, sizes = self._setup, self._plan, self._setup.sizes["policy"].sharded
        longest = setup.longest_sampled
        tokens = min(plan.micro_batch_tokens, plan.decode_batch * longest)
        gathered_keys = min(max(PREFILL_KEYS_PER_TOKEN * plan.micro_batch_tokens, longest), plan.decode_batch * longest)
        prefill = max(
            tokens * (4 * (layer.hidden_size + layer.active_size) + _pair_outputs(layer))
            + gathered_keys * 2 * layer.mixer.kv_size
            for layer in self._policy.distinct_layers
        )
        in_a_layer = prefill * self._itemsize + self._lora_sums(self._policy, tokens)
        peaks: list[Bytes] = [
            {"activations": max(in_a_layer, self._scan(self._policy, tokens, plan.decode_batch))},
            {"buffers": self._cache_tensor() + 16 * plan.kv_pool_tokens},
            {"buffers": (2 * sizes.root + 3 * sizes.largest_layer) * self._itemsize + self._int8_chunk()},
            {"buffers": max(layer.matrix_elements for layer in self._policy.distinct_layers) * self._itemsize},
        ]
        return max(peaks, key=_total)

    def gaps(self) -> Bytes:
        """Count the gaps in what an update has freed that are too small for a released KV cache's tensors."""
        return {"slack": _GAPS * self._cache_tensor() if self._plan.sampler_memory == "release" else 0}

    def scoring(self, role: Role, in_evaluation: bool = False) -> Bytes:
        model_config, plan = self._setup.model_configs[role], self._plan
        indivisible = self._setup.indivisible
        if role != "policy" or in_evaluation:  # the policy's usual part there is only to sample
            indivisible = max(indivisible, self._setup.longest_for(role))
        # A reward model has a tokenizer of its own, which may need more tokens for the same text.
        tokens = max(plan.scoring_tokens, indivisible * (2 if role == "reward_model" else 1))
        hidden = tokens * model_config.hidden_size * self._itemsize
        in_a_layer = 4 * hidden + (2 if self._compiled else 4) * self._mlp_tensor(model_config, tokens)
        in_a_layer += self._lora_sums(model_config, tokens) + self._pair_tensor(model_config, tokens)
        in_a_layer = max(in_a_layer, self._scan(model_config, tokens, math.ceil(tokens / DELTANET_CHUNK)))
        in_the_head = 3 * hidden + self._logits(model_config, tokens) * self._logit_bytes(role, learns=False)
        gathering_the_root = self._setup.sizes[role].sharded.root * self._itemsize
        is_offloaded = role in self._setup.frozen_models and plan.frozen_models == "host"
        return {
            role: self._weights(role) if is_offloaded else 0,
            "activations": max(in_a_layer, in_the_head, gathering_the_root),
            "buffers": self._gathered(role),
        }

    def update(self, role: Role) -> Bytes:
        """Count the largest of four peaks: the backward pass in the head, in a layer and at its end, and Adam."""
        setup, plan, itemsize = self._setup, self._plan, self._itemsize
        model_config, trainable = setup.model_configs[role], setup.sizes[role].trainable
        tokens = min(max(plan.micro_batch_tokens, setup.indivisible), self._update_tokens())
        hidden = tokens * model_config.hidden_size * itemsize
        by_spec = {layer: tokens * self._saved_elements(layer) * itemsize for layer in model_config.distinct_layers}
        saved = [by_spec[layer] for layer in model_config.layers]
        checkpointed, kept = saved[: plan.activation_checkpointing], sum(saved[plan.activation_checkpointing :])
        inputs = (len(checkpointed) + 3) * hidden
        head_elements = _learning_head_elements(model_config)
        in_a_layer = 2 * self._mlp_tensor(model_config, tokens) + self._lora_sums(model_config, tokens)
        in_a_layer += self._pair_tensor(model_config, tokens)
        in_a_layer = max(in_a_layer, 2 * self._scan(model_config, tokens, math.ceil(tokens / DELTANET_CHUNK)))
        peaks: list[Bytes] = [
            {"activations": inputs + kept + 3 * hidden, "buffers": self._head(role, tokens)},
            {  # a checkpointed layer is recomputed once the later ones have freed what they kept
                "activations": inputs + max([kept, *checkpointed]) + in_a_layer,
                "buffers": head_elements * itemsize + trainable.largest_layer * (itemsize + 8),
            },
            {"buffers": trainable.root * (itemsize + 4) + trainable.largest_layer * 4},
            {"buffers": self._adam_chunk(role)},
        ]
        unreduced = trainable.total * 4 if setup.reduces and plan.reduce == "update" else 0
        throughout = {"gradients": self._gradients(role) + unreduced, "buffers": self._gathered(role)}
        return _add(throughout, max(peaks, key=_total))

    def host(self) -> Bytes:
        setup, plan = self._setup, self._plan
        moments = sum(map(self._moments, setup.learners))
        frozen = sum(map(self._weights, setup.frozen_models))
        staged = 0.0  # a checkpoint is copied to the host, and written from there
        if setup.config.run.keep_checkpoints:
            staged = sum(map(self._weights, setup.learners)) + (moments if plan.optimizer_state == "card" else 0)
        exported = min(FILE_BYTES, setup.sizes["policy"].unpadded * 4) / setup.machine.ranks_per_node  # by one rank
        route_bytes = setup.replayed_routes.token_bytes if setup.replayed_routes else 0
        return {
            "routes": _ROUTE_COPIES * setup.episodes * setup.longest * route_bytes,
            "optimizer": moments if plan.optimizer_state == "host" else 0,
            "frozen models": frozen if plan.frozen_models == "host" else 0,
            "saving": max(staged, exported),
            "evaluation": evaluation_bytes(setup),
            "the process": _PROCESS_BYTES[setup.machine.device],
        }

    def _weights(self, role: Role) -> float:
        """Count the shards that learn, or all those of a frozen model."""
        if role in UPDATE_PHASES:
            return self._gradients(role)
        return self._setup.sizes[role].sharded.total * self._itemsize / self._setup.shards

    def _base(self, role: Role) -> float:
        """Count the frozen part of a model that learns by LoRA."""
        setup, sizes = self._setup, self._setup.sizes[role]
        whole = 0 if setup.has_policys_whole_base(role) else sizes.whole_base
        return (whole + (sizes.sharded.total - sizes.trainable.total) / setup.shards) * self._itemsize

    def _gradients(self, role: Role) -> float:
        return self._setup.sizes[role].trainable.total * 4 / self._setup.shards

    def _int8_chunk(self) -> float:
        """Count the part of a matrix that is in fp32 at a time, on its way to 8 bits or back."""
        is_int8 = self._setup.config.rollout.weights == "int8"
        return 12 * min(INT8_CHUNK_ELEMENTS, self._setup.sizes["policy"].matrices) if is_int8 else 0

    def _moments(self, role: Role) -> float:
        return self._gradients(role) * (2 if self._setup.config.optim.state == "float32" else 0.505)  # with the scales

    def _adam_chunk(self, role: Role) -> float:
        """Count what Adam works on at a time, unless its moments are in fp32 on the GPU already."""
        elements = min(CHUNK_ELEMENTS, self._setup.sizes[role].trainable.total)
        return elements * (28 if self._setup.config.optim.state == "8bit" else 8)

    def _gathered(self, role: Role) -> float:
        sizes = self._setup.sizes[role].sharded
        return (sizes.total if self._plan.gather == "update" else sizes.root + 2 * sizes.largest_layer) * self._itemsize

    def _cache_tensor(self) -> float:
        """Count the KV cache's largest tensor."""
        kv_size = max(layer.mixer.kv_size for layer in self._policy.distinct_layers)
        return self._plan.kv_pool_tokens * kv_size * self._itemsize

    def _mlp_tensor(self, model_config: Architecture, tokens: int) -> float:
        return tokens * max(layer.active_size for layer in model_config.distinct_layers) * self._itemsize

    def _pair_tensor(self, model_config: Architecture, tokens: int) -> float:
        return tokens * max(map(_pair_outputs, model_config.distinct_layers)) * self._itemsize

    def _scan(self, model_config: Architecture, tokens: int, sequences: int) -> float:
        """Count what a DeltaNet layer holds in its delta rule. A backward pass holds about twice that."""
        sizes = [0.0]
        for mixer in (x.mixer for x in model_config.distinct_layers if isinstance(x.mixer, DeltaNetSpec)):
            state = mixer.state_bytes(self._itemsize)
            projections = tokens * (2 * mixer.projection_sizes * self._itemsize + 4 * mixer.qkv_size)
            if self._compiled and self._setup.machine.has_fla:  # some 8 tensors like v, and a state, in 16 bits
                per_chunk = 8 * DELTANET_CHUNK * mixer.value_size * self._itemsize + state / 2
            else:  # some 14 tensors like v, and two states, in fp32
                per_chunk = 14 * DELTANET_CHUNK * mixer.value_size * 4 + 2 * state
            in_chunks = (tokens / DELTANET_CHUNK + sequences / 2) * per_chunk  # each sequence has whole chunks
            sizes.append(projections + in_chunks + 3 * sequences * state)
        return max(sizes)

    def _lora_sums(self, model_config: Architecture, tokens: int) -> float:
        """Count the gate's and the up projection's products in fp32, which wait for their adapters' to be added."""
        return 2 * self._mlp_tensor(model_config, tokens) * 4 / self._itemsize if model_config.lora else 0

    def _update_tokens(self) -> int:
        """Return the most tokens in an update, over all ranks."""
        setup, rollout = self._setup, self._setup.config.rollout
        groups = math.ceil(rollout.prompts_per_step / setup.config.optim.mini_batches)
        return groups * rollout.group_size * setup.longest if setup.samples else setup.step_tokens

    def _saved_elements(self, layer: LayerSpec) -> int:
        """Return the number of elements that a layer saves for the backward pass, for each token."""
        elements = 4 * layer.hidden_size + 3 * layer.active_size
        if lora := self._policy.lora:
            elements += lora.rank * len(lora.targets)
        if layer.norms == "both":
            elements += 2 * layer.hidden_size
        if not self._compiled:  # the portable path also saves silu's output, and an expert's product before its weight
            elements += layer.active_size * (2 if layer.experts else 1)
        if isinstance(layer.mixer, AttentionSpec):
            return elements + self._saved_by_attention(layer.mixer)
        return elements + self._saved_by_deltanet(layer.mixer)

    def _saved_by_deltanet(self, mixer: DeltaNetSpec) -> int:
        """Count q, k, v as projected, convolved, activated and normed, the output, its gate and their product."""
        setup, per_fp32 = self._setup, 4 // self._itemsize
        elements = 4 * mixer.qkv_size + 3 * mixer.value_size
        elements += mixer.conv_size**2 * mixer.qkv_size // DELTANET_CHUNK  # what each sequence's first tokens read
        if not self._compiled:  # the portable path also saves each term of the convolution, and q and k, in fp32
            return elements + (mixer.conv_size + 2) * mixer.qkv_size * per_fp32
        if not setup.machine.has_fla:
            return elements
        # fla saves a matrix for each chunk, and a state for each group, whose sequences count as a chunk or more.
        least_group_tokens = DELTANET_CHUNK * (setup.config.rollout.group_size if setup.samples else 1)
        states = math.prod(mixer.state_shape) * per_fp32 // least_group_tokens
        return elements + DELTANET_CHUNK * mixer.num_value_heads + states

    def _saved_by_attention(self, attention: AttentionSpec) -> int:
        setup = self._setup
        shares_prompts = setup.samples or setup.config.method.rows == "pairs"
        keys_per_token = min(KEYS_PER_TOKEN, setup.config.rollout.group_size) if shares_prompts else 1
        elements = (4 if attention.has_gate else 2) * attention.q_size
        if attention.qk_norm:
            elements += attention.q_size + attention.kv_size
        if self._compiled:
            return elements + (1 if has_tiled_kernel(attention) else keys_per_token) * 2 * attention.kv_size
        # The portable path also saves a key and a value for every head, and the mask.
        mask = setup.longest if shares_prompts or attention.sliding_window else 0
        return elements + keys_per_token * 2 * attention.q_size + mask

    def _head(self, role: Role, tokens: int) -> int:
        """Count what the head holds as it learns: a chunk of logits, its gradient, and any softmax that it keeps."""
        model_config, itemsize = self._setup.model_configs[role], self._itemsize
        elements, logits = _learning_head_elements(model_config), self._logits(model_config, tokens)
        chunk = logits * self._logit_bytes(role, learns=True)
        if self._plan.head_logits == "keep" and self._setup.can_keep_logits(role):
            softmax = tokens * model_config.vocab_size * itemsize
            return softmax + max(chunk, elements * (4 + itemsize))
        gradient = logits * itemsize if self._compiled else 0  # the portable path's comes after its peak
        return elements * 4 + max(chunk + gradient, elements * itemsize)

    def _logit_bytes(self, role: Role, learns: bool) -> int:
        """Count what the head holds for each logit of a chunk. Compiled, that is only the logit."""
        with_entropy = role == "policy" and self._setup.config.has_entropy_bonus
        return 4 if self._compiled else portable_logit_bytes(learns, with_entropy)

    def _logits(self, model_config: Architecture, tokens: int) -> int:
        """Return the number of logits in one chunk of the head."""
        chunk = min(tokens, chunk_tokens(self._setup.machine.device, model_config.vocab_size))
        return 0 if model_config.scalar else chunk * model_config.vocab_size
