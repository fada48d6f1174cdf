"""The small parts of a layer in which families differ. For Llama's, each function here gives torch's own module."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minirl.model.architecture import AttentionSpec, LayerSpec


def norm(layer: LayerSpec, size: int) -> nn.RMSNorm:
    return (_OnePlusRMSNorm if layer.norm_adds_one else nn.RMSNorm)(size, layer.rms_norm_eps)


def qk_norm(layer: LayerSpec, spec: AttentionSpec, projection_size: int) -> nn.Module:
    """Return the norm for q or k [T, H, d]."""
    if spec.qk_norm == "projection":
        return _ProjectionRMSNorm(projection_size, layer.rms_norm_eps)
    return norm(layer, spec.head_dim) if spec.qk_norm else nn.Identity()


def activation(layer: LayerSpec) -> nn.Module:
    return nn.SiLU() if layer.activation == "silu" else nn.GELU(approximate="tanh")


def times(x: Tensor, multiplier: float) -> Tensor:
    """Multiply, at no cost to the families whose multipliers are 1."""
    return x if multiplier == 1 else x * multiplier


class _OnePlusRMSNorm(nn.RMSNorm):
    """This is Gemma's. It works in fp32, since 16 bits could not hold 1 + w."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, 1 + self.weight.float(), self.eps).to(x.dtype)


class _ProjectionRMSNorm(nn.RMSNorm):
    """This is OLMo's, which takes all the heads of [T, H, d] together."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(1)).view_as(x)


class OneMatrixMLP(nn.Module):
    """Granite 4 has the gate and the up projection as one linear layer, and its adapters are of that.

    This MLP applies the residual multiplier itself, and early. In granite-4.0-350m, the gated product would otherwise
    pass fp16's largest number.
    """

    def __init__(self, layer: LayerSpec) -> None:
        super().__init__()
        self.input_linear = nn.Linear(layer.hidden_size, 2 * layer.intermediate_size, bias=False)
        self.output_linear = nn.Linear(layer.intermediate_size, layer.hidden_size, bias=False)
        self.act_fn = activation(layer)
        self.multiplier = layer.residual_multiplier

    def forward(self, x: Tensor) -> Tensor:
        return self.output_linear(self.activate(self.input_linear(x)))

    def activate(self, gate_and_up: Tensor) -> Tensor:
        gate, up = torch.chunk(gate_and_up, 2, dim=-1)
        return self.act_fn(gate) * times(up, self.multiplier)
