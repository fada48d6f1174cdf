"""A stand-in for as much of vLLM as the baselines and TRL use. It records its calls, and samples no model."""

from types import SimpleNamespace
from unittest import mock

import torch

__version__ = "0.23.0"
current_platform = SimpleNamespace(get_device_name=lambda: "no GPU")
SamplingParams = dict
MOST_TOKENS = 5


class LLM:
    def __init__(self, model, **settings):
        self.model, self.settings, self.calls = model, settings, []
        self.llm_engine, self.reset_prefix_cache = mock.Mock(), mock.Mock()
        self.llm_engine.vllm_config.use_v2_model_runner = False
        self.llm_engine.vllm_config.compilation_config.max_cudagraph_capture_size = 512
        if settings.get("distributed_executor_backend") == "external_launcher":
            torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

    def generate(self, requests, sampling_params, use_tqdm):
        """Give every prompt `n` completions of MOST_TOKENS tokens, or of `max_tokens` if that is less."""
        prompts = [request["prompt_token_ids"] for request in requests]
        self.calls.append((prompts, sampling_params))
        token_ids = list(range(10, 10 + min(MOST_TOKENS, sampling_params["max_tokens"])))
        logprobs = [{token: SimpleNamespace(rank=1, logprob=-7.0)} for token in token_ids]
        outputs = [SimpleNamespace(token_ids=token_ids, logprobs=logprobs)] * sampling_params.get("n", 1)
        return [SimpleNamespace(prompt_token_ids=prompt, outputs=outputs) for prompt in prompts]


def record_engines(monkeypatch, module):
    """Put the stand-in in `module`, and return a list that gains each engine as it starts."""
    engines, engine_class = [], LLM

    def start(*arguments, **settings):
        engines.append(engine_class(*arguments, **settings))
        return engines[-1]

    monkeypatch.setattr(module, "LLM", start, raising=False)
    monkeypatch.setattr(module, "SamplingParams", SamplingParams, raising=False)
    return engines
