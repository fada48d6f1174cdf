"""Gated DeltaNet (Yang et al., 2025), the linear attention of Qwen3.5. It keeps a state of fixed size in place of keys.

Only its convolution and its delta rule look at other tokens. As attention is, those two are passed in, as a
`Recurrence`, so that training, prefill and decoding share this forward pass.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minirl.model.architecture import DeltaNetSpec, LayerSpec
from minirl.model.recurrence import Recurrence
from minirl.utils.private_torch import mark_static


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
        self._key_shape = spec.num_key_heads, spec.key_dim

    def forward(self, x: Tensor, rotation: None, recurrence: Recurrence) -> Tensor:
        projections = self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)
        return self.out_proj(self.attend(*projections, rotation, recurrence))

    def attend(self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, rotation: None, recurrence: Recurrence) -> Tensor:
        """Return [T, H * d] for the four projections. The state is all that it knows of positions."""
        q, k, v = self._heads(F.silu(recurrence.convolve(qkv, self.conv1d.weight[:, 0])))
        q, k = _l2_normalise(q, q.shape[-1] ** -0.5), _l2_normalise(k, 1.0)
        log_decay = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        output = recurrence.delta_rule(q, k, v, log_decay, b.float().sigmoid())
        return (self.norm(output) * F.silu(self._value_heads(z))).flatten(1)

    def _heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        value_size = len(self.A_log) * len(self.norm.weight)
        qk, v = qkv.split([self.conv1d.weight.shape[0] - value_size, value_size], dim=-1)
        qk = qk.unflatten(-1, (2, *self._key_shape))
        for dim in (2, 3):  # under FSDP2 the compiler would take attributes for variables
            mark_static(qk, dim)
        q, k = qk.unbind(dim=1)
        return q, k, self._value_heads(v)

    def _value_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (len(self.A_log), len(self.norm.weight)))


def _l2_normalise(x: Tensor, scale: float) -> Tensor:
    """Return scale * x / |x| for each head, computed in fp32."""
    wide = x.float()
    return (wide * (scale * torch.rsqrt(wide.square().sum(dim=-1, keepdim=True) + 1e-6))).to(x.dtype)
