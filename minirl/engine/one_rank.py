"""A rank that is alone has nothing to reduce, so its gradients go straight into those of its master weights.

FSDP2 would add them up in a second whole gradient in fp32, and copy that at the end.
"""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from minirl.engine.direct_linear import make_direct
from minirl.utils.private_torch import local


class DirectGradients:
    """This gives each gathered weight a hook that takes its gradient away, before FSDP2 looks for it.

    FSDP2 makes those weights in a unit's first gather, and keeps them from then on.
    """

    def __init__(self, model: nn.Module, masters: Mapping[str, nn.Parameter], in_products: bool) -> None:
        """If `in_products`, the layers' matrices add their own gradients, as in `direct_linear.py`."""
        self._masters, self._unhooked = masters, set(masters)
        self._prefixes = {module: name for name, module in model.named_modules()}
        units: list[nn.Module] = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self._first_forward = {unit: unit.register_forward_pre_hook(self._hook_weights) for unit in units}
        self._moved: set[str] = set()
        self._linears = make_direct(model) if in_products else {}

    def start_pass(self) -> None:
        """Give each `DirectLinear` its master weight's gradient to add to. Those have just been made."""
        for name, linear in self._linears.items():
            gradient = self._masters[name].grad
            assert gradient is not None
            linear.gradient_sum = local(gradient)

    def finish_pass(self) -> None:
        """Make each `DirectLinear` let go of its gradient, and check that every other weight's hook has run."""
        for linear in self._linears.values():
            linear.gradient_sum = None
        # A later FSDP2 might replace the gathered weights, and with them their hooks.
        missing = self._masters.keys() - self._moved - self._linears.keys()
        self._moved.clear()
        assert not missing, f"No gradient reached {min(missing)}, with torch {torch.__version__}."

    def _hook_weights(self, unit: nn.Module, _: object) -> None:
        if not torch.is_grad_enabled():  # a reference may be running here, with adapters of its own
            return
        for name, weight in unit.named_parameters(prefix=self._prefixes[unit]):
            # The root also lists its layers, which may still be sharded.
            if name in self._unhooked and not isinstance(weight, DTensor):
                hook = functools.partial(_move_gradient, self._masters[name], name, self._moved)
                weight.register_post_accumulate_grad_hook(hook)
                self._unhooked.remove(name)
        self._first_forward[unit].remove()


def _move_gradient(master: Tensor, name: str, moved: set[str], weight: Tensor) -> None:
    """As a method, this would keep the model in memory for good: Python collects no cycle through such a hook."""
    assert master.grad is not None
    if weight.grad is not None:  # a `DirectLinear` has added its own
        local(master.grad).add_(weight.grad)
    weight.grad = None
    moved.add(name)
