"""One decoder for all the families, over packed tokens with no padding.

It takes its attention as an argument, so training, prefill and decoding share this forward pass. Sharding, compiling,
LoRA and fusing are applied from outside. Parameters keep Hugging Face's names, which are also the checkpoints' keys.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from minirl.model.architecture import Architecture, AttentionSpec, DeltaNetSpec, LayerSpec
from minirl.model.attention import Attention, within
from minirl.model.deltanet import GatedDeltaNet
from minirl.model.experts import MixtureOfExperts
from minirl.model.head import Softmax, token_logprobs
from minirl.model.lora import add_adapters, is_adapter
from minirl.model.mixing import Mixing
from minirl.model.rope import Rotation, rotate, rotate_first
from minirl.model.variants import OneMatrixMLP, activation, norm, qk_norm, times
from minirl.routes import Routing


class SelfAttention(nn.Module):
    def __init__(self, layer: LayerSpec, spec: AttentionSpec) -> None:
        super().__init__()
        self.q_proj = nn.Linear(layer.hidden_size, spec.q_size, bias=spec.qkv_bias)
        self.k_proj = nn.Linear(layer.hidden_size, spec.kv_size, bias=spec.qkv_bias)
        self.v_proj = nn.Linear(layer.hidden_size, spec.kv_size, bias=spec.qkv_bias)
        self.o_proj = nn.Linear(spec.q_size, layer.hidden_size, bias=spec.output_bias)
        self.q_norm, self.k_norm = qk_norm(layer, spec, spec.q_size), qk_norm(layer, spec, spec.kv_size)
        self.query_multiplier = spec.query_multiplier

    def forward(self, x: Tensor, rotation: Rotation, attention: Attention) -> Tensor:
        return self.o_proj(self.attend(self.q_proj(x), self.k_proj(x), self.v_proj(x), rotation, attention))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, attention: Attention) -> Tensor:
        """Return [T, H * d] for the projections q [T, H * d], and k and v [T, G * d]."""
        head_dim = rotation[0].shape[-1]  # under FSDP2 the compiler would take an attribute for a variable
        q, k, v = (x.unflatten(-1, (-1, head_dim)) for x in (q, k, v))
        q = rotate(times(self.q_norm(q), self.query_multiplier), rotation)
        k = rotate(self.k_norm(k), rotation)
        return attention(q, k, v).flatten(1)


class GatedAttention(SelfAttention):
    """This is Qwen3.5's. `q_proj` gives each head a query and then a gate, and RoPE turns only the first channels."""

    def __init__(self, layer: LayerSpec, spec: AttentionSpec) -> None:
        super().__init__(layer, spec)
        self.q_proj = nn.Linear(layer.hidden_size, 2 * spec.q_size, bias=spec.qkv_bias)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, attention: Attention) -> Tensor:
        head_dim = cast(nn.RMSNorm, self.q_norm).weight.shape[0]
        q, gate = q.unflatten(-1, (-1, 2 * head_dim)).chunk(2, dim=-1)
        k, v = (x.unflatten(-1, (-1, head_dim)) for x in (k, v))
        q, k = rotate_first(self.q_norm(q), rotation), rotate_first(self.k_norm(k), rotation)
        return (attention(q, k, v) * gate.sigmoid()).flatten(1)


def _token_mixer(layer: LayerSpec) -> SelfAttention | GatedDeltaNet:
    if isinstance(layer.mixer, DeltaNetSpec):
        return GatedDeltaNet(layer, layer.mixer)
    return (GatedAttention if layer.mixer.has_gate else SelfAttention)(layer, layer.mixer)


class MLP(nn.Module):
    def __init__(self, layer: LayerSpec) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(layer.hidden_size, layer.intermediate_size, bias=layer.mlp_bias)
        self.up_proj = nn.Linear(layer.hidden_size, layer.intermediate_size, bias=layer.mlp_bias)
        self.down_proj = nn.Linear(layer.intermediate_size, layer.hidden_size, bias=layer.mlp_bias)
        self.act_fn = activation(layer)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activate(self.gate_proj(x), self.up_proj(x)))

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.act_fn(gate) * up


class DecoderLayer(nn.Module):
    def __init__(self, layer: LayerSpec) -> None:
        super().__init__()
        self.input_layernorm = norm(layer, layer.hidden_size)
        self.self_attn = _token_mixer(layer)
        self.post_attention_layernorm = norm(layer, layer.hidden_size)
        self.mlp = OneMatrixMLP(layer) if layer.fused_mlp else MLP(layer)
        self.residual_multiplier = layer.residual_multiplier
        self.mlp_multiplier = 1.0 if layer.fused_mlp else layer.residual_multiplier  # that MLP applies it itself

    def forward(self, x: Tensor, rotation: Rotation, attention: Attention) -> Tensor:
        x = x + times(self.self_attn(self.input_layernorm(x), rotation, attention), self.residual_multiplier)
        return x + times(self.mlp(self.post_attention_layernorm(x)), self.mlp_multiplier)


class PostNormLayer(nn.Module):
    """A layer that norms what attention and the MLP give, as OLMo's does. Gemma's also norms what they get."""

    def __init__(self, layer: LayerSpec) -> None:
        super().__init__()
        norms_inputs = layer.norms == "both"
        self.input_layernorm = norm(layer, layer.hidden_size) if norms_inputs else nn.Identity()
        self.self_attn = _token_mixer(layer)
        self.post_attention_layernorm = norm(layer, layer.hidden_size)
        self.pre_feedforward_layernorm = norm(layer, layer.hidden_size) if norms_inputs else nn.Identity()
        self.mlp = MLP(layer)
        self.post_feedforward_layernorm = norm(layer, layer.hidden_size)

    def forward(self, x: Tensor, rotation: Rotation, attention: Attention) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), rotation, attention))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class ExpertsLayer(nn.Module):
    """A layer whose MLP is a mixture of experts. It takes any experts to replay, and also gives its router's choice."""

    def __init__(self, layer: LayerSpec) -> None:
        super().__init__()
        self.input_layernorm = norm(layer, layer.hidden_size)
        self.self_attn = _token_mixer(layer)
        self.post_attention_layernorm = norm(layer, layer.hidden_size)
        shared_size = layer.experts.shared_size if layer.experts else 0
        self.mlp = MixtureOfExperts(layer, MLP(replace(layer, intermediate_size=shared_size)) if shared_size else None)
        self.residual_multiplier = layer.residual_multiplier

    def forward(
        self, x: Tensor, rotation: Rotation, attention: Attention, given: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        x = x + times(self.self_attn(self.input_layernorm(x), rotation, attention), self.residual_multiplier)
        output, chosen = self.mlp(self.post_attention_layernorm(x), given)
        return x + times(output, self.residual_multiplier), chosen


def _new_layer(layer: LayerSpec) -> nn.Module:
    if layer.experts:
        return ExpertsLayer(layer)
    return DecoderLayer(layer) if layer.norms == "before" else PostNormLayer(layer)


class Decoder(nn.Module):
    def __init__(self, model_config: Architecture) -> None:
        super().__init__()
        self.model_config = model_config
        self.embed_tokens = nn.Embedding(model_config.vocab_size, model_config.hidden_size)
        self.layers = nn.ModuleList(map(_new_layer, model_config.layers))
        self.norm = norm(model_config.layers[-1], model_config.hidden_size)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Attention | Sequence[Mixing],
        routing: Routing | None = None,
    ) -> Tensor:
        """Return hidden states [T, D] for tokens [T] at positions [T]. Layers share an attention or have one each.

        On a GPU, a small batch's decode step goes through `small_batch.py` in place of this.
        """
        x, specs, routing = self.embed(tokens), self.model_config.layers, routing or Routing()
        for layer, spec, inputs in zip(self.layers, specs, self.mixer_inputs(positions, attention), strict=True):
            x = routing.run(layer, x, *inputs) if spec.experts else layer(x, *inputs)
        return self.norm(x)

    def embed(self, tokens: Tensor) -> Tensor:
        return times(self.embed_tokens(tokens), self.model_config.embedding_multiplier)

    def mixer_inputs(self, positions: Tensor, attention: Attention | Sequence[Mixing]) -> list[tuple[Any, Any]]:
        """Return each layer's rotation, and its attention within any window."""
        mixers = [layer.mixer for layer in self.model_config.layers]
        attentions = attention if isinstance(attention, Sequence) else [attention] * len(mixers)
        rotations = {rope: rope and rope.rotation(positions) for rope in dict.fromkeys(x.rope for x in mixers)}
        return [(rotations[x.rope], within(x.sliding_window, own)) for x, own in zip(mixers, attentions, strict=True)]


class LanguageModel(nn.Module):
    """The decoder under a head that predicts tokens. A tied model has no `lm_head` that could come untied."""

    def __init__(self, model_config: Architecture) -> None:
        super().__init__()
        self.model = Decoder(model_config)
        self.token_logprobs = token_logprobs  # a learner may have `kept_head`'s in its place
        self.lm_head = None
        if not model_config.tie_word_embeddings:
            self.lm_head = nn.Linear(model_config.hidden_size, model_config.vocab_size, bias=False)

    @property
    def head_weight(self) -> Tensor:
        return (self.lm_head or self.model.embed_tokens).weight

    def head_input(self, hidden: Tensor) -> Tensor:
        """Return what `head_weight` turns into logits. Any factor on those is applied here, where it costs less."""
        return times(hidden, 1 / self.model.model_config.logits_divisor)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Attention | Sequence[Mixing],
        index: Tensor,
        targets: Tensor,
        softmax: Softmax,
        routing: Routing | None = None,
    ) -> tuple[Tensor, ...]:
        """Return the log-probabilities [N] that targets [N] follow the tokens at index [N], and maybe entropies."""
        hidden = self.model(tokens, positions, attention, routing)
        return self.token_logprobs(self.head_input(hidden.index_select(0, index)), self.head_weight, targets, softmax)


class ScalarModel(nn.Module):
    """The decoder under a head that gives one number: a reward model's score, or a critic's value."""

    def __init__(self, model_config: Architecture) -> None:
        super().__init__()
        self.model = Decoder(model_config)
        self.score = nn.Linear(model_config.hidden_size, 1, bias=model_config.score_bias)

    def forward(
        self, tokens: Tensor, positions: Tensor, attention: Attention | Sequence[Mixing], index: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the numbers [N] of the tokens at index [N], in fp32."""
        hidden = self.model(tokens, positions, attention)
        numbers = hidden.index_select(0, index).float() @ self.score.weight[0].float()
        return (numbers if self.score.bias is None else numbers + self.score.bias.float(),)


def new_scalar_head(hidden_size: int, seed: int) -> Tensor:
    """Return small weights [1, D], so that outputs start near 0. From exactly 0, the decoder could hardly move them."""
    return torch.randn(1, hidden_size, generator=torch.Generator().manual_seed(seed % 2**64)) / (hidden_size + 1)


def on_meta(model_config: Architecture) -> LanguageModel | ScalarModel:
    """Return a model that has shapes and no memory."""
    with torch.device("meta"):
        model = (ScalarModel if model_config.scalar else LanguageModel)(model_config)
        if model_config.lora:
            add_adapters(model, model_config.lora)
    return model


def layer_matrices(model: LanguageModel | ScalarModel) -> dict[str, Tensor]:
    """Return the weights of the layers' linear maps, without any adapters or routers."""
    modules = model.model.layers.named_modules(prefix="model.layers")
    return {f"{name}.weight": x.weight for name, x in modules if isinstance(x, nn.Linear) and not is_adapter(name)}


def set_parameters(model: nn.Module, parameters: Mapping[str, nn.Parameter | None]) -> None:
    """Make the model use these very parameters, by name."""
    for name, parameter in parameters.items():
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, parameter)


def concatenate(parameters: Sequence[Tensor]) -> Tensor:
    """Return the parameters as one, of which they become views. So they do in any other model that shares them."""
    if len(parameters) == 1:
        return parameters[0]
    whole = torch.cat([parameter.detach() for parameter in parameters])
    for parameter, part in zip(parameters, whole.split(list(map(len, parameters))), strict=True):
        parameter.data = part
    return nn.Parameter(whole, requires_grad=False)  # torch.compile holds a parameter's shape fixed
