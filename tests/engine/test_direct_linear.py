"""`DirectLinear` is held against `nn.Linear`, also in uses that only a fork would make of it."""

import copy

import torch
from torch import nn

from minirl.engine.direct_linear import DirectLinear


def test_a_layer_that_is_used_twice_in_each_of_two_forward_passes_sums_the_plain_gradient(device):
    torch.manual_seed(0)
    plain = nn.Linear(8, 8, device=device)
    direct = copy.deepcopy(plain)
    direct.__class__, direct.gradient_sum = DirectLinear, torch.ones_like(plain.weight)
    inputs = torch.randn(2, 3, 5, 8, device=device)

    def input_gradient(linear):
        def twice(x):
            return linear(linear(x).tanh())

        run = torch.compile(twice, fullgraph=True) if inputs.is_cuda and linear is direct else twice
        x = inputs.clone().requires_grad_()
        (run(x[0].clone()) * run(x[1].clone())).sum().backward()
        return x.grad

    torch.testing.assert_close(input_gradient(direct), input_gradient(plain))
    torch.testing.assert_close(direct.gradient_sum, 1 + plain.weight.grad)
    torch.testing.assert_close(direct.bias.grad, plain.bias.grad)
    assert direct.weight.grad is None
