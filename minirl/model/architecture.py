"""A model's architecture, read from its `config.json`. What would change the maths and is not built is refused.

Each layer has a spec of its own, and no code takes the layers to be alike. `families.py` has each `model_type`.
"""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from minirl.model.families import FAMILIES, Family, Norms, QkNorm
from minirl.model.lora import LoraSpec
from minirl.model.rope import Rope, rotary_share
from minirl.routes import RouteFormat
from minirl.utils.errors import UserError
from minirl.utils.files import read_json
from minirl.utils.limits import MAX_EXPERTS, MAX_LAYERS

Activation = Literal["silu", "gelu_tanh"]
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "attention_dropout": (0,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "quantization_config": (),
    "per_layer_config": ({},),
}
DELTANET_CHUNK = 64  # tokens
_CLASSIFIER_HINT = "Any classifier can serve in reward.functions: see configs/sentiment/reward.py"


@dataclass(frozen=True)
class AttentionSpec:
    """The usual token mixer, which caches each token's key and value."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    qk_norm: QkNorm | None
    sliding_window: int | None
    """A token sees this many keys, its own among them. The KV cache still keeps all."""
    query_multiplier: float = 1.0
    """The kernels scale q k by 1 / sqrt(head_dim). Any other scale is this factor on q."""
    has_gate: bool = False
    """Whether `q_proj` also gives a gate for each head's output."""

    @property
    def q_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        """The number of elements in a token's keys, and so in its values."""
        return self.num_kv_heads * self.head_dim

    @property
    def projection_sizes(self) -> int:
        """The outputs of its projections of a token, and the inputs of the one that follows, added up."""
        return (3 if self.has_gate else 2) * self.q_size + 2 * self.kv_size

    def state_bytes(self, itemsize: int) -> int:
        return 0


@dataclass(frozen=True)
class DeltaNetSpec:
    """The token mixer of `deltanet.py`, which caches a state for each sequence."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    # It has no positions, and nothing for each token.
    rope: ClassVar[None] = None
    sliding_window: ClassVar[None] = None
    q_size: ClassVar[int] = 0
    kv_size: ClassVar[int] = 0

    @property
    def value_size(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def qkv_size(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.value_size

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.num_value_heads, self.key_dim, self.value_dim

    @property
    def projection_sizes(self) -> int:
        return self.qkv_size + 2 * self.value_size + 2 * self.num_value_heads

    def state_bytes(self, itemsize: int) -> int:
        """Return what a sequence takes in the cache: its state in fp32, and its convolution's tail."""
        return 4 * math.prod(self.state_shape) + itemsize * (self.conv_size - 1) * self.qkv_size


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    top_k: int
    normalises: bool
    """Whether the weights of a token's experts are scaled to add up to 1."""
    shared_size: int = 0
    """The `intermediate_size` of an expert that every token goes through, under a gate of its own."""


@dataclass(frozen=True)
class LayerSpec:
    hidden_size: int
    intermediate_size: int
    """That of the MLP, or of one expert."""
    mlp_bias: bool
    rms_norm_eps: float
    mixer: AttentionSpec | DeltaNetSpec
    norms: Norms = "before"
    norm_adds_one: bool = False
    activation: Activation = "silu"
    fused_mlp: bool = False
    residual_multiplier: float = 1.0
    experts: ExpertsSpec | None = None

    @property
    def active_size(self) -> int:
        """The number of the MLP's inner units that a token goes through, in all of its experts."""
        if not self.experts:
            return self.intermediate_size
        return self.experts.top_k * self.intermediate_size + self.experts.shared_size

    @property
    def matrix_elements(self) -> int:
        """The number of weights that multiply each token."""
        router = self.experts.count if self.experts else 0
        return self.hidden_size * (self.mixer.projection_sizes + router + 3 * self.active_size)


@dataclass(frozen=True)
class Architecture:
    model_type: str
    scalar: bool
    """Whether its head gives one number for a token, as a reward model's or a critic's does, and not logits."""
    vocab_size: int
    hidden_size: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    max_position_embeddings: int
    layers: tuple[LayerSpec, ...]
    score_bias: bool = False
    """Whether the scalar head has a bias, as a token classifier's and a value head's do."""
    embedding_multiplier: float = 1.0
    logits_divisor: float = 1.0
    lora: LoraSpec | None = None
    """The adapters that a run trains in place of the weights. It is never read from `config.json`."""

    @property
    def passes_to_learn(self) -> int:
        """The work of a forward and a backward pass, in forward passes. Frozen weights save their gradients' third."""
        return 2 if self.lora else 3

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @functools.cached_property
    def distinct_layers(self) -> set[LayerSpec]:
        return set(self.layers)

    @functools.cached_property
    def kv_elements(self) -> int:
        """The number of elements that a token takes in the KV cache."""
        return sum(2 * layer.mixer.kv_size for layer in self.layers)

    def state_bytes(self, itemsize: int) -> int:
        """Return what a sequence takes in the cache whatever its length, which is nothing for attention."""
        return sum(layer.mixer.state_bytes(itemsize) for layer in self.layers)

    @functools.cached_property
    def least_tokens(self) -> int:
        """What a sequence takes of a micro-batch at the least. DeltaNet gives each a state, and a whole chunk."""
        return DELTANET_CHUNK if self.state_bytes(1) else 0

    @functools.cached_property
    def route_format(self) -> RouteFormat | None:
        """How a token's route is held, if any layer has experts."""
        experts = [layer.experts for layer in self.layers if layer.experts]
        return RouteFormat(len(experts), experts[0].top_k, experts[0].count) if experts else None

    def flops(self, tokens: float, outputs: float, keys_seen: float) -> float:
        """Return the FLOPs of a forward pass's matrix products.

        `outputs` of the tokens go through the head, and `keys_seen` is summed over all tokens.
        """
        per_token, per_key = self._multiplications
        per_output = self.hidden_size * (1 if self.scalar else self.vocab_size)
        return 2 * (tokens * per_token + keys_seen * per_key + outputs * per_output)

    @functools.cached_property
    def _multiplications(self) -> tuple[int, int]:
        per_token = sum(layer.matrix_elements for layer in self.layers)
        per_key = sum(2 * layer.mixer.q_size for layer in self.layers)
        return per_token, per_key

    @staticmethod
    def read(path: Path) -> "Architecture":
        try:
            return _from_config(read_json(path))
        except KeyError as error:
            raise UserError(f"{path} has no {error}.") from None
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise UserError(f"{path}: {error}.") from None


def _from_config(config: dict[str, Any]) -> Architecture:
    model_type = config["model_type"]
    classes = config.get("architectures") or []
    is_token_classifier = any(name.endswith("ForTokenClassification") for name in classes)
    scalar = is_token_classifier or any(name.endswith("ForSequenceClassification") for name in classes)
    if model_type not in FAMILIES:
        hint = f". {_CLASSIFIER_HINT}" if scalar else ""
        raise ValueError(f"model_type {model_type!r} is not supported. These are: {', '.join(FAMILIES)}{hint}")
    family = FAMILIES[model_type]
    config = family.defaults | _text_config(config) | family.fixed
    for name, supported in (_SUPPORTED_VALUES | family.supported).items():
        if config.get(name) not in (None, *supported):
            raise ValueError(f"{name} = {config[name]!r} is not supported")
    if scalar and (labels := _size(config, "num_labels", len(config.get("id2label") or range(2)))) != 1:
        raise ValueError(f"this classifier has {labels} labels, and a score is one number. {_CLASSIFIER_HINT}")

    num_layers = _size(config, "num_hidden_layers")
    if num_layers > MAX_LAYERS:
        raise ValueError(f"num_hidden_layers is {num_layers:,}, and the limit is {MAX_LAYERS:,} layers")
    layers = tuple(_layer_spec(config, family, number) for number in range(num_layers))
    return Architecture(
        model_type=model_type,
        scalar=scalar,
        vocab_size=_size(config, "vocab_size"),
        hidden_size=layers[0].hidden_size,
        rms_norm_eps=layers[0].rms_norm_eps,
        tie_word_embeddings=bool(config.get("tie_word_embeddings")),
        max_position_embeddings=_size(config, "max_position_embeddings"),
        layers=layers,
        score_bias=is_token_classifier,
        embedding_multiplier=_factor(family.embedding_multiplier(config)),
        logits_divisor=_factor(family.logits_divisor(config)),
    )


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config of the language model, which a multimodal one has inside it."""
    if not config.get("text_config"):
        return config
    of_the_whole = ("id2label", "num_labels", "tie_word_embeddings", "quantization_config")
    return config["text_config"] | {key: config[key] for key in of_the_whole if config.get(key) is not None}


def _layer_spec(config: dict[str, Any], family: Family, number: int) -> LayerSpec:
    if (activation := config.get(family.activation_key) or "silu") not in _ACTIVATIONS:
        raise ValueError(f"{family.activation_key} = {activation!r} is not supported")
    experts = _experts_spec(config, family) if family.has_experts and family.has_experts(config, number) else None
    return LayerSpec(
        hidden_size=_size(config, "hidden_size"),
        intermediate_size=_size(config, family.expert_size_key if experts else family.intermediate_key),
        mlp_bias=bool(config.get("mlp_bias")),
        rms_norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        mixer=_deltanet_spec(config) if family.is_linear(config, number) else _attention_spec(config, family, number),
        norms=family.norms,
        norm_adds_one=family.norm_adds_one,
        activation=_ACTIVATIONS[activation],
        fused_mlp=family.fused_mlp,
        residual_multiplier=_factor(family.residual_multiplier(config)),
        experts=experts,
    )


def _experts_spec(config: dict[str, Any], family: Family) -> ExpertsSpec:
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"  # transformers 5 writes the first
    count, top_k = _size(config, key), _size(config, "num_experts_per_tok")
    if count > MAX_EXPERTS:
        raise ValueError(f"{key} is {count:,}, and the limit is {MAX_EXPERTS:,} experts")
    if top_k > count:
        raise ValueError(f"num_experts_per_tok is {top_k}, but {key} is only {count}")
    shared_size = _size(config, family.shared_expert_key) if family.shared_expert_key else 0
    return ExpertsSpec(count, top_k, bool(config.get("norm_topk_prob")), shared_size)


def _deltanet_spec(config: dict[str, Any]) -> DeltaNetSpec:
    keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    spec = DeltaNetSpec(*(_size(config, f"linear_{key}") for key in keys))
    if spec.num_value_heads % spec.num_key_heads:
        raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
    return spec


def _attention_spec(config: dict[str, Any], family: Family, number: int) -> AttentionSpec:
    num_heads = _size(config, "num_attention_heads")
    num_kv_heads = _size(config, "num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    head_dim = _size(config, "head_dim", _size(config, "hidden_size") // num_heads)
    rope_keys, scale = family.rope_keys(config, number), family.attention_scale
    share = rotary_share(rope_keys or {})
    if share != 1 and not (family.gated_attention and 0 < share < 1 and int(head_dim * share) % 2 == 0):
        raise ValueError(f"partial_rotary_factor = {share!r} is not supported")
    has_window = family.slides(config, number) and config["sliding_window"] is not None
    return AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        rope=Rope.from_config(rope_keys, int(head_dim * share)) if rope_keys else Rope.none(head_dim),
        qkv_bias=family.qkv_bias or bool(config.get("attention_bias")),
        output_bias=bool(config.get("attention_bias")),
        qk_norm=family.qk_norm,
        sliding_window=_size(config, "sliding_window") if has_window else None,
        query_multiplier=_factor(scale(config)) * math.sqrt(head_dim) if scale else 1.0,
        has_gate=family.gated_attention,
    )


def _factor(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"a multiplier or a scale is {value!r}, but must be a positive number")
    return float(value)


def _size(config: dict[str, Any], name: str, default: int | None = None) -> int:
    value = config[name] if default is None else config.get(name) or default
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} is {value!r}, but must be a positive whole number")
    return value
