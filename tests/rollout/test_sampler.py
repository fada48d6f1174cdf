"""Decoding = training = transformers, however sequences are batched."""

import random

import pytest
import torch

from minirl.config import RolloutConfig
from minirl.data.episode import Episode
from minirl.data.packing import pack
from minirl.model.attention import PackedAttention
from minirl.model.head import Softmax
from minirl.rollout.picking import episode_seed
from minirl.rollout.runner import Runner
from minirl.rollout.sampler import Capacity, Sampler
from tests import tiny

TOLERANCE = {"cpu": 1e-5, "cuda": 2e-2}
CPU = torch.device("cpu")
LIMIT, LONGEST = 45, 200
ROOMY = Capacity(batch=24, pool_tokens=24 * LONGEST, prefill_tokens=1000, longest=LONGEST)
TIGHT = Capacity(batch=11, pool_tokens=3 * LONGEST, prefill_tokens=20, longest=LONGEST)


def softmax_for(device, temperature):
    return Softmax(temperature, range(len(tiny.WORDS)), tiny.VOCABULARY, device)


def make_sampler(folder, device, capacity=ROOMY, end_ids=(tiny.END,), temperature=0.7):
    config = RolloutConfig(max_new_tokens=LIMIT, temperature=temperature)
    softmax = softmax_for(device, temperature)
    sampler = Sampler(tiny.shape_of(folder), config, softmax, end_ids, capacity, tiny.dtype_on(device))
    sampler.load(tiny.weights_of(folder).items())
    return sampler


def generate(sampler):
    generator = random.Random(0)
    prompts = [generator.choices(range(len(tiny.WORDS)), k=length) for length in (7, 1, 150, 2, 30, 12)]
    episodes = [Episode(g, episode_seed(g, member), prompt) for g, prompt in enumerate(prompts) for member in range(4)]
    assert sorted(map(id, sampler.generate(episodes))) == sorted(map(id, episodes))
    return episodes


def recorded(episodes):
    return [logprob for episode in episodes for logprob in episode.logprobs]


@torch.no_grad()
def error_against_transformers(folder, episodes):
    model = tiny.load_reference(folder)
    expected = [tiny.reference_logprobs(model, e.prompt_ids, e.completion_ids, 0.7) for e in episodes]
    return tiny.error(recorded(episodes), torch.cat(expected))


@pytest.mark.parametrize(("family", "capacity"), [("qwen2", ROOMY), ("qwen3", TIGHT)])
def test_decoding_equals_training_and_transformers(tmp_path, device, family, capacity):
    folder = tiny.write_model(tmp_path, family)
    episodes = generate(make_sampler(folder, device, capacity))
    assert error_against_transformers(folder, episodes) < TOLERANCE[device.type]

    batch = pack(episodes, device)
    inputs = batch.tokens, batch.positions, PackedAttention(batch.groups, device), batch.rows, batch.targets
    [training] = tiny.load(folder, device)(*inputs, softmax_for(device, 0.7))
    assert tiny.error(recorded(episodes), training) < TOLERANCE[device.type]


def test_an_off_by_one_in_positions_is_noticed(folder, device, monkeypatch):
    sampler = make_sampler(folder, device)
    model = sampler._runner._model.model
    forward = model.forward

    def prefill_one_early(tokens, positions, attention):
        return forward(tokens, positions - int(hasattr(attention[0], "packed")), attention)

    monkeypatch.setattr(model, "forward", prefill_one_early)
    assert error_against_transformers(folder, generate(sampler)) > 2 * TOLERANCE[device.type]


def test_new_weights_are_used(folder, tmp_path, device):
    sampler, other = make_sampler(folder, device), tiny.write_model(tmp_path, spread=0.09)
    assert bool(sampler._runner._replays) == (device.type == "cuda")
    generate(sampler)
    sampler.load(tiny.weights_of(other).items())
    episodes = generate(sampler)
    assert error_against_transformers(other, episodes) < TOLERANCE[device.type]
    assert error_against_transformers(folder, episodes) > 2 * TOLERANCE[device.type]


def test_any_end_id_stops_an_episode(folder, device):
    end_ids = {tiny.END, 20}
    episodes = generate(make_sampler(folder, device, end_ids=end_ids))
    for episode in episodes:
        *body, last = episode.completion_ids
        assert end_ids.isdisjoint(body)
        assert episode.finish == ("stop" if last in end_ids else "length")
        assert len(body) + 1 == LIMIT if episode.finish == "length" else len(body) < LIMIT
        assert len(episode.logprobs) == sum(episode.sampled) == len(body) + 1
    assert {episode.completion_ids[-1] for episode in episodes} >= end_ids


@pytest.mark.parametrize(
    ("capacity", "stride"), [(TIGHT, 1), (TIGHT, 8), (Capacity(1, LONGEST, 1, LONGEST), 1), (ROOMY, 7)]
)
def test_samples_do_not_depend_on_batching(folder, capacity, stride):
    sampler = make_sampler(folder, CPU, capacity)
    sampler._stride = stride  # as on a GPU, where rows decode on past their end
    expected = [episode.completion_ids for episode in generate(make_sampler(folder, CPU))]
    assert [episode.completion_ids for episode in generate(sampler)] == expected
    assert len(set(map(tuple, expected))) > 20
    assert max(map(len, expected)) == LIMIT


def test_a_group_is_prefilled_once(folder, monkeypatch):
    prefilled, prefill = [], Runner.prefill
    monkeypatch.setattr(Runner, "prefill", lambda self, prefixes: prefilled.extend(prefixes) or prefill(self, prefixes))
    generate(make_sampler(folder, CPU, Capacity(9, 9 * LONGEST, 1000, LONGEST)))
    assert [(len(ids), len(starts)) for ids, starts in prefilled] == [(6, 4), (149, 4), (1, 4), (29, 4), (11, 4)]


@torch.no_grad()
def test_greedy_decoding_and_entropy_equal_transformers(folder):
    model = tiny.load_reference(folder)
    for episode in generate(make_sampler(folder, CPU, temperature=0.0)):
        distributions = tiny.reference_distributions(model, episode.prompt_ids, episode.completion_ids)
        assert episode.completion_ids == distributions.argmax(dim=-1).tolist()
        assert episode.entropy == pytest.approx(-(distributions.exp() * distributions).sum().item(), rel=1e-4)
