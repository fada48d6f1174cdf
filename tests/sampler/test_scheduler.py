"""Decoding = training = transformers, however sequences are batched."""

import random
from dataclasses import replace

import pytest
import torch

from minirl.config import RolloutConfig
from minirl.engine.packing import pack
from minirl.episode import Episode, Episodes
from minirl.model.attention import PackedAttention
from minirl.model.head import Softmax
from minirl.sampler import runner
from minirl.sampler.runner import Runner
from minirl.sampler.sampling import episode_seed
from minirl.sampler.scheduler import Capacity, Scheduler
from tests import tiny

TOLERANCE = {"cpu": 1e-5, "cuda": 2e-2}
CPU = torch.device("cpu")
LIMIT, LONGEST = 45, 200
ROOMY = Capacity(batch=24, cache_tokens=24 * LONGEST, prefill_tokens=1000)
TIGHT = Capacity(batch=11, cache_tokens=3 * LONGEST, prefill_tokens=20)


def softmax_for(device, temperature):
    return Softmax(temperature, range(len(tiny.WORDS)), tiny.VOCABULARY, device)


def make_sampler(folder, device, capacity=ROOMY, end_ids=(tiny.END,), temperature=0.7, limit=LIMIT):
    config = RolloutConfig(max_new_tokens=limit, temperature=temperature)
    softmax = softmax_for(device, temperature)
    sampler = Scheduler(
        tiny.model_config_of(folder), config, softmax, end_ids, capacity, tiny.dtype_on(device), decode=text
    )
    sampler.load(tiny.weights_of(folder).items())
    return sampler


def text(ids):
    return " ".join(tiny.WORDS[token] for token in ids)


def new_episodes(lengths=(7, 1, 150, 2, 30, 12)):
    generator = random.Random(0)
    prompts = [generator.choices(range(len(tiny.WORDS)), k=length) for length in lengths]
    return [Episode(g, episode_seed(g, member), prompt) for g, prompt in enumerate(prompts) for member in range(4)]


def generate(sampler, episodes=None):
    episodes = episodes or new_episodes()
    unfinished = [id(episode) for episode in episodes if not episode.finish]
    assert sorted(map(id, sampler.generate(episodes))) == sorted(unfinished)
    return episodes


def completions(episodes):
    return [episode.completion_ids for episode in episodes]


def spy_on(monkeypatch, name):
    """The first argument of each call of a method of the runner."""
    seen, method = [], getattr(Runner, name)
    monkeypatch.setattr(Runner, name, lambda self, first, *rest: seen.append(first) or method(self, first, *rest))
    return seen


def recorded(episodes):
    return [logprob for episode in episodes for logprob in episode.logprobs]


@torch.no_grad()
def error_against_transformers(folder, episodes):
    model = tiny.load_reference(folder)
    expected = [tiny.reference_logprobs(model, e.prompt_ids, e.completion_ids, 0.7)[e.sampled] for e in episodes]
    return tiny.error(recorded(episodes), torch.cat(expected))


@pytest.mark.parametrize(("family", "capacity"), [("qwen2", ROOMY), ("qwen3", TIGHT)])
def test_decoding_equals_training_and_transformers(tmp_path, device, family, capacity):
    folder = tiny.write_model(tmp_path, family)
    episodes = generate(make_sampler(folder, device, capacity))
    assert error_against_transformers(folder, episodes) < TOLERANCE[device.type]

    batch = pack(Episodes.of(episodes), range(len(episodes)), device)
    inputs = batch.tokens, batch.positions, PackedAttention(batch.layout, device), batch.output_index, batch.targets
    [training] = tiny.load(folder, device)(*inputs, softmax_for(device, 0.7))
    assert tiny.error(recorded(episodes), training) < TOLERANCE[device.type]


@pytest.mark.gpu
def test_a_batch_that_shrinks_to_a_small_one_equals_transformers(folder, monkeypatch):
    sampler = make_sampler(folder, torch.device("cuda"), Capacity(160, 160 * LONGEST, 1000))
    batches = spy_on(monkeypatch, "decode")
    episodes = generate(sampler, new_episodes(range(1, 41)))
    assert len(batches[0]) > sampler._runner._model._largest_small_batch > len(batches[-1])
    assert error_against_transformers(folder, episodes) < TOLERANCE["cuda"]


def test_an_off_by_one_in_positions_is_noticed(folder, device, monkeypatch):
    sampler = make_sampler(folder, device)
    model = sampler._runner._model.module.model
    forward = model.forward

    def prefill_one_early(tokens, positions, attention, routing):
        return forward(tokens, positions - int(hasattr(attention[0], "gathered")), attention, routing)

    monkeypatch.setattr(model, "forward", prefill_one_early)
    assert error_against_transformers(folder, generate(sampler)) > 2 * TOLERANCE[device.type]


def test_new_weights_are_used(folder, tmp_path, device):
    sampler, other = make_sampler(folder, device), tiny.write_model(tmp_path, spread=0.09)
    assert bool(sampler._runner._graphs) == (device.type == "cuda")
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
    ("capacity", "steps", "ahead"),
    [(TIGHT, 1, 0), (TIGHT, 8, 1), (Capacity(1, LONGEST, 1), 1, 0), (Capacity(1, LONGEST, 1), 4, 1), (ROOMY, 7, 1)],
)
def test_samples_do_not_depend_on_batching(folder, capacity, steps, ahead):
    sampler = make_sampler(folder, CPU, capacity)
    sampler._steps_per_decode, sampler._decodes_ahead = steps, ahead  # as on a GPU, where rows decode on past their end
    expected = completions(generate(make_sampler(folder, CPU)))
    assert completions(generate(sampler)) == expected
    assert len(set(map(tuple, expected))) > 20
    assert max(map(len, expected)) == LIMIT


def test_a_group_is_prefilled_once(folder, monkeypatch):
    prefills = spy_on(monkeypatch, "prefill")
    generate(make_sampler(folder, CPU, Capacity(9, 9 * LONGEST, 1000)))
    groups = [(len(chunk.tokens), len(chunk.owners)) for chunks in prefills for chunk in chunks]
    assert groups == [(6, 4), (149, 4), (1, 4), (29, 4), (11, 4)]


def test_a_groups_prompt_is_in_the_cache_once(folder, monkeypatch):
    batches = spy_on(monkeypatch, "decode")
    generate(make_sampler(folder, CPU, Capacity(4, 149 + 4 * LIMIT, 1000)), new_episodes([150]))
    assert len(batches[0]) == 4


def test_short_sequences_run_side_by_side_under_a_high_limit(folder, monkeypatch):
    batches = spy_on(monkeypatch, "decode")
    episodes = generate(make_sampler(folder, CPU, Capacity(24, 17_000, 1000), limit=16_384))
    assert len(batches[0]) == 24
    assert {episode.finish for episode in episodes} == {"stop"}
    assert error_against_transformers(folder, episodes) < TOLERANCE["cpu"]


def test_a_full_cache_moves_sequences_and_preempts_them(folder, device, monkeypatch):
    monkeypatch.setattr(runner, "_COMPILE_PREFILL_FROM", 100)
    prefills, batches = spy_on(monkeypatch, "prefill"), spy_on(monkeypatch, "decode")
    sampler = make_sampler(folder, device, Capacity(8, 1200, 200), end_ids=(), limit=330)
    sampler._steps_per_decode, sampler._decodes_ahead = 4, 1
    episodes = generate(sampler, new_episodes([9, 1, 20]))
    assert [episode.length for episode in episodes] == [330] * 12
    assert error_against_transformers(folder, episodes) < TOLERANCE[device.type]
    assert any(len(chunk.slots) > 20 for chunks in prefills for chunk in chunks)  # a suffix
    assert len({batch[1].start for batch in batches if len(batch) > 1 and batch[1].seed == episodes[1].seed}) > 1
    assert max(map(tokens_in, prefills)) == 200


def tokens_in(chunks):
    return sum(len(chunk.tokens) for chunk in chunks)


def test_a_long_prompt_goes_in_chunks_and_each_of_its_tokens_once(folder, device, monkeypatch):
    monkeypatch.setattr(runner, "_COMPILE_PREFILL_FROM", 32)  # so a GPU runs the last eagerly, and the others compiled
    prefills = spy_on(monkeypatch, "prefill")
    episodes = generate(
        make_sampler(folder, device, replace(ROOMY, prefill_tokens=32), limit=3), new_episodes([150, 9])
    )
    assert list(map(tokens_in, prefills)) == [32, 32, 32, 32, 149 + 8 - 128]
    assert error_against_transformers(folder, episodes) < TOLERANCE[device.type]


def converse(sampler, episodes, seed=0):
    """Each turn gets a reply, after a random wait, until its episode is long enough."""
    generator, waiting = random.Random(seed), []
    sampler.expects_turns, sampler.max_turn_tokens = True, 11
    sampler.add(episodes)
    while sampler.is_busy or waiting:
        for episode in sampler.advance():
            if len(episode.completion_ids) < 100:
                episode.completion_ids += (reply := [9 + len(episode.completion_ids) % 7] * 13)
                episode.sampled, episode.finish = episode.sampled + [False] * len(reply), None
                waiting.append(episode)
            else:
                sampler.forget(episode)
        generator.shuffle(waiting)
        sampler.add([waiting.pop() for _ in range(generator.randint(0, len(waiting)))], first=True)
    sampler.stop()
    return episodes


@pytest.mark.parametrize("cache_tokens", [4000, 700])
def test_keys_stay_between_turns_while_there_is_room(folder, device, monkeypatch, cache_tokens):
    prefills = spy_on(monkeypatch, "prefill")
    sampler = make_sampler(folder, device, Capacity(12, cache_tokens, 50), limit=130)
    sampler._steps_per_decode, sampler._decodes_ahead = 4, 1
    episodes = converse(sampler, new_episodes([30, 1, 9]))
    assert error_against_transformers(folder, episodes) < TOLERANCE[device.type]
    turns = sum(episode.sampled.count(False) for episode in episodes) // 13
    # A reply comes with the token that ended the turn, or two if that was the turn's limit, and leaves its last out.
    assert (sum(map(tokens_in, prefills)) <= 29 + 8 + 14 * turns) == (cache_tokens == 4000)


def test_an_episode_that_starts_again_does_not_get_its_old_keys(folder):
    sampler, [episode, *_] = make_sampler(folder, CPU, end_ids=[], limit=9), new_episodes()
    sampler.expects_turns = True
    sampler.add([episode])
    while sampler.is_busy:
        sampler.advance()
    episode.start_again([*episode.prompt_ids[:-2], 9, 9])
    assert error_against_transformers(folder, generate(sampler, [episode])) < TOLERANCE["cpu"]


@pytest.mark.parametrize("capacity", [ROOMY, TIGHT])
def test_unfinished_episodes_go_on_as_if_never_stopped(folder, capacity):
    sampler, episodes = make_sampler(folder, CPU, capacity), new_episodes()
    sampler._steps_per_decode, sampler._decodes_ahead = 4, 1
    ended = list(sampler.generate(episodes, enough=lambda: sum(bool(e.finish) for e in episodes) >= 3))
    assert 3 <= len(ended) == sum(bool(episode.finish) for episode in episodes)
    assert sum(episode.length > 0 and not episode.finish for episode in episodes) > 2
    assert completions(generate(sampler, episodes)) == completions(generate(make_sampler(folder, CPU)))
    assert error_against_transformers(folder, episodes) < TOLERANCE["cpu"]


@torch.no_grad()
def test_a_partial_rollouts_tokens_keep_their_logprobs_and_later_ones_see_only_the_new_weights(
    folder, tmp_path, device
):
    sampler, episodes, other = make_sampler(folder, device), new_episodes(), tiny.write_model(tmp_path, spread=0.09)
    list(sampler.generate(episodes, enough=lambda: max(episode.length for episode in episodes) >= 10))
    cuts = [episode.length for episode in episodes]
    sampler.load(tiny.weights_of(other).items())
    generate(sampler, episodes)

    models, expected = (tiny.load_reference(folder), tiny.load_reference(other)), []
    for e, cut in zip(episodes, cuts, strict=True):
        old, new = (tiny.reference_logprobs(model, e.prompt_ids, e.completion_ids, 0.7) for model in models)
        expected += [old[:cut], new[cut:]]
    assert tiny.error(recorded(episodes), torch.cat(expected)) < TOLERANCE[device.type]


@torch.no_grad()
def test_greedy_decoding_and_entropy_equal_transformers(folder):
    model = tiny.load_reference(folder)
    for episode in generate(make_sampler(folder, CPU, temperature=0.0)):
        distributions = tiny.reference_distributions(model, episode.prompt_ids, episode.completion_ids)
        assert episode.completion_ids == distributions.argmax(dim=-1).tolist()
        assert episode.entropies == pytest.approx((-distributions.exp() * distributions).sum(-1).tolist(), rel=1e-4)


@pytest.mark.parametrize("capacity", [ROOMY, TIGHT])
def test_a_stop_string_ends_an_episode_with_the_token_that_completes_it(folder, device, capacity):
    sampler = make_sampler(folder, device, capacity)
    whole = generate(sampler)
    stop = (text(whole[0].completion_ids[3:5])[1:-1], "w17", "9 w2")  # two span tokens, and end inside one
    with sampler.sampling_with(replace(sampler.config, stop=stop)):
        stopped = generate(sampler)
    for episode in stopped:
        ids = episode.completion_ids
        assert not any(string in text(ids[:-1]) for string in stop)
        has_stopped = ids[-1] == tiny.END or any(string in text(ids) for string in stop)
        assert episode.finish == ("stop" if has_stopped else "length") and (has_stopped or len(ids) == LIMIT)
        assert len(ids) == len(episode.sampled) == len(episode.logprobs) == len(episode.entropies)
    assert sum(episode.completion_ids[-1] != tiny.END and episode.finish == "stop" for episode in stopped) > 5
    if device.type == "cpu":  # in bf16, another batch may round another way
        for ids, whole_ids in zip(completions(stopped), completions(whole), strict=True):
            assert ids == whole_ids[: len(ids)]


@pytest.mark.parametrize("change", [{"temperature": 0}, {"temperature": 1.5, "top_p": 0.6}, {"top_k": 3}, {}])
def test_settings_for_one_call_equal_a_sampler_made_with_them_and_leave_no_trace(folder, device, change):
    sampler = make_sampler(folder, device)
    before, config = generate(sampler), replace(sampler.config, max_new_tokens=20, **change)
    softmax = softmax_for(device, config.temperature)
    other = Scheduler(tiny.model_config_of(folder), config, softmax, [tiny.END], ROOMY, tiny.dtype_on(device))
    other.load(tiny.weights_of(folder).items())
    with sampler.sampling_with(config):
        assert generate(sampler) == generate(other)
    assert generate(sampler) == before


def test_new_graphs_are_warmed_up_on_padding_and_not_on_the_last_rollouts_cursors(folder, monkeypatch):
    sampler, cursors = make_sampler(folder, CPU), []
    generate(sampler)
    monkeypatch.setattr(sampler._runner, "uses_graphs", True)
    monkeypatch.setattr(Runner, "_capture", lambda self, warm_up: cursors.extend(self._cursors.tolist()))
    with sampler.sampling_with(replace(sampler.config, top_k=3)):
        sampler.advance()
    assert cursors == [list(sampler._runner._padding)] * ROOMY.batch
