"""Every setting, as one tree of dataclasses. `recipe.py` fills it from TOML and flags."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from minirl.errors import UserError

Auto = Literal["auto"]
Gather = Literal["update", "block"]
Reduce = Literal["update", "micro_batch"]
Sharding = Literal["full", "hybrid"]
Average = Literal["token", "sequence", "constant"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The model to train."""

    path: str = ""
    """A Hugging Face folder or hub name: Llama, SmolLM2, Qwen2, Qwen2.5, Qwen3 or Mistral."""


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Where prompts come from."""

    train: tuple[str, ...] = ()
    """JSON Lines files. A row has a `prompt`, and any columns that the rewards need."""
    eval: tuple[str, ...] = ()
    """Held-out files of the same form."""
    max_prompt_tokens: int = 1024
    """The longest prompt, counted after the chat template."""
    long_prompts: Literal["drop", "refuse"] = "drop"
    """Whether a longer prompt is dropped and counted, or stops the run. None is ever cut."""


@dataclass(frozen=True, kw_only=True)
class RolloutConfig:
    """How completions are sampled."""

    prompts_per_step: int = 32
    """Prompts in a step, over all ranks."""
    group_size: int = 8
    """Completions for each prompt."""
    max_new_tokens: int = 1024
    """The longest completion, its end token included."""
    temperature: float = 1.0
    """Divides the logits, in sampling and in training. 0 is greedy."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that together reach this probability. 1 is off."""
    top_k: int = 0
    """Sample from this many of the likeliest tokens. 0 is off."""


@dataclass(frozen=True, kw_only=True)
class RewardConfig:
    """How completions are scored."""

    functions: tuple[str, ...] = ()
    """Each is `file.py:name` or `module:name`. The reward is their weighted sum."""
    weights: tuple[float, ...] = ()
    """One for each function. Empty means 1 for all."""
    timeout_seconds: float = 30.0
    """The time limit for one call."""
    workers: int = 4
    """Processes that run the functions, on each rank."""
    truncation_penalty: float = 0.0
    """Taken from the reward of an episode that `max_new_tokens` cut off."""


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    """What is minimised."""

    kl_coef: float = 0.0
    """The weight of the KL term against the starting model. At 0 no reference is loaded."""
    average: Average = "token"
    """Average over all tokens, over each episode first, or over episodes x `max_new_tokens`."""
    truncated: Literal["keep", "drop"] = "keep"
    """Whether an episode that was cut off stays in the loss."""


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    """AdamW, with fp32 weights and state."""

    lr: float = 1e-6
    """The learning rate."""
    betas: tuple[float, float] = (0.9, 0.999)
    """The decay of Adam's two moments."""
    weight_decay: float = 0.0
    """Applies to matrices, not to biases or norms."""
    max_grad_norm: float = 1.0
    """A longer gradient is scaled down to this norm. 0 is off."""


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """How long to train, and what to keep."""

    dir: str = ""
    """The run folder. Empty means `runs/` and the recipe's name, in the current folder."""
    steps: int = 500
    """Steps to train for. The data is reshuffled and used again as often as needed."""
    seed: int = 0
    """Decides the order of prompts and every sampled token."""
    eval_every: int = 50
    """Steps between evaluations, beside those before the first step and after the last. 0: only those."""
    save_every: int = 50
    """Steps between checkpoints, beside those at the end and on a stop. 0: only those."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints to keep. With 0, none is saved."""
    keep_best: int = 0
    """How many with the highest `eval_reward` to keep as well. Above 0, each evaluation saves one."""
    log_samples: int = 32
    """Episodes written to `samples.jsonl` in each step."""
    export_dtype: Auto | Literal["float32", "bfloat16"] = "auto"
    """The dtype of `model/`. By default the one that the run computed in."""


@dataclass(frozen=True, kw_only=True)
class SystemConfig:
    """How the machines are used. These change results by rounding at most."""

    sharding: Sharding = "full"
    """Shard over all ranks, or (hybrid) within each node, with a replica on every node."""
    gather: Auto | Gather = "auto"
    """Gather each block's weights once for an update, or around each use to save memory."""
    reduce: Auto | Reduce = "auto"
    """Reduce gradients once for an update, or after each micro-batch to save memory."""
    micro_batch_tokens: Auto | int = "auto"
    """The most tokens in one forward pass."""
    activation_checkpointing: Literal["auto", "all"] | int = "auto"
    """How many blocks compute their activations again in the backward pass, to save memory."""
    decode_batch: Auto | int = "auto"
    """The most sequences that a rank decodes at once."""
    kv_pool_tokens: Auto | int = "auto"
    """The size of each rank's KV pool."""
    stall_seconds: float = 120.0
    """End the job, and name the cause, after this long without progress. 0 is off, for debuggers."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """Train a language model. Flags override the recipe, which is a TOML file or a shipped name."""

    algorithm: Literal["grpo"] = "grpo"
    """The training method."""
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    run: RunConfig = field(default_factory=RunConfig)
    system: SystemConfig = field(default_factory=SystemConfig)


def flatten(config: Config) -> dict[str, Any]:
    """The settings by dotted name."""
    return dotted(asdict(config))


def dotted(tree: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat.update({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            flat[name] = value
    return flat


# Every number must be finite and at least 0, but for these.
_LEAST = {
    "data.max_prompt_tokens": 1,
    "rollout.prompts_per_step": 1,
    "rollout.max_new_tokens": 1,
    "reward.weights": -math.inf,
    "reward.workers": 1,
    "system.micro_batch_tokens": 1,
    "system.decode_batch": 1,
    "system.kv_pool_tokens": 1,
}


def check(config: Config) -> None:
    """Refuse settings that cannot work, as far as they alone tell."""
    settings = flatten(config)
    for name in ("model.path", "data.train", "reward.functions"):
        if not settings[name]:
            raise UserError(f"{name} is not set. Give --{name}, or a recipe first, such as quickstart.")

    def require(name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise UserError(f"{name} is {settings[name]}, but must be {rule}.")

    for name, value in settings.items():
        least = _LEAST.get(name, 0)
        for number in value if isinstance(value, tuple) else [value]:
            if not isinstance(number, str):
                require(name, abs(number) < math.inf, "finite")
                require(name, number >= least, f"at least {least}")

    rollout, reward = config.rollout, config.reward
    require("rollout.group_size", rollout.group_size >= 2, "at least 2: grpo compares a prompt's completions")
    require("rollout.top_p", 0 < rollout.top_p <= 1, "above 0 and at most 1")
    require("rollout.temperature", not 0 < rollout.temperature < 1e-6, "0 for greedy, or at least 1e-6")
    require("reward.timeout_seconds", 0 < reward.timeout_seconds <= 1e6, "above 0 and at most 1,000,000")
    require("reward.weights", len(reward.weights) in (0, len(reward.functions)), "one for each function")
    require("system.stall_seconds", not 0 < config.system.stall_seconds < 3, "0 for off, or at least 3")
    keeps_best = config.run.keep_best == 0 or bool(config.data.eval and config.run.keep_checkpoints)
    require("run.keep_best", keeps_best, "0 unless data.eval is set and run.keep_checkpoints is above 0")
    require("optim.betas", max(config.optim.betas) < 1, "below 1")
