"""Nothing takes a model's layers to be alike."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from minirl import recipe
from minirl.config import RolloutConfig
from minirl.episode import Episode
from minirl.model.attention import PackedAttention
from minirl.model.families import FAMILIES
from minirl.model.head import Softmax
from minirl.model.transformer import LanguageModel
from minirl.planner import search, timing
from minirl.planner.footprint import footprint
from minirl.planner.plan import Machine, Setup
from minirl.sampler.kv_cache import KVCache
from minirl.sampler.scheduler import Capacity, Scheduler
from tests import tiny

CPU = torch.device("cpu")


@pytest.fixture
def uneven(folder):
    """Its second layer is wider than the others, and has other heads and another RoPE."""
    model_config = tiny.model_config_of(folder)
    layer = model_config.layers[0]
    rope = replace(layer.mixer.rope, head_dim=24, theta=50.0)
    attention = replace(layer.mixer, num_heads=3, num_kv_heads=3, head_dim=24, rope=rope, qk_norm="head")
    return replace(model_config, layers=(layer, replace(layer, intermediate_size=200, mixer=attention), layer))


def test_decoding_equals_training(uneven):
    torch.manual_seed(0)
    model, softmax = LanguageModel(uneven), Softmax(1.0, range(tiny.VOCABULARY), tiny.VOCABULARY, CPU)
    sampler = Scheduler(uneven, RolloutConfig(max_new_tokens=9), softmax, [], Capacity(1, 20, 20), torch.float32)
    sampler.load(model.named_parameters())
    [episode] = sampler.generate([Episode(0, 0, [8, 9, 10])])

    tokens, positions = torch.tensor(episode.prompt_ids + episode.completion_ids), torch.arange(11)
    [logprobs] = model(tokens[:-1], positions, PackedAttention([(0, [11])], CPU), positions[2:], tokens[3:], softmax)
    assert tiny.error(episode.logprobs, logprobs) < 1e-5


def test_flops_equal_torchs_count(uneven):
    def attention(q, k, v):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        return torch.einsum("hts,shd->thd", torch.einsum("thd,shd->hts", q, k), v)

    with FlopCounterMode(display=False) as counter, torch.no_grad():
        LanguageModel(uneven).model(torch.arange(30), torch.arange(30), attention)
    assert uneven.flops(30, 0, keys_seen=30**2) == counter.get_total_flops()


def test_the_plan_counts_each_layer(uneven, folder):
    config = recipe.parse(["--model.path", str(folder), "--system.gather", "update"], "plan")
    setup = Setup(config, {"policy": uneven}, Machine.described(2, 8, 80, 80), longest_row=8)
    plan = search.make_plan(setup)
    model = LanguageModel(uneven)
    cache = KVCache(uneven, plan.kv_pool_tokens - 1, 1, plan.torch_dtype, torch.device("meta"))

    rollout = footprint(setup, plan).phases["rollout"]
    assert rollout["kv_pool"] == sum(tensor.nbytes for tensor in cache.tensors)
    assert rollout["sampler"] == 2 * sum(weight.numel() for weight in model.parameters())
    gathered = [(row.bytes, count) for row, count in timing.traffic(setup, plan) if row.phase == "refresh"]
    usual, wide, _ = (2 * sum(weight.numel() for weight in layer.parameters()) for layer in model.model.layers)
    assert gathered[1:] == [(usual, 2), (wide, 1)]


HAS_NO_CLASSIFIER = ("granite", "qwen3_5_moe")


@pytest.mark.parametrize("model_type", [name for name in FAMILIES if not name.startswith(HAS_NO_CLASSIFIER)])
def test_a_familys_class_is_named_as_in_transformers(model_type):
    model = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(transformers.AutoConfig.for_model(model_type))]
    assert model.__name__ == f"{FAMILIES[model_type].class_prefix}ForSequenceClassification"
