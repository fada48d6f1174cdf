import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from minirl.engine import packing
from minirl.engine.packing import KEYS_PER_TOKEN
from minirl.episode import Episode, Episodes, Ragged, Sequences
from minirl.model import mixing
from minirl.model.attention import PackedAttention
from tests import tiny

CPU = torch.device("cpu")


def balance(episodes, ranks, budget):
    shares = packing.balance(Episodes.of(episodes), range(len(episodes)), ranks, budget)
    return [[[episodes[row] for row in rows] for rows in share] for share in shares]


def pack(episodes, device):
    return packing.pack(Episodes.of(episodes), range(len(episodes)), device)


def make_group(group, prompt_length, lengths):
    return [Episode(group, 0, [3] * prompt_length, [4] * n, [True] * n, [0.0] * n) for n in lengths]


@pytest.mark.parametrize("seed", range(60))
def test_every_episode_is_balanced_once_within_the_budgets(seed):
    generator = random.Random(seed)
    ranks, budget = generator.randint(1, 6), generator.choice([1, 20, 100, 400, 10_000])
    episodes = []
    for group in range(generator.randint(0, 8)):
        lengths = [1 + int(generator.expovariate(1 / 12)) for _ in range(generator.randint(1, 12))]
        episodes += make_group(group, generator.randint(1, 80), lengths)

    shares = balance(episodes, ranks, budget)
    assert len(shares) == ranks
    assert {len(share) for share in shares} == {max(1, len(shares[0]))}
    batches = [batch for share in shares for batch in share if batch]
    assert sorted(id(episode) for batch in batches for episode in batch) == sorted(map(id, episodes))
    for batch in (pack(batch, CPU) for batch in batches if len(batch) > 1):
        assert len(batch.tokens) <= budget
        assert len(PackedAttention(batch.layout, CPU).key_rows) <= KEYS_PER_TOKEN * budget


def test_a_prompt_is_packed_once():
    [[batch]] = balance(make_group(0, 100, [5, 6, 7]), ranks=1, budget=200)
    assert len(pack(batch, CPU).tokens) == 99 + 5 + 6 + 7


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_ids_may_be_any_sequence(kind):
    batch = pack([Episode(0, 0, kind([7, 8, 9]), kind([10, 11, 12]), kind([True, False, True]))], CPU)
    assert batch.tokens.tolist() == [7, 8, 9, 10, 11]
    assert (batch.output_index.tolist(), batch.targets.tolist()) == ([2, 4], [10, 12])


def test_work_is_balanced_by_cost():
    lengths = [90, 10, 30, 30, 20, 20]
    episodes = [episode for group, n in enumerate(lengths) for episode in make_group(group, 1, [n])]
    assert [len(pack(batch, CPU).tokens) for [batch] in balance(episodes, 2, 1000)] == [100, 100]


def test_one_group_is_shared_among_idle_ranks():
    assert [len(batch) for [batch] in balance(make_group(0, 10, [5] * 8), 4, 1000)] == [2, 2, 2, 2]


@pytest.mark.parametrize("seed", range(20))
def test_a_packed_batch_gives_each_sampled_token_its_own_past_and_no_other_token_a_loss(seed):
    generator = random.Random(seed)

    def ids(most):
        return [generator.randrange(1000) for _ in range(generator.randint(1, most))]

    episodes = []
    for group, prompt in enumerate(ids(9) for _ in range(generator.randint(1, 4))):
        for completion in (ids(12) for _ in range(generator.randint(1, 4))):
            sampled = [generator.random() < 0.6 for _ in completion[1:]] + [True]
            episodes.append(Episode(group, 0, prompt, completion, sampled))
    batch = pack(episodes, torch.device("cpu"))

    pasts, end = [], 0  # what each packed token attends to
    for shared, lengths in batch.layout:
        prefix = batch.tokens[end : (end := end + shared)].tolist()
        pasts += [prefix[: n + 1] for n in range(shared)]
        for length in lengths:
            own = batch.tokens[end : (end := end + length)].tolist()
            pasts += [prefix + own[: n + 1] for n in range(length)]
    assert batch.positions.tolist() == [len(past) - 1 for past in pasts]
    assert [
        (pasts[row], target) for row, target in zip(batch.output_index.tolist(), batch.targets.tolist(), strict=True)
    ] == [
        (episode.prompt_ids + episode.completion_ids[:n], token)
        for episode in episodes
        for n, token in enumerate(episode.completion_ids)
        if episode.sampled[n]
    ]


def test_a_micro_batch_takes_the_values_of_its_own_tokens():
    episodes = Episodes.of(make_group(0, 2, [1, 2]) + make_group(1, 2, [3]))
    batch = packing.pack(episodes, [0, 2, 1], CPU)
    assert batch.take(Ragged.of([[10], [20, 21], [30, 31, 32]], np.float64)).tolist() == [10, 20, 21, 30, 31, 32]
    assert (batch.episode_index.tolist(), batch.episode_lengths.tolist()) == ([0, 1, 1, 2, 2, 2], [1, 2, 2, 3, 3, 3])


@pytest.mark.parametrize("group", [[[5, 6, 7], [5, 8]], [[5], [6]], [[5, 6], [5, 6]], [[5, 6, 7, 8], [5, 6]], [[5, 6]]])
def test_sequences_that_are_scored_at_their_ends_are_packed_whole(group):
    batch = packing.pack(Sequences.scored_at_end([list(map(np.array, group))]), range(len(group)), CPU)
    [(shared, lengths)] = batch.layout
    prefix, *parts = batch.tokens.split([shared, *lengths])
    assert [prefix.tolist() + part.tolist() for part in parts] == group
    assert batch.output_index.tolist() == (shared + np.cumsum(lengths) - 1).tolist()


def test_a_group_is_split_for_its_keys_only_if_attention_copies_them(folder, monkeypatch):
    episodes, model_config = Episodes.of(make_group(0, 4000, [200] * 16)), tiny.model_config_of(folder)

    def micro_batches(model_config):
        return len(packing.balance(episodes, range(16), 1, 8192, copies_keys=mixing.copies_keys(model_config, CPU))[0])

    assert micro_batches(model_config) == 3
    monkeypatch.setattr(mixing, "uses_flash", lambda _: True)
    assert micro_batches(model_config) == 1
    first, last = model_config.layers
    with_a_window = replace(last, mixer=replace(last.mixer, sliding_window=7))
    assert micro_batches(replace(model_config, layers=(first, with_a_window))) == 3
