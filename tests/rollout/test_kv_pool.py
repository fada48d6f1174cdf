import itertools
import random

import torch

from minirl.rollout.kv_pool import LEAST_HEADROOM, Extent, KVPool
from tests import tiny

SLOTS, STEPS = 2000, 30


def test_extents_keep_their_keys_as_they_grow_and_are_refused_only_when_they_do_not_fit(folder):
    pool, generator = KVPool(tiny.shape_of(folder), SLOTS, torch.float32, torch.device("cpu")), random.Random(0)
    tensors = [tensor[:, 0, 0] for tensor in itertools.chain(*pool.blocks)]
    held, serial, moves, refusals = {}, itertools.count(1), 0, 0
    for _ in range(600):
        if held and generator.random() < 0.25:
            del held[generator.choice(list(held))]
        if generator.random() < 0.5:
            held[Extent(most=generator.randint(40, 900), filled=generator.randint(0, 39))] = []
        before = {extent: extent.start for extent in held if extent.size}
        while not pool.arrange(held, STEPS):
            assert sum(min(extent.most, extent.filled + LEAST_HEADROOM) for extent in held) > SLOTS
            held.popitem()
            refusals += 1
        moves += sum(before.get(extent, extent.start) != extent.start for extent in held)

        slots = [slot for extent in held for slot in range(extent.start, extent.start + extent.size)]
        assert len(set(slots) & set(range(SLOTS))) == len(slots)
        for extent, written in held.items():
            assert all(tensor[extent.start :][: len(written)].tolist() == written for tensor in tensors)
            assert not written or pool.next_tokens[extent.start] == written[-1]
            extent.filled = min(extent.most, extent.filled + STEPS)
            assert extent.filled <= extent.size
            written += itertools.islice(serial, extent.filled - len(written))
            pool.next_tokens[extent.start] = written[-1]
            for tensor in tensors:
                tensor[extent.start :][: len(written)] = torch.tensor(written)
    assert min(moves, refusals) > 50
