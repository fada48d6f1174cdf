"""The sampler's model = the trainer's: with adapters, on a shared base, and in 8 bits."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from minirl.engine.frozen_base import load_whole_base
from minirl.model import int8
from minirl.model.attention import PackedAttention
from minirl.model.inference import InferenceModel
from minirl.model.lora import LoraLinear, LoraSpec
from minirl.model.start import Start
from minirl.model.transformer import layer_matrices, on_meta
from minirl.model.weights import Weights
from tests import tiny

TOLERANCE = {"cpu": 1e-5, "cuda": 2e-2}
SOME = LoraSpec(3, 5.0, ("q_proj", "v_proj", "up_proj", "down_proj"))


def through_8_bits(weight):
    """One group at a time, as docs/memory.md defines it."""
    groups = []
    for group in weight.float().split(128, dim=1):
        scale = (group.abs().amax(dim=1, keepdim=True) / 127).bfloat16().float()
        groups.append((group / scale).nan_to_num().round().clamp(-127, 127) * scale)
    return torch.cat(groups, dim=1)


def quantised(weight):
    linear = nn.Linear(*weight.shape[::-1], device="meta")
    matrix = int8.Int8Matrix([linear], weight.device)
    int8.quantise(weight, linear.codes, linear.scales)
    return matrix


def hidden_states(model, device):
    positions = torch.arange(30, device=device)
    with torch.no_grad():
        return model.model(positions, positions, PackedAttention([(10, [20])], device))


@pytest.mark.parametrize(("rows", "width"), [(7, 1), (70, 104), (200, 128), (64, 1000), (1100, 4200)])
def test_a_product_of_any_size_is_that_of_the_rounded_weights(device, monkeypatch, rows, width):
    monkeypatch.setattr(int8, "CHUNK_ELEMENTS", 50_000)
    generator, dtype = torch.Generator().manual_seed(0), tiny.dtype_on(device)
    weight = (torch.randn(rows, width, generator=generator) * torch.rand(rows, 1, generator=generator)).to(dtype)
    weight[1] = 0
    matrix, expected = quantised(weight.to(device)), through_8_bits(weight)
    assert tiny.error(expected, weight) < 0.008
    for tokens in (1, 16, 50, 300):
        x, total = (torch.randn(tokens, size, generator=generator).to(dtype) for size in (width, rows))
        product = x.float() @ expected.T
        tolerance = 4e-3 if device.type == "cuda" else 1e-6  # the output's own rounding
        assert tiny.error(first := matrix.linear(x.to(device), None), product) < tolerance
        assert torch.equal(matrix.linear(x.to(device), None), first)
        matrix.add_product(on_device := total.to(device, copy=True), x.to(device))
        assert tiny.error(on_device, total.float() + product) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(4608, 3584), (3584, 18944)])
def test_the_kernel_repeats_itself_on_a_7b_models_matrices(rows, width):
    weight = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
    matrix, expected = quantised(weight), through_8_bits(weight)
    for tokens in (8, 24, 64, 128, 1000):
        x = torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16)
        first, *later = (matrix.linear(x, None) for _ in range(1000 if tokens < 1000 else 100))
        assert tiny.error(first, x.float() @ expected.T) < 4e-3
        assert all(torch.equal(each, first) for each in later), tokens


@pytest.mark.parametrize("lora", [None, SOME], ids=["whole", "lora"])
@pytest.mark.parametrize("in_8_bits", [False, True], ids=["exact", "int8"])
def test_the_samplers_model_equals_the_plain_one(tmp_path, device, lora, in_8_bits):
    folder, dtype = tiny.write_model(tmp_path, "llama", attention_bias=True, hidden_size=160), tiny.dtype_on(device)
    model_config = replace(tiny.model_config_of(folder), lora=lora)
    plain, generator = on_meta(model_config).to(dtype).to_empty(device=device), torch.Generator().manual_seed(0)
    weights = {name: 0.1 * torch.randn(x.shape, generator=generator) for name, x in plain.named_parameters()}
    weights = {name: x.to(dtype) for name, x in (weights | tiny.weights_of(folder)).items()}
    rounded = {name: through_8_bits(weights[name]) for name in layer_matrices(plain) if in_8_bits}
    plain.load_state_dict(weights | rounded)
    model = InferenceModel(model_config, dtype, device, in_8_bits)
    model.load(weights.items())
    assert tiny.error(hidden_states(model.module, device), hidden_states(plain, device)) < TOLERANCE[device.type]
    assert any(x.dtype == torch.int8 for x in model.own_tensors()) == in_8_bits
    assert bool(layer_matrices(plain).keys() & dict(model.module.named_parameters()).keys()) != in_8_bits


def test_a_shared_base_is_held_once(folder):
    model_config, cpu = replace(tiny.model_config_of(folder), lora=SOME), torch.device("cpu")
    base = load_whole_base(model_config, Start(Weights(folder, tiny.model_config_of(folder)), 0), torch.float32, cpu)
    model = InferenceModel(model_config, torch.float32, cpu, shared=base)
    assert tiny.error(hidden_states(model.module, cpu), hidden_states(tiny.load(folder, cpu), cpu)) < 1e-6
    assert sum(x.numel() for x in model.own_tensors()) == 2 * 3 * ((64 + 64) + (64 + 32) + 2 * (64 + 104))
    for weight in base.values():
        weight.zero_()
    base["model.embed_tokens.weight"].fill_(1), base["model.norm.weight"].fill_(1)
    for layer in model.module.model.layers:  # whose products must then have vanished, although their inputs have not
        layer.input_layernorm.weight.fill_(1), layer.post_attention_layernorm.weight.fill_(1)
    assert hidden_states(model.module, cpu).sub(1).abs().max() < 1e-5


def test_an_adapter_far_below_bf16s_rounding_still_moves_the_outputs(device):
    generator = torch.Generator().manual_seed(0)
    linear = LoraLinear(nn.Linear(256, 256, bias=False), LoraSpec(4, 4.0, ()))
    for weight in linear.parameters():
        weight.data.normal_(0, 1 / 16, generator=generator)
    linear.lora_B.weight.data *= 1e-3
    linear.to(device, torch.bfloat16)
    x = torch.randn(4096, 256, generator=generator).to(device, torch.bfloat16)
    exact = (x.float() @ linear.lora_A.weight.float().T @ linear.lora_B.weight.float().T).flatten()
    base = nn.functional.linear(x, linear.weight)
    added_afterwards = base + linear.lora_B(linear.lora_A(x))
    kept, kept_afterwards = (
        (y.float() - base.float()).flatten() @ exact / (exact @ exact) for y in (linear(x), added_afterwards)
    )
    assert kept.item() == pytest.approx(1, abs=0.05) and kept_afterwards < 0.3
