import random

import torch

from minirl.rollout.kv_pool import KVPool
from tests import tiny


def test_extents_never_overlap_and_are_refused_only_when_they_do_not_fit(folder):
    pool, generator = KVPool(tiny.shape_of(folder), 100, torch.float32, torch.device("cpu")), random.Random(0)
    held, refusals = {}, 0
    for _ in range(1000):
        if held and generator.random() < 0.6:
            start = generator.choice(list(held))
            pool.release(start)
            del held[start]
            continue
        count, length = generator.randint(1, 4), generator.randint(1, 30)
        picture = "".join("#" if any(s <= slot < s + n for s, n in held.items()) else "." for slot in range(100))
        starts = pool.reserve(count, length)
        assert (starts is not None) == (picture.count("." * length) >= count)
        refusals += starts is None
        held |= dict.fromkeys(starts or [], length)
        slots = [slot for start, n in held.items() for slot in range(start, start + n)]
        assert len(set(slots) & set(range(100))) == len(slots)
    assert refusals > 20
