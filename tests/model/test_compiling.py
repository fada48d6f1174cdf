import functools
import json
from dataclasses import replace

import pytest
import torch

from minirl.engine import sharded
from minirl.model.attention import PackedAttention
from minirl.model.compiling import compile_layers, on_kernel_compiled
from minirl.model.fusing import fuse_layers
from minirl.model.inference import InferenceModel
from minirl.model.lora import LoraSpec
from minirl.model.mixing import for_training
from minirl.model.transformer import Decoder
from tests import tiny


@pytest.mark.gpu
def test_layers_compile_once_however_long_a_micro_batch_is(folder, tmp_path):
    torch.compiler.reset()
    device = torch.device("cuda")
    config = json.loads((folder / "config.json").read_text()) | {"hidden_size": 1536, "head_dim": 16}
    (tmp_path / "config.json").write_text(json.dumps(config))
    decoder = Decoder(tiny.model_config_of(tmp_path)).to(device, torch.bfloat16)
    compile_layers(decoder.layers, device)
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        for length in (6000, 4000, 300, 20_000):
            attention = for_training(decoder.model_config, [(50, [length - 70, 20])], device)
            positions = torch.arange(length, device=device)
            decoder(positions % tiny.VOCABULARY, positions, attention).sum().backward()
    assert decoder.embed_tokens.weight.grad.any()


@pytest.mark.gpu
def test_triton_tells_of_a_kernel_once():
    from minirl.model import decode_kernel

    q, keys = (torch.zeros(1, heads, 24, dtype=torch.bfloat16, device="cuda") for heads in (7, 1))  # new sizes
    counts, built = [], []
    with on_kernel_compiled(lambda: built.append(True)):
        for _ in range(2):
            decode_kernel.attend(q, keys, keys, torch.zeros(8, dtype=torch.int32, device="cuda"), 0)
            counts.append(len(built))
    assert counts[1] == counts[0] > 0


def fused(model_config):
    decoder = Decoder(model_config)
    fuse_layers(decoder)
    return decoder


def with_adapters(model_config, in_8_bits=False):
    model_config = replace(model_config, lora=LoraSpec(3, 5.0, ("q_proj", "v_proj", "up_proj", "down_proj")))
    return InferenceModel(model_config, torch.float32, torch.device("cpu"), in_8_bits).module.model


def with_adapters_in_8_bits(model_config):
    return with_adapters(model_config, in_8_bits=True)


@pytest.mark.parametrize("make_decoder", [Decoder, fused, with_adapters, with_adapters_in_8_bits])
@torch.no_grad()
def test_equal_layers_share_one_graph_for_any_number_of_tokens(folder, monkeypatch, make_decoder):
    graphs = []
    torch.compiler.reset()
    compile_whole = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", functools.partial(compile_whole, fullgraph=True))
    decoder = make_decoder(tiny.model_config_of(folder))
    compile_layers(decoder.layers, torch.device("cuda"))
    for length in (30, 41):
        decoder(torch.arange(length), torch.arange(length), lambda q, k, v: q + k.sum() + v.sum())
    assert len(graphs) == 1


def test_under_fsdp_only_the_number_of_tokens_is_left_free(train, monkeypatch):
    free = []

    def backend(graph, inputs):
        values = (node.meta.get("example_value") for node in graph.graph.nodes)
        free.extend(
            size for x in values if isinstance(x, torch.Tensor) for size in x.shape[1:] if not str(size).isdigit()
        )
        free.append("a graph")
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setattr(sharded, "compile_layers", lambda layers, _: compile_layers(layers, torch.device("cuda")))
    monkeypatch.setattr(PackedAttention, "__call__", lambda self, q, k, v, window=0: q + k.sum() + v.sum())
    train("--run.steps", 2, "--data.eval", "--system.micro-batch-tokens", 60)
    assert free == ["a graph"]
