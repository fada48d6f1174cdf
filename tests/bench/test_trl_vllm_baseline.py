"""The real TRL drives a stand-in for vLLM. Published figures came from the arguments that reach it."""

import torch

from tests.bench import stand_in_vllm


def test_steps_are_timed_after_a_warm_up(trl_on_cpu, run_script, workloads, monkeypatch):
    from trl.generation import vllm_generation

    engines = stand_in_vllm.record_engines(monkeypatch, vllm_generation)
    monkeypatch.setattr(vllm_generation, "is_vllm_available", lambda min_version=None: min_version is None)
    [result] = run_script("trl_vllm_baseline", "tiny", workloads / "tiny", "--steps", 2).lines

    [engine] = engines
    expected = {"gpu_memory_utilization": 0.2, "max_model_len": 80, "max_num_seqs": 16, "enable_sleep_mode": False}
    assert {name: engine.settings[name] for name in expected} == expected
    calls = [(len(prompts), params["max_tokens"], params["temperature"]) for prompts, params in engine.calls]
    assert calls == [(16, 48, 1.0)] * 3
    assert engine.reset_prefix_cache.call_count == 3  # each step gave vLLM new weights
    [[(_, weight)]] = engine.llm_engine.model_executor.driver_worker.model_runner.model.load_weights.call_args.args
    assert weight.dtype == torch.bfloat16

    assert result["tokens"] == [16 * stand_in_vllm.MOST_TOKENS] * 2
    assert 0 < result["sync_and_sampling_seconds"] < result["seconds_per_step"]
    assert not torch.distributed.is_initialized()


def test_a_micro_batch_that_does_not_divide_a_step_is_refused(trl_on_cpu, run_script, tmp_path):
    assert run_script("trl_vllm_baseline", "tiny", tmp_path, "--micro-batch", 5).exit == 2
