"""The sampler and the model, for use alone in one process. `minirl/__init__.py` lists what is public."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minirl import recipe
from minirl.config import Config
from minirl.data.dataset import Rows
from minirl.data.prompts import Prompts
from minirl.data.rows import Messages, Row
from minirl.engine import unsharded
from minirl.engine.ranks import Ranks
from minirl.episode import Episode, Episodes
from minirl.model.compiling import portable_kernels
from minirl.model.description import Description
from minirl.model.folder import write_model
from minirl.model.sources import find_sources, read_source
from minirl.planner import search
from minirl.planner.plan import ENOUGH_TOKENS, Machine, Setup
from minirl.rollout.rollout import new_episodes
from minirl.utils.errors import UserError

_ONE_FOR_EACH_PROMPT = {"rollout.group_size": 1, "rollout.prompts_per_step": 256}


def _device(device: torch.device | str | None) -> torch.device:
    return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device


def _current(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Make it the thread's current GPU, since streams, graphs and Triton's kernels go there wherever tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Model(nn.Module):
    """A language model from a folder or the hub. Called with episodes, it gives their log-probabilities."""

    def __init__(
        self, path: str | PathLike[str], *, device: torch.device | str | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self._source = read_source("model.path", str(path), language_model=True)
        self._files = self._source.files()  # the folder may be gone by the time of a save
        self._layout = self._source.weights(show_progress=False).read_layout()
        self.module = unsharded.load_module(self._source, dtype, _device(device))

    def forward(self, episodes: Sequence[Episode], *, temperature: float = 1.0) -> list[Tensor]:
        """Return the log-probabilities of each episode's sampled tokens, in fp32 and with gradients."""
        if any(len(episode.sampled) != len(episode.completion_ids) for episode in episodes):
            raise UserError("An episode's `sampled` needs True or False for each of its `completion_ids`.")
        weight = next(self.parameters())
        softmax = self._source.softmax(temperature, weight.device)
        # An episode's `group` promises a shared prompt, which those from separate calls of `sample` do not have.
        numbers: dict[tuple[int, ...], int] = {}
        groups = [numbers.setdefault(tuple(episode.prompt_ids), len(numbers)) for episode in episodes]
        sequences = replace(Episodes.of(episodes), groups=groups)
        model = unsharded.UnshardedModel("policy", self.module, softmax, Ranks(0, [0], weight.device), ENOUGH_TOKENS)
        is_fast = weight.is_cuda and weight.dtype != torch.float32 and torch.cuda.is_bf16_supported(False)
        kernels = contextlib.nullcontext() if is_fast or not weight.is_cuda else portable_kernels()
        logprobs: dict[int, Tensor] = {}
        with _current(weight.device), kernels:
            for batch in model.micro_batches(sequences, range(len(sequences))):
                parts = model.run(batch)[0].split(sequences.lengths[batch.rows].tolist())
                logprobs.update(zip(batch.rows, parts, strict=True))
        return [logprobs[row] for row in range(len(sequences))]

    def save(self, path: str | PathLike[str], *, dtype: torch.dtype | None = None) -> None:
        """Write a Hugging Face folder with the present weights, in their own dtype unless another is given."""
        folder, parameters = Path(path).expanduser().resolve(), dict(self.module.named_parameters())
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} already exists. Give another path.")
        dtype = dtype or next(self.parameters()).dtype
        source = replace(self._source, model_config=self.module.model.model_config)
        description = Description(self._files, source.config_changes(), source.tokenizer.end_ids, dtype)
        description = replace(description, layout=self._layout)
        write_model(folder, parameters, lambda name: parameters[name].detach(), description)


class Sampler:
    """Samples from a model's path, or from a `Config`'s as a run would: by its `rollout`, `data` and `system`."""

    def __init__(self, config: Config | str | PathLike[str], *, device: torch.device | str | None = None) -> None:
        if not isinstance(config, Config):
            config = recipe.configure(settings={"model.path": config, **_ONE_FOR_EACH_PROMPT})
        # A sampler needs no other model and no advantages, so only its own sections of the settings are checked.
        alone = recipe.configure(settings={"algorithm": "reinforce_pp", "loss.kl_coef": 0.0})
        rollout = replace(config.rollout, extra_rounds=0, extra_groups=0, routing_replay=False)
        alone = replace(alone, model=config.model, lora=config.lora, data=config.data, rollout=rollout)
        alone = replace(alone, system=config.system)
        self._config = config = recipe.checked(alone, "plan")
        self._source, self._device = find_sources(config)["policy"].merged(), _device(device)
        self._source.tokenizer.configure(config.data)
        machine = Machine.of(Ranks(0, [0], self._device))
        self._plan = search.plan_to_sample(
            Setup(config, {"policy": self._source.model_config}, machine, config.data.max_prompt_tokens)
        )
        self._plan.check_compiler()
        with _current(self._device), self._plan.kernels(self._device):
            self._sampler = unsharded.load_sampler(
                self._source, config.rollout, self._plan.capacity, self._plan.torch_dtype, self._device
            )

    def sample(
        self,
        prompts: Sequence[str | Messages],
        *,
        seed: int = 0,
        group_size: int | None = None,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> list[Episode]:
        """Return a group of episodes for each prompt, in order. The same seed gives the same episodes.

        The other arguments replace the `rollout` settings of their names, for this call.
        """
        given: dict[str, Any] = dict(group_size=group_size, max_new_tokens=max_new_tokens, stop=stop)
        given |= dict(temperature=temperature, top_p=top_p, top_k=top_k)
        more = {f"rollout.{name}": value for name, value in given.items() if value is not None}
        rollout = recipe.checked(self._config, "plan", more=more).rollout
        if isinstance(prompts, str):
            raise UserError("sample takes a list of prompts. Put this one in a list.")
        rows = Rows([[[Row({"prompt": prompt}, f"prompts[{number}]") for number, prompt in enumerate(prompts)]]])
        settings = replace(self._config.data, long_prompts="drop")
        prepared = Prompts(rows, self._source.tokenizer, settings, held_out=True, limit_is_set=False)
        if prepared.too_long:
            raise UserError(
                f"{prepared.too_long[0]} is longer than data.max_prompt_tokens = {prepared.limit}. "
                "Make the sampler with a higher one."
            )
        self._check_length(prepared.longest_read + rollout.max_new_tokens)
        episodes = new_episodes(dict(enumerate(prepared.sample)), rollout.group_size, seed)
        with _current(self._device), self._plan.kernels(self._device), contextlib.ExitStack() as stack:
            stack.enter_context(self._sampler.sampling_with(rollout))
            stack.callback(self._sampler.stop)  # so that an interrupted call leaves nothing to the next
            list(self._sampler.generate(episodes))
        return episodes

    def _check_length(self, length: int) -> None:
        if length > self._plan.kv_pool_tokens:
            raise UserError(
                f"A prompt and max_new_tokens make {length} tokens, which is more than the {self._plan.kv_pool_tokens} "
                "in this sampler's KV cache. Make the sampler from a config with this rollout.max_new_tokens."
            )

    def text(self, episode: Episode) -> str:
        """Return an episode's completion, without the end token."""
        return self._source.tokenizer.completion_text(episode.completion_ids)

    def load(self, model: Model) -> None:
        """From now on, sample with a copy of this model's present weights."""
        with _current(self._device), self._plan.kernels(self._device):
            self._sampler.load(model.module.named_parameters())
