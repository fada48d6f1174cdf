"""With LoRA, one frozen base can serve the policy, the critic, the reference and the sampler."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from minirl.algorithms import Role
from minirl.engine.sharded import ShardedModel, forward
from minirl.episode import MicroBatch, Sequences
from minirl.model.architecture import Architecture
from minirl.model.head import Softmax
from minirl.model.lora import is_adapter, swapped
from minirl.model.start import Start
from minirl.model.transformer import on_meta
from minirl.utils.phases import phase


def load_whole_base(
    model_config: Architecture, start: Start, dtype: torch.dtype, device: torch.device
) -> dict[str, nn.Parameter]:
    """Return a LoRA model's frozen parameters, whole on this rank."""
    frozen = {name: weight for name, weight in on_meta(model_config).named_parameters() if not weight.requires_grad}
    base = {}
    with phase("loading", total=len(frozen)) as loading:
        for name, weight in frozen.items():
            base[name] = nn.Parameter(torch.empty_like(weight, dtype=dtype, device=device), requires_grad=False)
            start.fill(base[name], name, weight.shape)
            loading.tick()
    return base


class StartingPolicy:
    """The reference of a LoRA run. It is the policy's own model, run with a frozen copy of its first adapters.

    New adapters have B = 0, and then this is the base. They are run even so, which takes the policy's compiled code
    and rounds as that does.
    """

    role: Role = "reference"

    def __init__(self, policy: ShardedModel, start: Start, softmax: Softmax) -> None:
        self._policy, self._softmax, self.ranks = policy, softmax, policy.ranks
        self._adapters: dict[str, nn.Module] = {}
        template = on_meta(policy.model_config)
        for name in filter(is_adapter, policy.trainable_parameters()):
            linear = template.get_submodule(name.removesuffix(".weight"))
            weight = linear.to(policy.config.dtype).to_empty(device=self.ranks.device).get_parameter("weight")
            start.fill(weight.detach(), name, weight.shape)
            self._adapters[name.removesuffix(".weight")] = linear

    def micro_batches(self, sequences: Sequences, rows: Sequence[int]) -> Iterator[MicroBatch]:
        return self._policy.micro_batches(sequences, rows, may_replay=False)

    def run(self, batch: MicroBatch) -> tuple[Tensor, ...]:
        with swapped(self._policy.module, self._adapters):
            outputs, flops = forward(self._policy.module, batch, self._softmax)
        self._policy.counts["flops"] += flops
        return outputs
