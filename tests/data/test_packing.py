import random

import pytest
import torch

from minirl.data.episode import Episode
from minirl.data.packing import KEYS_PER_TOKEN, deal, pack
from minirl.model.attention import PackedAttention

CPU = torch.device("cpu")


def make_group(group, prompt_length, lengths):
    return [Episode(group, 0, [3] * prompt_length, [4] * n, [True] * n, [0.0] * n) for n in lengths]


@pytest.mark.parametrize("seed", range(60))
def test_every_episode_is_dealt_once_within_the_budgets(seed):
    generator = random.Random(seed)
    ranks, budget = generator.randint(1, 6), generator.choice([1, 20, 100, 400, 10_000])
    episodes = []
    for group in range(generator.randint(0, 8)):
        lengths = [1 + int(generator.expovariate(1 / 12)) for _ in range(generator.randint(1, 12))]
        episodes += make_group(group, generator.randint(1, 80), lengths)

    shares = deal(episodes, ranks, budget)
    assert len(shares) == ranks
    assert {len(share) for share in shares} == {max(1, len(shares[0]))}
    batches = [batch for share in shares for batch in share if batch]
    assert sorted(id(episode) for batch in batches for episode in batch) == sorted(map(id, episodes))
    for batch in (pack(batch, CPU) for batch in batches if len(batch) > 1):
        assert len(batch.tokens) <= budget
        assert len(PackedAttention(batch.groups, CPU).key_rows) <= KEYS_PER_TOKEN * budget


def test_a_prompt_is_packed_once():
    [[batch]] = deal(make_group(0, 100, [5, 6, 7]), ranks=1, budget=200)
    assert len(pack(batch, CPU).tokens) == 99 + 5 + 6 + 7


def test_work_is_dealt_by_cost():
    lengths = [90, 10, 30, 30, 20, 20]
    episodes = [episode for group, n in enumerate(lengths) for episode in make_group(group, 1, [n])]
    assert [len(pack(batch, CPU).tokens) for [batch] in deal(episodes, 2, 1000)] == [100, 100]


def test_one_group_is_shared_among_idle_ranks():
    assert [len(batch) for [batch] in deal(make_group(0, 10, [5] * 8), 4, 1000)] == [2, 2, 2, 2]
