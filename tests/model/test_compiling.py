import dataclasses

import pytest
import torch

from minirl.model.attention import PackedAttention
from minirl.model.compiling import compile_blocks
from minirl.model.transformer import Decoder
from tests import tiny


@pytest.mark.gpu
def test_blocks_compile_once_however_long_a_micro_batch_is(folder):
    torch.compiler.reset()
    device = torch.device("cuda")
    decoder = Decoder(dataclasses.replace(tiny.shape_of(folder), width=1536)).to(device, torch.bfloat16)
    compile_blocks(decoder.layers, device)
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        for length in (6000, 4000, 300, 20_000):
            attention = PackedAttention([(50, [length - 70, 20])], device)
            positions = torch.arange(length, device=device)
            decoder(positions % tiny.VOCABULARY, positions, attention).sum().backward()
    assert decoder.embed_tokens.weight.grad.any()
