"""The planner's constants, beside what torch's profiler sees allocated."""

import json

import pytest
import torch

from minirl.model import head, kept_head
from minirl.planner.footprint import portable_logit_bytes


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
