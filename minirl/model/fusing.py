"""Transforms the sampler's copy of a model for inference. `DecoderLayer` in `transformer.py` is the plain twin.

Projections of one input become one matrix product, and the residual stream is added to in place. Parameters keep their
names and become views of the fused ones, so the fused model loads the same weights. In 8 bits, a matrix has
`codes` and `scales` in place of its `weight`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minirl.model.attention import Attention
from minirl.model.expert_product import Assignment, expert_product
from minirl.model.fused_adapters import FusedAdapters
from minirl.model.int8 import Int8Matrix
from minirl.model.lora import LoraLinear
from minirl.model.rope import Rotation
from minirl.model.transformer import Decoder, DecoderLayer, ExpertsLayer, PostNormLayer, concatenate
from minirl.model.variants import times


def fuse_layers(decoder: Decoder, int8: bool = False) -> None:
    """Fuse each layer. With `int8`, it gets empty 8-bit matrices, and its old ones may be on the meta device."""
    fused_classes = {DecoderLayer: FusedLayer, PostNormLayer: FusedPostNormLayer, ExpertsLayer: FusedExpertsLayer}
    for number, layer in enumerate(decoder.layers):
        decoder.layers[number] = fused_classes[type(layer)](layer, int8)


class _LayerWithFusedMixer(nn.Module):
    """This takes over all of a layer's modules, and fuses those of its token mixer."""

    def __init__(self, layer: DecoderLayer | PostNormLayer | ExpertsLayer, int8: bool) -> None:
        super().__init__()
        self.input_layernorm = layer.input_layernorm
        self.self_attn: Any = layer.self_attn
        self.post_attention_layernorm = layer.post_attention_layernorm
        self.mlp: Any = layer.mlp
        self._multiplier = 1.0 if isinstance(layer, PostNormLayer) else layer.residual_multiplier
        self._int8 = int8
        self.mixer_in, self.mixer_out = self._fused(self.self_attn)

    def _fused(self, module: nn.Module) -> "tuple[_Projection, _Projection]":
        """Return a module's projections of its input as one, and that of its output, which it has to define last."""
        *of_input, of_output = (child for child in module.children() if isinstance(child, nn.Linear))
        return self._projection(of_input), self._projection([of_output])

    def _projection(self, linears: Sequence[nn.Linear]) -> "_Projection":
        device = self.post_attention_layernorm.weight.device
        return _Projection(linears, Int8Matrix(linears, device) if self._int8 else Matrix(linears))

    def mix(self, projected: Tensor, rotation: Rotation, attention: Attention) -> Tensor:
        """Run the token mixer from the output of `mixer_in` to the input of `mixer_out`."""
        return self.self_attn.attend(*self.mixer_in.split(projected), rotation, attention)

    def _add_attention(self, x: Tensor, rotation: Rotation, attention: Attention) -> Tensor:
        mixed = self.mix(self.mixer_in.project(self.input_layernorm(x)), rotation, attention)
        return self.mixer_out.add_to(x, mixed, self._multiplier)


class FusedLayer(_LayerWithFusedMixer):
    def __init__(self, layer: DecoderLayer | PostNormLayer, int8: bool) -> None:
        super().__init__(layer, int8)
        self.gate_up, self.down = self._fused(self.mlp)
        self._mlp_multiplier = 1.0 if isinstance(layer, PostNormLayer) else layer.mlp_multiplier

    def forward(self, x: Tensor, rotation: Rotation, attention: Attention) -> Tensor:
        x = self._add_attention(x, rotation, attention)
        gate_up = self.gate_up(self.post_attention_layernorm(x))
        return self.down.add_to(x, self.mlp.activate(*gate_up), self._mlp_multiplier)


class FusedPostNormLayer(FusedLayer):
    """A norm lies between each product and the residual stream, so only the projections are fused."""

    def __init__(self, layer: PostNormLayer, int8: bool) -> None:
        super().__init__(layer, int8)
        self.pre_feedforward_layernorm = layer.pre_feedforward_layernorm
        self.post_feedforward_layernorm = layer.post_feedforward_layernorm

    def forward(self, x: Tensor, rotation: Rotation, attention: Attention) -> Tensor:
        q, k, v = self.mixer_in(self.input_layernorm(x))
        [attended] = self.mixer_out(self.self_attn.attend(q, k, v, rotation, attention))
        x = x + self.post_attention_layernorm(attended)
        [output] = self.down(self.mlp.activate(*self.gate_up(self.pre_feedforward_layernorm(x))))
        return x + self.post_feedforward_layernorm(output)


class FusedExpertsLayer(_LayerWithFusedMixer):
    def __init__(self, layer: ExpertsLayer, int8: bool) -> None:
        super().__init__(layer, int8)
        if shared := layer.mlp.shared_expert:
            layer.mlp.shared_expert = _FusedMLP(shared, *self._fused(shared))
        if int8:
            experts, device = self.mlp.experts, self.mlp.gate.weight.device
            experts.gate_up_proj = _Int8ExpertLinear(Int8Matrix([experts.gate_up_proj], device))
            experts.down_proj = _Int8ExpertLinear(Int8Matrix([experts.down_proj], device))

    def forward(
        self, x: Tensor, rotation: Rotation, attention: Attention, given: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        x = self._add_attention(x, rotation, attention)
        output, chosen = self.mlp(self.post_attention_layernorm(x), given)
        return x + times(output, self._multiplier), chosen


class _FusedMLP(nn.Module):
    def __init__(self, mlp: nn.Module, gate_up: "_Projection", down: "_Projection") -> None:
        super().__init__()
        for name, child in mlp.named_children():
            self.add_module(name, child)
        self.act_fn: nn.Module
        self._gate_up, self._down = gate_up, down

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self._gate_up(x)
        [output] = self._down(self.act_fn(gate) * up)
        return output


class _Int8ExpertLinear(nn.Module):
    def __init__(self, matrix: Int8Matrix) -> None:
        super().__init__()
        self.codes, self.scales = matrix.tensors

    def forward(self, x: Tensor, assignment: Assignment) -> Tensor:
        return expert_product(x, self.codes, self.scales, *assignment, transposed=False)


class Matrix:
    """The weights of some linear layers, one below the other."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        self._weight = concatenate([linear.weight for linear in linears])

    @property
    def tensors(self) -> list[Tensor]:
        return [self._weight]

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self._weight, bias)

    def add_product(self, total: Tensor, x: Tensor) -> None:
        _add_product(total, x, self._weight)


class _Projection:
    """Runs several linear layers of one input as one, with any adapters that they have."""

    def __init__(self, linears: Sequence[nn.Linear], matrix: Matrix | Int8Matrix) -> None:
        self._linears, self._matrix = linears, matrix
        self.bias = None if linears[0].bias is None else concatenate([linear.bias for linear in linears])
        self._adapters = FusedAdapters(linears) if any(isinstance(x, LoraLinear) for x in linears) else None

    @property
    def weight(self) -> Tensor:
        """The one matrix, unless it is in 8 bits."""
        [weight] = self._matrix.tensors
        return weight

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        return self.split(self.project(x))

    def split(self, projected: Tensor) -> Sequence[Tensor]:
        return projected.split([linear.out_features for linear in self._linears], dim=-1)

    def add_to(self, residual: Tensor, x: Tensor, multiplier: float) -> Tensor:
        if self.bias is not None or self._adapters is not None or multiplier != 1:
            return residual + times(self.project(x), multiplier)
        self._matrix.add_product(residual, x)
        return residual

    def project(self, x: Tensor) -> Tensor:
        if self._adapters is None:
            return self._matrix.linear(x, self.bias)
        y = self._adapters.add_to_product(x, self._matrix.tensors)
        return (y if self.bias is None else y + self.bias).to(x.dtype)


@torch.library.custom_op("minirl::add_product", mutates_args=("total",))
def _add_product(total: Tensor, x: Tensor, weight: Tensor) -> None:
    """This is an operator, because the compiler would copy `total` first. Those copies are 3% of a decode step."""
    total.addmm_(x, weight.T)
