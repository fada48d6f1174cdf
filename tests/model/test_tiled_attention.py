"""Attention in tiles = attention over gathered keys."""

import random

import numpy as np
import pytest
import torch

from minirl.model.attention import PackedAttention
from minirl.model.tiled_attention import KEYS, QUERY_ROWS, TiledAttention
from tests import tiny

CPU = torch.device("cpu")
PACKS = [[(0, [1])], [(1, [1, 1]), (0, [64, 65])], [(150, [1, 900, 33, 128]), (0, [70]), (64, [63, 2])]]


def visible(groups):
    """Return [T, T]: whether each token attends to each other, by the gathered keys."""
    attention, seen = PackedAttention(groups, CPU), []
    for queries, keys in zip(attention.query_lengths, attention.key_rows.split(attention.key_lengths), strict=True):
        for count in range(len(keys) - queries + 1, len(keys) + 1):
            seen.append(np.bincount(keys[:count], minlength=sum(attention.query_lengths)))
    return np.array(seen)


@pytest.mark.parametrize("heads_per_key", [1, 6, 7])
def test_the_tiles_cover_each_pair_of_a_query_and_its_key_once(heads_per_key):
    draw = random.Random(0)
    drawn = [(draw.randrange(200), [draw.randrange(1, 150) for _ in range(draw.randrange(1, 5))]) for _ in range(4)]
    for groups in [*PACKS, drawn]:
        expected = visible(groups).repeat(heads_per_key, axis=0)
        attention, by_queries, by_keys = TiledAttention(groups, heads_per_key, CPU), 0 * expected, 0 * expected
        for first, end, start, prefix_start, prefix_length in attention.query_tiles.view(-1, 5).tolist():
            assert 0 < end - first <= QUERY_ROWS
            by_queries[first:end, prefix_start : prefix_start + prefix_length] += 1
            by_queries[first:end, start:] += 1
        for first_key, end_key, first, end in attention.key_tiles.view(-1, 4).tolist():
            assert 0 < end_key - first_key <= KEYS
            by_keys[first:end, first_key:end_key] += 1
        causal = np.tri(expected.shape[1], dtype=int).repeat(heads_per_key, axis=0)
        assert np.array_equal(by_queries * causal, expected) and np.array_equal(by_keys * causal, expected)


def inputs(groups, heads, kv_heads, d, dtype):
    """Return q, k, v and the output's gradient. The scores are large enough for a wrong mask to show."""
    torch.manual_seed(0)
    tokens = sum(prefix + sum(suffixes) for prefix, suffixes in groups)
    return [1.5 * torch.randn(tokens, n, d, device="cuda", dtype=dtype) for n in (heads, kv_heads, kv_heads, heads)]


def output_and_gradients(attention, q, k, v, upstream):
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    output = attention(q, k, v)
    return output, *torch.autograd.grad(output, (q, k, v), upstream)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("heads", "kv_heads", "d"), [(14, 2, 128), (9, 3, 64), (4, 4, 16), (20, 1, 32)])
def test_the_kernels_equal_the_plain_form_in_fp64(heads, kv_heads, d, dtype):
    for groups in [*PACKS[1:], [(700, [1300, 10])]]:
        tensors = inputs(groups, heads, kv_heads, d, dtype)
        plain = PackedAttention(groups, tensors[0].device)
        plain.flash = False
        expected = output_and_gradients(plain, *(x.double() for x in tensors))
        ours = output_and_gradients(TiledAttention(groups, heads // kv_heads, tensors[0].device), *tensors)
        assert max(map(tiny.error, ours, expected)) < torch.finfo(dtype).eps


@pytest.mark.gpu
def test_the_kernels_repeat_themselves():
    """Only the keys' and the values' gradients are summed in an order that varies, in fp32."""
    groups = [(256, [1000, 17, 400, 300])] * 6
    tensors = inputs(groups, 12, 2, 128, torch.bfloat16)
    attention = TiledAttention(groups, 6, tensors[0].device)
    first = output_and_gradients(attention, *tensors)
    for _ in range(300):
        again = output_and_gradients(attention, *tensors)
        assert all(map(torch.equal, again[:2], first[:2]))
        assert all((x - y).float().norm() < 1e-4 * y.float().norm() for x, y in zip(again[2:], first[2:], strict=True))
