"""A mixture of experts: a router picks `top_k` of many small MLPs for each token, and their outputs are weighted.

All experts' matrices of one kind lie one below the other, as a single matrix. So FSDP2, Adam and the 8-bit sampler
treat them as any other weight, and an expert that gets no token has rows of zeros in a gradient that always exists.
"""

import torch
from torch import Tensor, nn

from minirl.model.architecture import LayerSpec
from minirl.model.expert_product import Assignment, assign, expert_product
from minirl.model.head import linear_fp32
from minirl.model.variants import activation
from minirl.routes import follow
from minirl.utils.private_torch import mark_static


class MixtureOfExperts(nn.Module):
    def __init__(self, layer: LayerSpec, shared_expert: nn.Module | None) -> None:
        super().__init__()
        assert layer.experts
        self.gate = Router(layer.hidden_size, layer.experts.count, layer.experts.top_k, layer.experts.normalises)
        self.experts = Experts(layer, layer.experts.count)
        self.shared_expert = shared_expert
        self.shared_expert_gate = _Gate(layer.hidden_size) if shared_expert else None

    def forward(self, x: Tensor, given: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the output [T, D], and the router's own choice [T, top_k]. Any `given` experts are used instead."""
        experts, weights, chosen = self.gate(x, given)
        output = self.experts(x, assign(experts, len(self.gate.weight)), weights)
        if self.shared_expert and self.shared_expert_gate:
            output = output + self.shared_expert_gate(x) * self.shared_expert(x)
        return output, chosen


class _Gate(nn.Module):
    """This gives each token a number between 0 and 1. As a router is, it is neither adapted nor quantised."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1, hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.weight.T).sigmoid()


class Router(nn.Module):
    def __init__(self, hidden_size: int, num_experts: int, top_k: int, normalises: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size))
        self.top_k, self.normalises = top_k, normalises

    def forward(self, x: Tensor, given: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the experts to use, their weights, and its own choice. The weights are what it learns through."""
        logits = linear_fp32(x, self.weight)  # in 16 bits, many experts would tie
        chosen = self.choose(logits.detach())
        mark_static(chosen, 1)  # under FSDP2 the compiler would take `top_k` for a variable
        experts = chosen if given is None else follow(given, chosen)
        if self.normalises:
            weights = logits.gather(-1, experts).softmax(dim=-1)
        else:
            weights = logits.softmax(dim=-1).gather(-1, experts)
        return experts, weights, chosen.to(torch.int16)

    def choose(self, logits: Tensor) -> Tensor:
        return logits.topk(self.top_k, dim=-1).indices


class Experts(nn.Module):
    def __init__(self, layer: LayerSpec, count: int) -> None:
        super().__init__()
        self.gate_up_proj = ExpertLinear(layer.hidden_size, count * 2 * layer.intermediate_size, bias=False)
        self.down_proj = ExpertLinear(layer.intermediate_size, count * layer.hidden_size, bias=False)
        self.act_fn = activation(layer)

    def forward(self, x: Tensor, assignment: Assignment, weights: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x, assignment).chunk(2, dim=-1)
        # Weighted here, the experts' outputs are a plain sum, and the backward pass needs none of them.
        return self.down_proj((self.act_fn(gate) * up * weights[..., None]).to(x.dtype), assignment)


class ExpertLinear(nn.Linear):
    """A linear map for each expert. It takes tokens [T, K] to [T, top_k, N], or [T, top_k, K] to their sums [T, N]."""

    def forward(self, x: Tensor, assignment: Assignment) -> Tensor:  # type: ignore[override]
        return expert_product(x, self.weight, None, *assignment, transposed=False)
