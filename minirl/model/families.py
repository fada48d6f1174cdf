"""The families of models. Each `model_type` is one entry in `FAMILIES`, which says how it differs from Llama.

transformers is the reference for every entry. `architecture.py` turns an entry and a `config.json` into layers' specs.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from minirl.model.rope import rope_keys_for

Config = dict[str, Any]  # a config.json, over its family's defaults
Renames = tuple[tuple[str, str], ...]  # each pattern in turn is replaced in a weight's name
QkNorm = Literal["head", "projection"]
Norms = Literal["before", "after", "both"]
UNTRAINED = re.compile(r"(vision_tower|multi_modal_projector|visual|mtp)\.")  # these are only passed on to an export


@dataclass(frozen=True)
class Family:
    class_prefix: str
    defaults: Config = field(default_factory=dict)
    fixed: Config = field(default_factory=dict)
    """The values that hold whatever `config.json` says."""
    supported: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """Keys of its own that have to be absent, or have one of these values."""
    qkv_bias: bool = False
    qk_norm: QkNorm | None = None
    """Whether q and k are normed, each head for itself or over the whole projection."""
    gated_attention: bool = False
    """Whether attention's output has a gate. Its RoPE may then turn only a part of each head."""
    is_linear: Callable[[Config, int], bool] = lambda config, layer: False
    """Whether a layer has gated DeltaNet in place of attention."""
    norms: Norms = "before"
    """Whether a norm comes before attention and the MLP, after them, or both."""
    norm_adds_one: bool = False
    """Whether a norm multiplies by 1 + w."""
    activation_key: str = "hidden_act"
    intermediate_key: str = "intermediate_size"
    fused_mlp: bool = False
    """Whether the gate and the up projection are one matrix."""
    has_experts: Callable[[Config, int], bool] | None = None
    """Whether a layer's MLP is a mixture of experts, if any can be."""
    expert_size_key: str = "intermediate_size"
    shared_expert_key: str = ""
    stacks_experts: bool = False
    """Whether its files on the hub have one tensor for all experts, and not one for each."""
    attention_scale: Callable[[Config], float] | None = None
    """What multiplies q k, if that is not 1 / sqrt(head_dim)."""
    embedding_multiplier: Callable[[Config], float] = lambda config: 1.0
    residual_multiplier: Callable[[Config], float] = lambda config: 1.0
    logits_divisor: Callable[[Config], float] = lambda config: 1.0
    slides: Callable[[Config, int], bool] = lambda config, layer: False
    """Whether a layer has the `sliding_window`."""
    rope_keys: Callable[[Config, int], Config | None] = lambda config, layer: config
    """A config that has a layer's RoPE as Llama's would, or None if the layer has none."""
    stored_names: Renames = ()
    """From our names of weights to those in its files on the hub."""
    module_names: Renames = ()
    """From ours to those in a loaded model of transformers, which adapters go by."""


def of_layer(config: Config, key: str, layer: int) -> Any:
    """Return a layer's entry in a list that has one for each."""
    if len(config[key]) != config["num_hidden_layers"]:
        raise ValueError(
            f"{key} has {len(config[key])} entries, but num_hidden_layers is {config['num_hidden_layers']}"
        )
    return config[key][layer]


def _by_layer_type(config: Config, layer: int, otherwise: bool) -> bool:
    if not config.get("layer_types"):
        return otherwise
    if (layer_type := of_layer(config, "layer_types", layer)) not in ("full_attention", "sliding_attention"):
        raise ValueError(f"layer_types has {layer_type!r}, which is not supported")
    return layer_type == "sliding_attention"


def _qwen_slides(config: Config, layer: int) -> bool:
    is_on = bool(config.get("use_sliding_window"))
    return is_on and _by_layer_type(config, layer, otherwise=layer >= config["max_window_layers"])


def _slides_but_for_every_nth(config: Config, layer: int) -> bool:
    return _by_layer_type(config, layer, otherwise=(layer + 1) % config["sliding_window_pattern"] != 0)


def _rope_by_layer_type(local_theta_key: str) -> Callable[[Config, int], Config]:
    return lambda config, layer: rope_keys_for(config, _slides_but_for_every_nth(config, layer), local_theta_key)


def _smollm3_has_rope(config: Config, layer: int) -> bool:
    if config.get("no_rope_layers"):
        return bool(of_layer(config, "no_rope_layers", layer))  # in spite of its name
    return (layer + 1) % config["no_rope_layer_interval"] != 0


def _smollm3_slides(config: Config, layer: int) -> bool:
    is_on = bool(config.get("use_sliding_window"))
    return is_on and _by_layer_type(config, layer, otherwise=not _smollm3_has_rope(config, layer))


def _qwen_has_experts(config: Config, layer: int) -> bool:
    return layer not in (config.get("mlp_only_layers") or ()) and (layer + 1) % config["decoder_sparse_step"] == 0


def _qwen3_5_is_linear(config: Config, layer: int) -> bool:
    if not config.get("layer_types"):
        return (layer + 1) % config["full_attention_interval"] != 0
    if (layer_type := of_layer(config, "layer_types", layer)) not in ("full_attention", "linear_attention"):
        raise ValueError(f"layer_types has {layer_type!r}, which is not supported")
    return layer_type == "linear_attention"


def _wrapped_qwen3_5(text: Family, class_prefix: str) -> Family:
    """Return the family of this text model inside its multimodal wrapper."""
    inside = (r"^model\.", "model.language_model."), (r"^visual\.", "model.visual.")
    stored_names, module_names = text.stored_names + inside, text.module_names + inside
    return replace(text, class_prefix=class_prefix, stored_names=stored_names, module_names=module_names)


def _granite_4_rope(config: Config, layer: int) -> Config | None:
    layer_type = of_layer(config, "layer_types", layer) if config.get("layer_types") else "mamba"
    if layer_type not in ("attention", "full_attention"):
        raise ValueError(f"layer {layer} is a Mamba layer ({layer_type!r} in layer_types), which is not supported")
    return config if config.get("position_embedding_type") == "rope" else None


_QWEN_DEFAULTS = {
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "max_position_embeddings": 32768,
}
_OLMO2 = Family(
    "Olmo2",
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
    fixed={"mlp_bias": False},
    qk_norm="projection",
    norms="after",
)
_GRANITE = Family(
    "Granite",
    defaults={"max_position_embeddings": 2048},
    attention_scale=lambda config: config.get("attention_multiplier", 1.0),
    embedding_multiplier=lambda config: config.get("embedding_multiplier", 1.0),
    residual_multiplier=lambda config: config.get("residual_multiplier", 1.0),
    logits_divisor=lambda config: config.get("logits_scaling", 1.0),
)
_GEMMA3 = Family(
    "Gemma3Text",
    defaults={  # inside the wrapper, the hub's configs leave out whatever has its default
        **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
        **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256},
        **{"sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        **{"hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "tie_word_embeddings": True},
    },
    fixed={"mlp_bias": False},
    supported={"attn_logit_softcapping": (), "final_logit_softcapping": (), "use_bidirectional_attention": (False,)},
    qk_norm="head",
    norms="both",
    norm_adds_one=True,
    activation_key="hidden_activation",
    attention_scale=lambda config: config["query_pre_attn_scalar"] ** -0.5,
    embedding_multiplier=lambda config: math.sqrt(config["hidden_size"]),
    slides=_slides_but_for_every_nth,
    rope_keys=_rope_by_layer_type("rope_local_base_freq"),
)
_LINEAR_ATTN = (r"\.self_attn\.(?=in_proj_|out_proj|conv1d|A_log|dt_bias|norm\.)", ".linear_attn.")
_QWEN3_5 = Family(
    "Qwen3_5Text",
    defaults={
        **{"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "full_attention_interval": 4},
    },
    fixed={"mlp_bias": False},
    supported={"attn_output_gate": (True,), "hidden_act": ("silu",), "output_gate_type": ("swish", "silu")},
    qk_norm="head",
    gated_attention=True,
    is_linear=_qwen3_5_is_linear,
    norm_adds_one=True,
    stored_names=(_LINEAR_ATTN,),
    module_names=(_LINEAR_ATTN,),
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    class_prefix="Qwen3_5MoeText",
    defaults=_QWEN3_5.defaults
    | {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    fixed=_QWEN3_5.fixed | {"norm_topk_prob": True},
    has_experts=lambda config, layer: True,
    expert_size_key="moe_intermediate_size",
    shared_expert_key="shared_expert_intermediate_size",
    stacks_experts=True,
    stored_names=(_LINEAR_ATTN, (r"^(model\..*\.experts\.\w+_proj)\.weight", r"\1")),
)
FAMILIES = {
    "llama": Family("Llama", defaults={"max_position_embeddings": 2048}),
    "mistral": Family(
        "Mistral",
        defaults={"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
        fixed={"attention_bias": False, "mlp_bias": False},
        slides=lambda config, layer: True,
    ),
    "qwen2": Family(
        "Qwen2", _QWEN_DEFAULTS, fixed={"attention_bias": False, "mlp_bias": False}, qkv_bias=True, slides=_qwen_slides
    ),
    "qwen3": Family(
        "Qwen3", _QWEN_DEFAULTS | {"head_dim": 128}, fixed={"mlp_bias": False}, qk_norm="head", slides=_qwen_slides
    ),
    "qwen3_moe": Family(
        "Qwen3Moe",
        defaults={
            **{"num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096},
            **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "decoder_sparse_step": 1},
        },
        fixed={"mlp_bias": False},
        qk_norm="head",
        has_experts=_qwen_has_experts,
        expert_size_key="moe_intermediate_size",
        slides=lambda config, layer: bool(config.get("use_sliding_window")),
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5": _wrapped_qwen3_5(_QWEN3_5, "Qwen3_5"),
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_5_moe": _wrapped_qwen3_5(_QWEN3_5_MOE, "Qwen3_5Moe"),
    "smollm3": Family(
        "SmolLM3",
        defaults={
            **{"num_key_value_heads": 4, "max_position_embeddings": 32768, "tie_word_embeddings": True},
            **{"rope_theta": 2e6, "no_rope_layer_interval": 4, "sliding_window": None},
        },
        slides=_smollm3_slides,
        rope_keys=lambda config, layer: config if _smollm3_has_rope(config, layer) else None,
    ),
    "olmo2": _OLMO2,
    "olmo3": replace(
        _OLMO2,
        class_prefix="Olmo3",
        defaults=_OLMO2.defaults | {"sliding_window": 4096, "rope_theta": 5e5},
        fixed=_OLMO2.fixed | {"sliding_window_pattern": 4},
        slides=_slides_but_for_every_nth,
        rope_keys=_rope_by_layer_type("rope_theta"),
    ),
    "granite": _GRANITE,
    "granitemoe": replace(
        _GRANITE,
        class_prefix="GraniteMoe",
        defaults=_GRANITE.defaults | {"num_local_experts": 8, "num_experts_per_tok": 2},
        fixed={"norm_topk_prob": True},
        has_experts=lambda config, layer: True,
        stacks_experts=True,
        stored_names=(
            (r"\.mlp\.gate\.", ".block_sparse_moe.router.layer."),
            (r"\.mlp\.experts\.gate_up_proj\.", ".block_sparse_moe.input_linear."),
            (r"\.mlp\.experts\.down_proj\.", ".block_sparse_moe.output_linear."),
        ),
    ),
    "granitemoehybrid": replace(
        _GRANITE,
        class_prefix="GraniteMoeHybrid",
        defaults=_GRANITE.defaults | {"shared_intermediate_size": 1024, "num_local_experts": 8},
        fixed={"mlp_bias": False},
        supported={"num_local_experts": (0,)},
        intermediate_key="shared_intermediate_size",
        fused_mlp=True,
        rope_keys=_granite_4_rope,
        stored_names=((r"\.mlp\.", ".shared_mlp."),),
        module_names=((r"\.mlp\.", ".shared_mlp."),),
    ),
    "gemma3_text": _GEMMA3,
    "gemma3": replace(  # the text model inside its multimodal wrapper
        _GEMMA3,
        class_prefix="Gemma3",
        stored_names=((r"^(model|lm_head)\.", r"language_model.\1."),),
        module_names=((r"^model\.", "model.language_model."),),
    ),
}
# What other trainers leave in the names of weights.
WRAPPERS: Renames = (
    (r"^(module\.|pretrained_model\.|_orig_mod\.)+", ""),  # inside DDP, TRL's value-head model or torch.compile
    (r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.", ""),
)
# From any family's names to ours, whichever trainer saved them.
OUR_NAMES: Renames = (
    *WRAPPERS,
    (r"^model\.language_model\.", "model."),
    (r"^language_model\.", ""),
    (rf"^model\.(?={UNTRAINED.pattern})", ""),
    (r"^(embed_tokens|layers|norm)\.", r"model.\1."),  # a decoder that was saved without a head
    (r"\.block_sparse_moe\.router(\.layer)?\.", ".mlp.gate."),
    (r"\.block_sparse_moe\.input_linear\.", ".mlp.experts.gate_up_proj."),
    (r"\.block_sparse_moe\.output_linear\.", ".mlp.experts.down_proj."),
    (r"\.(shared_mlp|block_sparse_moe)\.", ".mlp."),
    (r"^(model\..*\.experts\.\w+_proj)$", r"\1.weight"),
    (r"\.linear_attn\.", ".self_attn."),
    (r"^v_head\.summary\.", "v_head."),
)


def renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name
