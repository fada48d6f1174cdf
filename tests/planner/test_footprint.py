"""The planner's constants, beside what torch's profiler sees allocated."""

import json
from dataclasses import replace

import pytest
import torch

import minirl
from minirl.model import head, kept_head
from minirl.planner import search
from minirl.planner.footprint import footprint, portable_logit_bytes
from minirl.planner.plan import Machine, Setup
from tests import tiny


@pytest.mark.parametrize("module", [head, kept_head])
@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("learns", [False, True])
def test_the_portable_head_takes_what_is_planned_for_a_logit(tmp_path, module, with_entropy, learns):
    tokens, vocab_size = 64, 4096  # one chunk, beside which all else is small
    hidden, weight = (torch.randn(rows, 2, dtype=torch.float16, requires_grad=True) for rows in (tokens, vocab_size))
    softmax = head.Softmax(0.7, range(vocab_size), vocab_size, hidden.device, with_entropy)
    with torch.profiler.profile(profile_memory=True) as profiler, torch.set_grad_enabled(learns):
        total = sum(module.token_logprobs(hidden, weight, torch.arange(tokens), softmax)).sum()
        if learns:
            total.backward()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    allocated = [event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]"]
    per_logit = (max(allocated) - min(allocated)) / (tokens * vocab_size)
    assert per_logit == pytest.approx(portable_logit_bytes(learns, with_entropy), abs=0.25)


@pytest.mark.parametrize(("attention", "more_for_a_logit"), [("portable", 8), ("flash", 0)])
def test_an_entropy_bonus_adds_two_fp32_chunks_to_a_portable_plan(folder, attention, more_for_a_logit):
    vocab_size = 100_000  # the head then outweighs the layers, and most of all in a scoring pass, which has more tokens
    settings = {"model.path": folder, "rollout.max_new_tokens": 9, "system.micro_batch_tokens": 256}
    settings |= {"system.attention": attention, "system.head_logits": "recompute"}
    models = {"policy": replace(tiny.model_config_of(folder), vocab_size=vocab_size)}
    activations = []
    for entropy_coef in (0.0, 0.01):
        config = minirl.configure(settings=settings | {"loss.entropy_coef": entropy_coef})
        plan = search.make_plan(setup := Setup(config, models, Machine.described(1, 1, 80, 99), 20))
        activations.append(footprint(setup, plan).phases["update"]["activations"])
    assert activations[1] - activations[0] == more_for_a_logit * plan.scoring_tokens * vocab_size
