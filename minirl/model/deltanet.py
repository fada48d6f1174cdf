"""Gated DeltaNet (Yang et al., 2025), the linear attention of Qwen3.5. It keeps a state of fixed size in place of keys.

Only its convolution and its delta rule look at other tokens. As attention is, those two are passed in, as a
`Recurrence`, so that training, prefill and decoding share this forward pass.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minirl.model.architecture import DeltaNetSpec, LayerSpec
from minirl.model.recurrence import Recurrence


class GatedDeltaNet(nn.Module):
    def __init__(self, layer: LayerSpec, spec: DeltaNetSpec) -> None:
        super().__init__()
        self.in_proj_qkv = nn.Linear(layer.hidden_size, spec.qkv_size, bias=False)
        self.in_proj_z = nn.Linear(layer.hidden_size, spec.value_size, bias=False)
        self.in_proj_b = nn.Linear(layer.hidden_size, spec.num_value_heads, bias=False)
        self.in_proj_a = nn.Linear(layer.hidden_size, spec.num_value_heads, bias=False)
        self.out_proj = nn.Linear(spec.value_size, layer.hidden_size, bias=False)
        self.conv1d = nn.Conv1d(spec.qkv_size, spec.qkv_size, spec.conv_size, groups=spec.qkv_size, bias=False)
        self.dt_bias = nn.Parameter(torch.empty(spec.num_value_heads))
        self.A_log = nn.Parameter(torch.empty(spec.num_value_heads))
        self.norm = nn.RMSNorm(spec.value_dim, layer.rms_norm_eps)
        self._key_shape = torch.Size(
            [spec.num_key_heads, spec.key_dim]
        )  # the compiler holds a Size fixed, and not an int

    def forward(self, x: Tensor, rotation: None, recurrence: Recurrence) -> Tensor:
        projections = self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)
        return self.out_proj(self.attend(*projections, rotation, recurrence))

    def attend(self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, rotation: None, recurrence: Recurrence) -> Tensor:
        """Return [T, H * d] for the four projections. The state is all that it knows of positions."""
        key_size, value_shape = self._key_shape.numel(), (len(self.A_log), len(self.norm.weight))
        q, k, v = F.silu(recurrence.convolve(qkv, self.conv1d.weight[:, 0])).tensor_split([key_size, 2 * key_size], -1)
        q, k = (_unit_length(x.unflatten(-1, self._key_shape)) for x in (q, k))
        q, k, v = (x.to(qkv.dtype) for x in (q * q.shape[-1] ** -0.5, k, v.unflatten(-1, value_shape)))
        log_decay = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        output = recurrence.delta_rule(q, k, v, log_decay, b.float().sigmoid())
        return (self.norm(output) * F.silu(z.unflatten(-1, value_shape))).flatten(1)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + 1e-6)
