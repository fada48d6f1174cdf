"""A rank that is alone has nothing to reduce, so its gradients go straight into those of its master weights.

FSDP2 would add them up in a second whole gradient in fp32, and copy that at the end.
"""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from minirl.utils.private_torch import local


def accumulate_directly(model: nn.Module, units: list[nn.Module], masters: Mapping[str, nn.Parameter]) -> None:
    """Give each gathered weight a hook that takes its gradient away, before FSDP2 looks for it.

    FSDP2 makes those weights in a unit's first gather, and keeps them from then on.
    """
    prefixes, waiting = {module: name for name, module in model.named_modules()}, dict(masters)

    def install(unit: nn.Module, _: object) -> None:
        if not torch.is_grad_enabled():  # a reference may be running here, with adapters of its own
            return
        for name, weight in unit.named_parameters(prefix=prefixes[unit]):
            if name in waiting and not isinstance(weight, DTensor):
                weight.register_post_accumulate_grad_hook(functools.partial(_move_gradient, waiting.pop(name)))
        handles[unit].remove()

    handles = {unit: unit.register_forward_pre_hook(install) for unit in units}


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    assert master.grad is not None and weight.grad is not None
    local(master.grad).add_(weight.grad)
    weight.grad = None
