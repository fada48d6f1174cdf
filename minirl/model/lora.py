"""LoRA (Hu et al., 2021): the base model is frozen, and a linear layer learns a product of two thin matrices.

It is applied to a model from outside, and its parameters have PEFT's names. `adapter.py` reads PEFT's files.
"""

import contextlib
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from minirl.model.head import linear_fp32


@dataclass(frozen=True)
class LoraSpec:
    rank: int
    alpha: float
    targets: tuple[str, ...]
    """The linear layers that have an adapter in each block, by the last part of their names."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class LoraLinear(nn.Linear):
    """This computes x W^T + scale x A^T B^T. The adapter is never merged, since 16 bits would round its start away."""

    def __init__(self, base: nn.Linear, spec: LoraSpec) -> None:
        super().__init__(base.in_features, base.out_features, bias=base.bias is not None)
        self.requires_grad_(False)
        self.lora_A = nn.Linear(base.in_features, spec.rank, bias=False)
        self.lora_B = nn.Linear(spec.rank, base.out_features, bias=False)
        self.scale = spec.scale

    def forward(self, x: Tensor) -> Tensor:
        # The sum is made in fp32. Added to a product that is already rounded, a small adapter's would be lost.
        y = linear_fp32(x, self.weight) + self.scale * self.lora_B(self.lora_A(x))
        return (y if self.bias is None else y + self.bias).to(x.dtype)


def adaptable_linears(model: nn.Module) -> dict[str, nn.Linear]:
    """Return the layers' plain linear maps, which leaves out routed experts and routers."""
    modules = model.get_submodule("model.layers").named_modules(prefix="model.layers")
    return {name: module for name, module in modules if type(module) is nn.Linear}


def add_adapters(model: nn.Module, spec: LoraSpec) -> None:
    """Freeze all of a model but a scalar head, and give its targets adapters. It has to be on the meta device."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.startswith("score."))
    for name, module in adaptable_linears(model).items():
        if name.rpartition(".")[2] in spec.targets:
            model.set_submodule(name, LoraLinear(module, spec))
    # The first layer's input then has a gradient as the others' do, so all share one compiled graph, and FSDP2's hooks.
    model.get_submodule("model.embed_tokens").register_forward_hook(_with_gradient)


def _with_gradient(embedding: nn.Module, tokens: object, hidden: Tensor) -> Tensor:
    return hidden.requires_grad_(torch.is_grad_enabled())


def is_adapter(name: str) -> bool:
    """Return whether the parameter of this name is an adapter's A or B."""
    return ".lora_" in name


def new_adapter_weight(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Return PEFT's start, which changes nothing: B is 0, and A is uniform within 1 / sqrt(its input's size)."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    bound = 1 / math.sqrt(shape[1])
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


@contextlib.contextmanager
def swapped(model: nn.Module, modules: Mapping[str, nn.Module]) -> Iterator[None]:
    """Inside, the model has these modules in place of its own of the same names."""
    own = {name: model.get_submodule(name) for name in modules}
    try:
        for name, module in modules.items():
            model.set_submodule(name, module)
        yield
    finally:
        for name, module in own.items():
            model.set_submodule(name, module)
