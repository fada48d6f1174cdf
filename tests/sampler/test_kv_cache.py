import itertools
import random

import torch

from minirl.sampler.kv_cache import MIN_HEADROOM, CompletionExtent, Extent, KVCache
from tests import tiny

SLOTS, STEPS = 2000, 30


def test_extents_keep_their_keys_as_they_grow_and_are_refused_only_when_they_do_not_fit(folder):
    cache = KVCache(tiny.model_config_of(folder), SLOTS, 1, torch.float32, torch.device("cpu"))
    generator = random.Random(0)
    tensors = [cache.next_tokens, *(tensor[:, 0, 0] for tensor in cache.tensors)]
    held, written, serial, moves, refusals = [], {}, itertools.count(1), 0, 0
    for _ in range(600):
        if held and generator.random() < 0.4:
            held.remove(generator.choice(held))
        if generator.random() < 0.4:
            prefix = Extent(*[generator.choice([0, 5, 100])] * 2)
            held += [
                CompletionExtent(generator.randint(40, 900), generator.randint(0, 39), prefix=prefix) for _ in range(2)
            ]
        before = {extent: extent.start for extent in with_prefixes(held) if extent.capacity}
        while not cache.allocate(held, STEPS):
            assert sum(min(extent.max_length, extent.length + MIN_HEADROOM) for extent in with_prefixes(held)) > SLOTS
            held.pop()
            refusals += 1
        moves += sum(start != extent.start for extent, start in before.items())

        slots = [slot for extent in with_prefixes(held) for slot in range(extent.start, extent.start + extent.capacity)]
        assert len(set(slots) & set(range(SLOTS))) == len(slots)
        for extent in with_prefixes(held):
            expected = written.setdefault(extent, [])
            assert all(tensor[extent.start :][: len(expected)].tolist() == expected for tensor in tensors)
            extent.length = min(extent.max_length, extent.length + STEPS)
            assert extent.length <= extent.capacity
            expected += itertools.islice(serial, extent.length - len(expected))
            for tensor in tensors:
                tensor[extent.start :][: len(expected)] = torch.tensor(expected)
    assert min(moves, refusals) > 50


def with_prefixes(completions):
    return [*completions, *{completion.prefix for completion in completions}]
