"""The chunked head = the plain one."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minirl.model import head, kept_head
from minirl.model.head import Softmax, chunk_tokens, token_logprobs
from tests import tiny


@pytest.mark.parametrize("chunks", [0.01, 2.3])
@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("module", [head, kept_head], ids=["again", "kept"])
def test_chunked_equals_plain(device, chunks, with_entropy, module):
    torch.manual_seed(0)
    count, known = int(chunks * chunk_tokens(device.type, 512)), 500
    hidden, weight = (torch.randn(rows, 32).to(device, tiny.dtype_on(device)).requires_grad_() for rows in (count, 512))
    targets, upstream = (
        torch.randint(known, (count,), device=device),
        torch.randn(1 + with_entropy, count, device=device),
    )
    outputs = torch.stack(
        module.token_logprobs(hidden, weight, targets, Softmax(0.7, range(known), 512, device, with_entropy))
    )
    outputs.backward(upstream)

    exact_hidden, exact_weight = (x.detach().double().requires_grad_() for x in (hidden, weight))
    distribution = torch.distributions.Categorical(logits=exact_hidden @ exact_weight[:known].T / 0.7)
    expected = torch.stack([distribution.log_prob(targets), distribution.entropy()][: 1 + with_entropy])
    expected.backward(upstream.double())

    assert max(map(tiny.error, outputs, expected)) < 1e-5  # logits are fp32 on every device
    tolerance = {"cpu": 1e-5, "cuda": 1e-2}[device.type]
    assert tiny.error(hidden.grad, exact_hidden.grad) < tolerance
    assert tiny.error(weight.grad, exact_weight.grad) < tolerance
    assert not weight.grad[known:].any()


def test_no_tokens_by_vocabulary_tensor_is_whole(monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    monkeypatch.setattr(head, "chunk_tokens", lambda _, vocabulary: chunk_tokens("cuda", vocabulary))
    tokens, vocabulary, meta = 8192, 150_000, torch.device("meta")
    hidden, weight = (torch.empty(rows, 64, device=meta, requires_grad=True) for rows in (tokens, vocabulary))
    targets = torch.empty(tokens, dtype=torch.long, device=meta)
    with Largest() as largest:
        token_logprobs(hidden, weight, targets, Softmax(1.0, [0], vocabulary, meta, True))[0].sum().backward()
    assert vocabulary * 64 < largest.elements <= tokens * vocabulary / 4


@pytest.mark.parametrize("learns", [True, False], ids=["learning", "frozen"])
def test_the_kept_head_multiplies_by_the_weights_once_less(learns):
    hidden, weight = torch.randn(10, 8, requires_grad=True), torch.randn(30, 8, requires_grad=learns)
    inputs = hidden, weight, torch.arange(10), Softmax(1.0, range(30), 30, torch.device("cpu"))

    def products(module):
        with torch.profiler.profile() as profile:
            module.token_logprobs(*inputs)[0].sum().backward()
        return sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events())

    assert (products(head), products(kept_head)) == (3 + learns, 2 + learns)
