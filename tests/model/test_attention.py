"""Packed with shared prompts = separate, in value and in gradient."""

import random
from dataclasses import replace

import pytest
import torch

from minirl.engine.packing import pack, with_routes
from minirl.episode import Episode, Episodes
from minirl.model.attention import DecodeAttention, key_slots, keys_to_read
from minirl.model.compiling import compile_layers
from minirl.model.head import Softmax
from minirl.model.mixing import for_training
from tests import routing, tiny

VALUE_TOLERANCE = {"cpu": 1e-5, "cuda": 1e-2}
GRADIENT_TOLERANCE = {"cpu": 1e-5, "cuda": 5e-2}


def make_episodes(groups):
    generator = random.Random(0)
    episodes = []
    for group, (prompt_length, lengths) in enumerate(groups):
        prompt = generator.choices(range(len(tiny.WORDS)), k=prompt_length)
        for length in lengths:
            completion = [*generator.choices(range(len(tiny.WORDS)), k=length - 1), tiny.END]  # also the padding id
            sampled = [not 3 <= place < 5 for place in range(length)]  # two tokens that the policy did not choose
            episodes.append(Episode(group, 0, prompt, completion, sampled, [0.0] * sum(sampled)))
    return episodes


def errors(folder, device, groups, shift_completions=False):
    episodes = make_episodes(groups)
    reference = tiny.load_reference(folder)
    reference.get_input_embeddings().padding_idx = None  # transformers would not learn the end token's embedding
    expected = torch.cat(
        [tiny.reference_logprobs(reference, e.prompt_ids, e.completion_ids, 0.7)[e.sampled] for e in episodes]
    )
    upstream = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    expected.backward(upstream)

    model, batch = tiny.load(folder, device), pack(Episodes.of(episodes), range(len(episodes)), device)
    if route_format := model.model.model_config.route_format:  # in bf16, a router would decide close calls otherwise
        routed = [replace(each, routes=routing.routes_in_transformers(reference, each)) for each in episodes]
        batch = with_routes(batch, Episodes.of(routed), route_format)
    compile_layers(model.model.layers, device)
    if shift_completions:
        batch.positions[batch.output_index] += 1
    softmax = Softmax(0.7, range(len(tiny.WORDS)), tiny.VOCABULARY, device)
    attention = for_training(model.model.model_config, batch.layout, device)
    [logprobs] = model(
        batch.tokens, batch.positions, attention, batch.output_index, batch.targets, softmax, batch.routing
    )
    logprobs.backward(upstream.to(device))
    gradients = {tiny.our_name(name): weight.grad for name, weight in reference.named_parameters()}
    gradient_errors = [
        tiny.error(weight.grad, gradients[name].view(weight.shape)) for name, weight in model.named_parameters()
    ]
    return tiny.error(logprobs, expected), max(gradient_errors)


GROUPS = [(9, [1, 12, 7]), (1, [6, 2]), (140, [3, 135, 20]), (2, [1])]


@pytest.mark.parametrize("groups", [GROUPS, [(2, [1] * 30)]], ids=["mixed", "one token each"])
def test_packed_equals_separate(folder, device, groups):
    value, gradient = errors(folder, device, groups)
    assert value < VALUE_TOLERANCE[device.type]
    assert gradient < GRADIENT_TOLERANCE[device.type]


def test_an_off_by_one_in_positions_is_noticed(folder, device):
    value, gradient = errors(folder, device, GROUPS, shift_completions=True)
    assert value > 2 * VALUE_TOLERANCE[device.type]
    assert gradient > 2 * GRADIENT_TOLERANCE[device.type]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("heads", "kv_heads", "d"), [(12, 2, 128), (9, 3, 64), (4, 4, 8), (20, 1, 80), (2, 1, 256)])
@pytest.mark.parametrize("window", [0, 70])
def test_the_decoding_kernel_equals_its_plain_twin(heads, kv_heads, d, dtype, window):
    torch.manual_seed(0)
    for lengths in ([1], [5000, 1, 64, 65], torch.randint(1, 300, [40]), torch.randint(1, 100, [400])):
        lengths = torch.as_tensor(lengths).cuda()
        starts = 102 + (lengths + 1).flip(0).cumsum(0).flip(0) - lengths  # in falling order, with a gap before each
        shared = torch.arange(len(lengths)).cuda() * 37 % 101
        spans = torch.stack([101 - shared, shared, starts, lengths - 1], dim=1)
        keys, values = torch.randn(2, int(starts[0] + lengths[0]), kv_heads, d, device="cuda", dtype=dtype)
        keys[starts - 1] = values[starts - 1] = keys[101] = values[101] = torch.nan
        q, k, v = (2 * torch.randn(len(lengths), n, d, device="cuda", dtype=dtype) for n in (heads, kv_heads, kv_heads))
        attend = DecodeAttention(keys, values, spans, keys_to_read(spans, kv_heads))
        ours, again = attend(q, k, v, window), attend(q, k, v, window)  # as the next layer would
        expected = DecodeAttention(keys.double(), values.double(), spans, key_slots(spans))(
            q.double(), k.double(), v.double(), window
        )
        assert max(map(tiny.error, ours, expected)) < torch.finfo(dtype).eps
        assert torch.equal(ours, again)
