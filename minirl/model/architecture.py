"""A model's architecture, read from its `config.json`. What would change the maths and is not built is refused.

Each layer has a spec of its own, and no code takes the layers to be alike. Each `model_type` is an entry in `FAMILIES`.
"""

import functools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from minirl.model.lora import LoraSpec
from minirl.model.rope import Rope
from minirl.utils.errors import UserError
from minirl.utils.files import read_json
from minirl.utils.limits import MAX_LAYERS


@dataclass(frozen=True)
class Family:
    """How a `model_type` differs from Llama in transformers."""

    class_prefix: str
    defaults: dict[str, Any] = field(default_factory=dict)
    fixed: dict[str, Any] = field(default_factory=dict)
    """The values that hold whatever `config.json` says."""
    qkv_bias: bool = False
    qk_norm: bool = False
    window_by_layer: bool = False
    """Whether `layer_types` or `max_window_layers` says which layers have the sliding window."""


_QWEN_DEFAULTS = {
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "max_position_embeddings": 32768,
}
FAMILIES = {
    "llama": Family("Llama", defaults={"max_position_embeddings": 2048}, fixed={"use_sliding_window": False}),
    "mistral": Family(
        "Mistral",
        defaults={"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
        fixed={"attention_bias": False, "mlp_bias": False, "use_sliding_window": True},
    ),
    "qwen2": Family(
        "Qwen2", _QWEN_DEFAULTS, fixed={"attention_bias": False, "mlp_bias": False}, qkv_bias=True, window_by_layer=True
    ),
    "qwen3": Family(
        "Qwen3", _QWEN_DEFAULTS | {"head_dim": 128}, fixed={"mlp_bias": False}, qk_norm=True, window_by_layer=True
    ),
}
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "quantization_config": (),
    "per_layer_config": ({},),
}
_CLASSIFIER_HINT = "Any classifier can serve in reward.functions: see configs/sentiment/reward.py"


@dataclass(frozen=True)
class AttentionSpec:
    """A layer's token mixer, which also says what the layer keeps in the KV cache."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    sliding_window: int | None

    @property
    def q_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        """The number of elements in a token's keys, and so in its values."""
        return self.num_kv_heads * self.head_dim

    def cache_shapes(self, slots: int) -> list[tuple[int, ...]]:
        """Return the shapes of the tensors that it caches for this many tokens: the keys, and the values."""
        return [(slots, self.num_kv_heads, self.head_dim)] * 2


@dataclass(frozen=True)
class LayerSpec:
    hidden_size: int
    intermediate_size: int
    mlp_bias: bool
    rms_norm_eps: float
    attention: AttentionSpec

    @property
    def matrix_elements(self) -> int:
        """The number of weights that multiply each token."""
        attention = 2 * self.attention.q_size + 2 * self.attention.kv_size
        return self.hidden_size * (attention + 3 * self.intermediate_size)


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
    def sliding_window(self) -> int | None:
        """The narrowest window of any layer. Up to that length it equals full attention. Longer runs are refused."""
        return min(filter(None, (layer.attention.sliding_window for layer in self.layers)), default=None)

    @functools.cached_property
    def kv_elements(self) -> int:
        """The number of elements that a token takes in the KV cache."""
        return sum(2 * layer.attention.kv_size for layer in self.layers)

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
        per_key = sum(2 * layer.attention.q_size for layer in self.layers)
        return per_token, per_key

    @staticmethod
    def read(path: Path) -> "Architecture":
        try:
            return _from_config(read_json(path))
        except KeyError as error:
            raise UserError(f"{path} has no {error}.") from None
        except (TypeError, ValueError) as error:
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
    config = family.defaults | config | family.fixed
    for name, supported in _SUPPORTED_VALUES.items():
        if config.get(name) not in (None, *supported):
            raise ValueError(f"{name} = {config[name]!r} is not supported")
    if scalar and (labels := _size(config, "num_labels", len(config.get("id2label") or range(2)))) != 1:
        raise ValueError(f"this classifier has {labels} labels, and a score is one number. {_CLASSIFIER_HINT}")

    layer = _layer_spec(config, family)
    return Architecture(
        model_type=model_type,
        scalar=scalar,
        vocab_size=_size(config, "vocab_size"),
        hidden_size=layer.hidden_size,
        rms_norm_eps=layer.rms_norm_eps,
        tie_word_embeddings=bool(config.get("tie_word_embeddings")),
        max_position_embeddings=_size(config, "max_position_embeddings"),
        layers=_layers(layer, config, family),
        score_bias=is_token_classifier,
    )


def _layers(layer: LayerSpec, config: dict[str, Any], family: Family) -> tuple[LayerSpec, ...]:
    """Return the spec for each layer, without the sliding window in those that do not use it."""
    num_layers = _size(config, "num_hidden_layers")
    if num_layers > MAX_LAYERS:
        raise ValueError(f"num_hidden_layers is {num_layers:,}, and the limit is {MAX_LAYERS:,} layers")
    if not (family.window_by_layer and layer.attention.sliding_window):
        return (layer,) * num_layers
    if layer_types := config.get("layer_types"):
        if len(layer_types) != num_layers:
            raise ValueError(f"layer_types has {len(layer_types)} entries, but num_hidden_layers is {num_layers}")
        has_window = [layer_type != "full_attention" for layer_type in layer_types]
    else:
        has_window = [number >= config["max_window_layers"] for number in range(num_layers)]
    full = replace(layer, attention=replace(layer.attention, sliding_window=None))
    return tuple(layer if slides else full for slides in has_window)


def _layer_spec(config: dict[str, Any], family: Family) -> LayerSpec:
    hidden_size = _size(config, "hidden_size")
    num_heads = _size(config, "num_attention_heads")
    num_kv_heads = _size(config, "num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    head_dim = _size(config, "head_dim", hidden_size // num_heads)
    attention = AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        rope=Rope.from_config(config, head_dim),
        qkv_bias=family.qkv_bias or bool(config.get("attention_bias")),
        output_bias=bool(config.get("attention_bias")),
        qk_norm=family.qk_norm,
        sliding_window=config["sliding_window"] if config.get("use_sliding_window") else None,
    )
    return LayerSpec(
        hidden_size=hidden_size,
        intermediate_size=_size(config, "intermediate_size"),
        mlp_bias=bool(config.get("mlp_bias")),
        rms_norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        attention=attention,
    )


def _size(config: dict[str, Any], name: str, default: int | None = None) -> int:
    value = config[name] if default is None else config.get(name) or default
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} is {value!r}, but must be a positive whole number")
    return value
