"""One decode step of the gated delta rule as a Triton kernel. `step` in `delta_rule.py` is its plain twin.

A decode step's time goes to reading and writing the states. This does each once, in place in the cache.
"""

import triton
import triton.language as tl
from torch import Tensor

_TILE_VALUES = 32


def step_in_place(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, seats: Tensor
) -> None:
    """Advance `states[seats]`, and set out [B, H, value_dim]. All tensors are contiguous."""
    (rows, heads, value_dim), (_, key_heads, key_dim) = v.shape, k.shape
    sizes = heads, heads // key_heads, key_dim, triton.next_power_of_2(key_dim), value_dim, _TILE_VALUES
    _step[triton.cdiv(value_dim, _TILE_VALUES), heads, rows](out, q, k, v, log_decay, beta, states, seats, *sizes)


@triton.jit
def _step(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    states: tl.tensor,
    seats: tl.tensor,
    heads: tl.constexpr,
    heads_per_key: tl.constexpr,
    key_dim: tl.constexpr,
    padded_key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    tile_values: tl.constexpr,
) -> None:
    head = tl.program_id(2) * heads + tl.program_id(1)  # counted over all rows
    key_channel = tl.arange(0, padded_key_dim)
    value_channel = tl.program_id(0) * tile_values + tl.arange(0, tile_values)
    is_key, is_value = key_channel < key_dim, value_channel < value_dim
    keys, values = head // heads_per_key * key_dim + key_channel, head * value_dim + value_channel
    own_state = states + (tl.load(seats + tl.program_id(2)) * heads + tl.program_id(1)) * key_dim * value_dim
    places = own_state + (key_channel[:, None] * value_dim + value_channel[None, :])
    mask = is_key[:, None] & is_value[None, :]

    # These are loaded as vectors. As columns they would lead Triton to move the whole state through shared memory.
    key = tl.load(k + keys, mask=is_key, other=0.0).to(tl.float32)
    query = tl.load(q + keys, mask=is_key, other=0.0).to(tl.float32)
    value = tl.load(v + values, mask=is_value, other=0.0).to(tl.float32)
    state = tl.load(places, mask=mask, other=0.0) * tl.exp(tl.load(log_decay + head))
    correction = tl.load(beta + head) * (value - tl.sum(state * key[:, None], axis=0))
    state += key[:, None] * correction[None, :]
    tl.store(places, state, mask=mask)
    tl.store(out + values, tl.sum(state * query[:, None], axis=0), mask=is_value)
