"""A small batch's decode step = the plain decoder's."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from minirl.model import small_batch
from minirl.model.compiling import DECODING_OPTIONS, compile_layers
from minirl.model.inference import InferenceModel
from minirl.model.lora import LoraSpec
from minirl.model.mixing import for_decoding, new_cache
from tests import tiny
from tests.model.test_families import SETTINGS


@pytest.mark.parametrize(
    ("family", "settings", "changes", "dtype", "expected"),
    [
        ("qwen2", {}, {}, torch.bfloat16, 128),
        ("qwen2", {}, {}, torch.float16, 0),
        ("qwen2", {}, {"lora": LoraSpec(3, 5.0, ("q_proj",))}, torch.bfloat16, 0),
        ("llama", {"mlp_bias": True}, {}, torch.bfloat16, 0),
        ("llama", {"attention_bias": True}, {}, torch.bfloat16, 0),
        ("olmo2", {}, {}, torch.bfloat16, 0),
        ("qwen3_moe", tiny.QWEN3_MOE, {}, torch.bfloat16, 0),
    ],
)
def test_a_model_with_anything_that_the_kernels_lack_is_left_to_the_plain_decoder(
    tmp_path, monkeypatch, family, settings, changes, dtype, expected
):
    monkeypatch.setattr(small_batch, "uses_flash", lambda _: True)
    model_config = replace(tiny.model_config_of(tiny.write_model(tmp_path, family, **settings)), **changes)
    assert small_batch.largest_small_batch(model_config, dtype, torch.device("cuda")) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "inner"), [(1536, 8960), (3584, 18944), (200, 4104)])
def test_the_products_equal_a_norm_and_an_mlp_in_fp32_and_repeat_themselves(hidden, inner):
    from minirl.model.small_batch_kernel import add_to_stream, project

    def random(*shape, scale=1.0):
        return (scale * torch.randn(shape, device="cuda")).bfloat16()

    def ours(residual, x):
        residual = residual.clone()
        normed = add_to_stream(residual, x, down, 0.3, gains, adds_one=True, eps=0.1)
        return residual, project(normed, gate_up, bias), project(normed, gate_up, gated=True)

    torch.manual_seed(0)
    down, gate_up = random(hidden, inner, scale=inner**-0.5), random(2 * inner, hidden, scale=hidden**-0.5)
    gains, bias = random(hidden), random(2 * inner)
    for tokens in (8, 24, 48, 112):
        residual, x = random(tokens, hidden) * random(tokens, 1), random(tokens, inner)
        total = residual.float() + 0.3 * x.float() @ down.float().T
        y = F.rms_norm(total, (hidden,), 1 + gains.float(), 0.1) @ gate_up.float().T
        first = ours(residual, x)
        expected = total, y + bias, F.silu(y[:, :inner]) * y[:, inner:]
        assert max(map(tiny.error, first, expected)) < torch.finfo(torch.bfloat16).eps
        assert all(all(map(torch.equal, ours(residual, x), first)) for _ in range(200)), tokens


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "mistral", "granite", "granitemoehybrid", "qwen3_5_text"])
@torch.no_grad()
def test_a_step_and_its_cache_equal_those_of_the_compiled_layers(tmp_path, family):
    torch.compiler.reset()
    torch.manual_seed(0)
    folder, device = tiny.write_model(tmp_path, family, **SETTINGS.get(family, {})), torch.device("cuda")
    model = InferenceModel(tiny.model_config_of(folder), torch.bfloat16, device)
    model.load(tiny.weights_of(folder).items())
    decoder, rows = model.module.model, torch.arange(24, device=device)
    compile_layers(decoder.layers, device, DECODING_OPTIONS)
    caches = [new_cache(layer.mixer, 1000, len(rows), torch.bfloat16, device) for layer in model.model_config.layers]
    for cache in caches:
        for tensor in cache:
            tensor.normal_(0, 0.3)
    spans = torch.stack([0 * rows, rows % 5, 30 * (rows + 1), rows], dim=1)

    def step(forward):
        own = copy.deepcopy(caches)
        hidden = forward(rows, spans[:, 1] + spans[:, 3], for_decoding(own, spans, rows.clone()))
        return hidden, *(tensor for cache in own for tensor in cache)

    assert small_batch.largest_small_batch(model.model_config, torch.bfloat16, device) >= len(rows)
    assert max(map(tiny.error, step(small_batch.SmallBatchDecoder(decoder)), step(decoder))) < 2e-2
