"""Rotary position embeddings (Su et al., 2021), and the three common ways to scale them to longer contexts.

Each scaling divides the slow frequencies by `factor`, keeps the fast ones and blends those between.
The frequencies are computed on demand, so a model built on the meta device has no table to forget.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minirl.utils.private_torch import mark_static

Rotation = tuple[Tensor, Tensor]  # (cos, cos) and (-sin, sin), each [T, 1, d], in fp32


@dataclass(frozen=True)
class Rope:
    head_dim: int
    theta: float
    rope_type: str = "default"
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    slow_turns: float = 0.0
    """A frequency that turns less often than this over the original context is scaled in full."""
    fast_turns: float = 0.0
    """A frequency that turns more often than this is kept."""
    truncate: bool = True
    attention_factor: float = 1.0

    @classmethod
    def none(cls, head_dim: int) -> "Rope":
        """Return one that turns nothing, for a layer that has no RoPE."""
        return cls(head_dim, 1.0, "linear", factor=math.inf)

    @classmethod
    def from_config(cls, config: dict[str, Any], head_dim: int) -> "Rope":
        """Read `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
        given = _parameters(config)
        if _is_by_layer_type(given):
            raise ValueError("rope_parameters for each kind of layer are not supported")
        theta = _theta(config)
        rope_type = given.get("rope_type", given.get("type", "default"))
        context = config["max_position_embeddings"]
        name = "original_max_position_embeddings"
        original = config.get(name) or given.get(name, context)

        if rope_type == "default":
            return cls(head_dim, theta)
        if rope_type == "linear":
            return cls(head_dim, theta, rope_type, given["factor"])
        if rope_type == "llama3":
            turns = given["low_freq_factor"], given["high_freq_factor"]
            return cls(head_dim, theta, rope_type, given["factor"], original, *turns)
        if rope_type == "yarn":
            factor = given.get("factor", context / original)
            growth = 0.1 * math.log(max(factor, 1))
            mscale = 1 + growth
            if given.get("mscale") and given.get("mscale_all_dim"):
                mscale = (1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"])
            turns = given.get("beta_slow") or 1, given.get("beta_fast") or 32
            truncate = given.get("truncate", True)
            attention_factor = given.get("attention_factor", mscale)
            return cls(head_dim, theta, rope_type, factor, original, *turns, truncate, attention_factor)
        raise ValueError(f"rope_type {rope_type!r} is not supported. These are: default, linear, llama3, yarn")

    def rotation(self, positions: Tensor) -> Rotation:
        angles = positions[:, None, None] * _frequencies(self, positions.device)
        cos, sin = angles.cos(), angles.sin()
        if self.attention_factor != 1:
            cos, sin = cos * self.attention_factor, sin * self.attention_factor
        for table in (cos, sin):  # a compiled kernel that has to divide by an unknown head_dim is eight times slower
            mark_static(table, 2)
        return cos, sin


def rotary_share(config: dict[str, Any]) -> float:
    """Return the share of a head's channels that RoPE turns. They are the first."""
    return _parameters(config).get("partial_rotary_factor", config.get("partial_rotary_factor") or 1)


def older_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Return `rope_parameters` as transformers 4 spells them. It would ignore that key, and take its own theta."""
    if not config.get("rope_parameters"):
        return {}
    if _is_by_layer_type(config["rope_parameters"]):
        local_theta = config["rope_parameters"].get("sliding_attention", {}).get("rope_theta")
        full = older_rope_keys(config | {"rope_parameters": config["rope_parameters"].get("full_attention")})
        return full | ({"rope_local_base_freq": local_theta} if local_theta else {})
    scaling = {key: value for key, value in _parameters(config).items() if key != "rope_theta"}
    is_scaled = scaling.get("rope_type", scaling.get("type", "default")) != "default"
    return {"rope_theta": _theta(config)} | ({"rope_scaling": scaling} if is_scaled else {})


def rope_keys_for(config: dict[str, Any], slides: bool, local_theta_key: str) -> dict[str, Any]:
    """Return a config with only one layer's RoPE, where layers with a window have their own.

    In the older spelling, those are not scaled, and have their theta under `local_theta_key`.
    """
    stated = config.get("rope_parameters") or {}
    if _is_by_layer_type(stated):
        own = stated.get("sliding_attention" if slides else "full_attention") or {}
    else:
        own = {key: value for key, value in stated.items() if not slides or key == local_theta_key}
    scaling = {} if slides else config.get("rope_scaling") or {}
    theta = config[local_theta_key if slides else "rope_theta"]
    return config | {"rope_parameters": own | scaling, "rope_scaling": None, "rope_theta": theta}


def _is_by_layer_type(parameters: dict[str, Any]) -> bool:
    return any(isinstance(value, dict) for value in parameters.values())


def _parameters(config: dict[str, Any]) -> dict[str, Any]:
    stated = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    return {key: value for key, value in stated.items() if value is not None}


def _theta(config: dict[str, Any]) -> float:
    return float(_parameters(config).get("rope_theta", config.get("rope_theta", 10000.0)))


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair of channels (i, i + d / 2) of x [T, H, d]."""
    cos, sin = rotation
    first, second = x.chunk(2, dim=-1)
    return (x * cos + torch.cat([second, first], dim=-1) * sin).to(x.dtype)


def rotate_first(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn as many of the first channels as the rotation has, and leave the others."""
    turned = rotation[0].shape[-1]
    return torch.cat([rotate(x[..., :turned], rotation), x[..., turned:]], dim=-1)


@functools.cache
def _frequencies(rope: Rope, device: torch.device) -> Tensor:
    """Return each channel's frequency [d], which is negated for the first channel of a pair."""
    head_dim, context = rope.head_dim, rope.original_max_position_embeddings
    pairs = torch.arange(head_dim // 2, dtype=torch.float32, device="cpu")
    frequencies = 1 / rope.theta ** (2 * pairs / head_dim)
    scaled_share = torch.ones_like(pairs)
    if rope.rope_type == "llama3":  # blends by the number of turns
        turns = frequencies * context / (2 * math.pi)
        scaled_share = (rope.fast_turns - turns) / (rope.fast_turns - rope.slow_turns)
    elif rope.rope_type == "yarn":  # blends by the pair's index (Peng et al., 2023)
        first, last = (
            head_dim / 2 * math.log(context / (2 * math.pi * count), rope.theta)
            for count in (rope.fast_turns, rope.slow_turns)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        scaled_share = (pairs - first) / (last - first or 1e-3)
    frequencies = frequencies.lerp(frequencies / rope.factor, scaled_share.clamp(0, 1))
    return torch.cat([-frequencies, frequencies]).to(device)
