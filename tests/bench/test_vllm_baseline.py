"""Published figures came from these arguments to vLLM. Whoever changes them has to measure again."""

import os
import sys

from tests.bench import stand_in_vllm


def test_steps_and_decode_steps_are_timed_with_the_published_arguments(run_script, workloads, monkeypatch):
    engines = stand_in_vllm.record_engines(monkeypatch, stand_in_vllm)
    monkeypatch.setitem(sys.modules, "vllm", stand_in_vllm)
    monkeypatch.setitem(sys.modules, "vllm.platforms", stand_in_vllm)
    steps, decode = run_script("vllm_baseline", workloads, "tiny", "--decode-on", "tiny").lines

    [engine] = engines
    assert engine.model == str(workloads / "tiny/model")
    assert engine.settings == {
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "max_model_len": 760,
        "max_num_seqs": 256,
        "enable_prefix_caching": True,
        "async_scheduling": True,
        "gpu_memory_utilization": 0.85,
    }
    assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"
    engine.llm_engine.engine_core.shutdown.assert_called_once()

    sampling = dict(temperature=1.0, top_k=0, top_p=1.0, logprobs=0, flat_logprobs=True, detokenize=False)
    warm_up, timed, decoding = engine.calls[0], engine.calls[2:5], engine.calls[5:]
    assert [params for _, params in timed] == [sampling | {"max_tokens": 48, "n": 4, "stop_token_ids": [1]}] * 3
    assert len({tuple(prompt) for prompts, _ in [warm_up, *timed] for prompt in prompts}) == 16  # none is cached
    assert steps["tokens"] == [16 * stand_in_vllm.MOST_TOKENS] * 3

    assert list(decode["decode_step_ms"]) == ["1", "16", "64", "256"]
    assert [(len(prompts), params) for prompts, params in decoding] == [
        (batch, sampling | {"max_tokens": tokens, "ignore_eos": True})
        for batch in (1, 16, 64, 256)
        for tokens in (4, *[160, 32] * 3)
    ]
