"""Every setting, as one tree of dataclasses. `recipe.py` fills it from TOML and flags.

A new setting is one field here, with a docstring. Its flag, its checks and its row in the manual (`make docs`) follow
from that field. The defaults are GRPO's, and `algorithms.py` lists what each other algorithm changes.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Annotated, Any, Literal, TypeVar, get_args

from tyro.conf import Suppress

from minirl.algorithms import ALGORITHMS, UPDATE_PHASES, Algorithm, Method, model_settings, shares_policys_base
from minirl.utils.limits import MAX_EPOCHS, MAX_LORA_RANK, MAX_WORKERS

_Value = TypeVar("_Value")
Auto = Literal["auto"]
Gather = Literal["update", "block"]
Reduce = Literal["update", "micro_batch"]
Sharding = Literal["full", "hybrid"]
Dtype = Literal["float32", "bfloat16", "float16"]
Kernels = Literal["flash", "portable"]
Place = Literal["card", "host"]
Tenure = Literal["keep", "release"]
HeadLogits = Literal["keep", "recompute"]
Average = Literal["token", "sequence", "constant"]
LoraTarget = Literal[
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
    "gate_proj",
    "up_proj",
    "down_proj",
    "input_linear",
    "output_linear",
    "in_proj_qkv",
    "in_proj_z",
    "in_proj_b",
    "in_proj_a",
    "out_proj",
]
_LORA_RATE_FACTOR = 10  # on the default rates, as "LoRA Without Regret" advises (Schulman et al., 2025)
_ADVANTAGES = ("z_score", "group_mean", "leave_one_out", "whitened_return", "gae", "teacher")
_SURROGATES = ("clip", "sequence_clip", "capped_weight")


@dataclass(frozen=True)
class Setting:
    """What is known of a setting, beside its value. `setting(default, ...)` takes any of these after the first two."""

    type: Any
    default: Any
    at_least: float = 0
    """This and the next three bound each of its numbers, which also have to be finite."""
    above: float = -math.inf
    at_most: float = math.inf
    below: float = math.inf
    zero_means: str = ""
    """If this is set, 0 is allowed outside the bounds."""
    hint: str = ""
    """What else to tell a user whose value is refused."""
    path: Literal["model", "rows", "function", "file", "folder", "checkpoint"] | None = None
    """What its paths lead to. They are made absolute as they are read."""
    keywords: tuple[str, ...] = ()
    """The values that are not paths."""
    is_table: bool = False
    """Whether its entries are NAME=VALUE."""
    is_secret: bool = False
    """Whether it can hold keys, so that no message may show its value."""
    follows_rows: bool = False
    """Whether a run chooses it from the lengths of its rows, unless it is set."""
    used_if: Callable[["Config"], bool] = lambda config: True
    """Whether it has any effect, given the other settings."""
    despite_section: bool = False
    """Whether `used_if` decides alone. Otherwise its section's has to hold too."""
    may_change: bool | Callable[[Any, Any], bool] = False
    """Whether a resume may change it, maybe as a function of the old and the new value."""
    mends: bool = False
    """Whether a resume may change it to mend the run. What the run learns then changes, but its stored state holds."""


def setting(default: _Value, **traits: Any) -> _Value:
    """Declare a field with some of `Setting`'s traits. Those of a section hold for all of its settings."""
    return field(default=default, metadata=traits)


def _is_rl(config: "Config") -> bool:
    return not config.method.is_supervised


def _is_supervised(config: "Config") -> bool:
    return config.method.is_supervised


def _evaluates_by_sampling(config: "Config") -> bool:
    return _is_rl(config) and config.data.holds_out


def _has_turns(config: "Config") -> bool:
    return _is_rl(config) and config.environment.is_set


def _has_critic(config: "Config") -> bool:
    return "critic" in model_settings(config)


def _has_teacher(config: "Config") -> bool:
    return "teacher" in model_settings(config)


def _has_reference(config: "Config") -> bool:
    return "reference" in model_settings(config)


def _has_frozen_models(config: "Config") -> bool:
    return any(role not in UPDATE_PHASES and not shares_policys_base(config, role) for role in model_settings(config))


def _has_lora(config: "Config") -> bool:
    return config.lora.is_on


def _learns_from_rewards(config: "Config") -> bool:
    return config.loss.advantage != "teacher"


def _clips(config: "Config") -> bool:
    return config.loss.surrogate != "capped_weight"


def _caps(config: "Config") -> bool:
    return config.loss.surrogate not in ("clip", "sequence_clip")


def _refused_before(before: str, now: str) -> bool:
    """Return whether the run has refused long prompts so far, which shows that it has met none."""
    return before == "refuse"


def _only_hides_more(before: tuple[str, ...], now: tuple[str, ...]) -> bool:
    """Return whether `data.columns` has gained only NAME= entries, which let a run go on past a refused row."""
    return [entry for entry in now if entry in before or not entry.rstrip().endswith("=")] == list(before)


def _have_same_names(before: str | tuple[str, ...], now: str | tuple[str, ...]) -> bool:
    """Return whether these are the same functions, wherever their files have moved."""
    return [spec.rpartition(":")[2] for spec in entries(before)] == [spec.rpartition(":")[2] for spec in entries(now)]


def _are_both_set(before: str, now: str) -> bool:
    return bool(before and now)


def _are_same_checkpoint(before: str, now: str) -> bool:
    """Return whether both paths end in the same RUN/checkpoints/step-N, wherever that run has moved."""
    return before.split("/")[-3:] == now.split("/")[-3:]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The model to train."""

    path: str = setting("", path="model", may_change=True)
    """A folder, a checkpoint, an adapter, or NAME[@REVISION] on the hub. docs/models.md lists the families."""
    reference: str = setting("", path="model", may_change=_are_both_set, used_if=_has_reference)
    """The model that KL or DPO is held against. It needs the policy's token ids. Empty means `model.path`."""
    teacher: str = setting("", path="model", may_change=True, used_if=_has_teacher)
    """The model to distil from. It needs the policy's tokens at the same ids."""


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """Train small adapters, and leave the model's own weights frozen."""

    rank: int = setting(0, at_most=MAX_LORA_RANK)
    """The adapters' rank. 0 is off, unless `path` is set. LoRA's default learning rates are ten times higher."""
    alpha: float = setting(32.0, above=0, used_if=_has_lora)
    """An adapter's output is multiplied by alpha / rank."""
    targets: tuple[LoraTarget, ...] = setting(get_args(LoraTarget), hint="Leave it out for all", used_if=_has_lora)
    """The linear layers of each block that get an adapter. By default all that it has."""
    path: str = setting("", path="model", may_change=_are_both_set)
    """A PEFT adapter to start from, as a folder or hub name. It gives the rank, alpha and targets."""

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.path)


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Where rows come from."""

    train: tuple[str, ...] = setting((), path="rows", may_change=True)
    """Sources: JSON Lines, JSON, CSV, TSV or Parquet files, patterns, names on the hub, or `file.py:name`."""
    weights: tuple[float, ...] = ()
    """Each source's share of the rows drawn. Empty joins them, so that every row counts alike."""
    shuffle: bool = True
    """Whether each pass over the rows has a new order, or else the sources' own."""
    eval: tuple[str, ...] = setting((), path="rows", may_change=True)
    """Held-out sources."""
    eval_fraction: float = setting(0.0, below=1)
    """In place of `eval`: the share of the training rows to hold out."""
    eval_split: Literal["prompts", "rows"] = setting("prompts", used_if=lambda config: config.data.eval_fraction > 0)
    """`eval_fraction` takes whole prompts, the same for every seed, or single rows that `run.seed` chooses."""
    columns: tuple[str, ...] = setting((), is_table=True, may_change=_only_hides_more)
    """NAME=COLUMN names a column, NAME=A+B joins two, and NAME= hides one. A row takes its first entry for a name."""
    system: str = ""
    """A system message for the rows that have none."""
    instruction: str = ""
    """Added to each row's last user message, after a blank line."""
    template: str = setting("", path="file", keywords=("none",), may_change=True)
    """A Jinja file to replace the model's chat template, or `none` for plain text."""
    template_options: tuple[str, ...] = setting((), is_table=True)
    """NAME=VALUE sets a variable of the template, as in enable_thinking=false."""
    max_prompt_tokens: int = setting(1024, at_least=1, follows_rows=True, used_if=_is_rl)
    """The longest prompt, counted after the chat template. Unless it is given, a run's follows its rows."""
    long_prompts: Literal["drop", "refuse"] = setting("drop", used_if=_is_rl, may_change=_refused_before)
    """Whether a longer prompt is dropped and counted, or stops the run. None is ever cut."""
    max_tokens: int = setting(4096, at_least=2, follows_rows=True, used_if=_is_supervised)
    """The longest sequence. `sft` cuts a longer one, and a pair is dropped. Unless given, it follows the rows."""
    tokens_per_step: int = setting(32768, at_least=1, used_if=_is_supervised)
    """Tokens in the mean step of a supervised run, over all ranks."""

    @property
    def holds_out(self) -> bool:
        return bool(self.eval or self.eval_fraction)


@dataclass(frozen=True, kw_only=True)
class RolloutConfig:
    """How completions are sampled."""

    prompts_per_step: int = setting(32, at_least=1)
    """Prompts in a step, over all ranks."""
    group_size: int = setting(8, at_least=1)
    """Completions for each prompt."""
    max_new_tokens: int = setting(1024, at_least=1)
    """The longest completion, with its end token, and with all its turns and observations."""
    temperature: float = setting(1.0, at_least=1e-6, zero_means="greedy")
    """Divides the logits, in sampling and in training. 0 is greedy."""
    top_p: float = setting(1.0, above=0, at_most=1)
    """Sample from the likeliest tokens that together reach this probability. 1 is off."""
    top_k: int = 0
    """Sample from this many of the likeliest tokens. 0 is off."""
    stop: tuple[str, ...] = ()
    """A turn ends with the token that completes one of these strings. That token is kept."""
    weights: Literal["exact", "int8"] = setting("exact", mends=True)
    """Whether the sampler has the trainer's own weights, or its matrices in 8 bits, which changes the samples."""
    routing_replay: bool = setting(True, mends=True)
    """In a mixture of experts, whether the trainer sends each token through the experts that the sampler chose."""
    extra_rounds: int = 0
    """Dynamic sampling: the most further rounds of prompts in a step, to replace groups with all rewards equal."""
    extra_groups: Auto | int = 0
    """Partial rollouts: groups in flight beyond a step's. 0 is off, and auto samples max_staleness steps ahead."""
    max_staleness: int = setting(4, used_if=lambda config: config.rollout.extra_groups != 0)
    """With partial rollouts, the most steps from a token's sampling to its training."""

    @property
    def samples_ahead(self) -> bool:
        """Whether one step samples the groups of the next `max_staleness` steps too, to their end."""
        return self.extra_groups == "auto"

    @property
    def max_extra_groups(self) -> int:
        """The most extra groups that can each be trained on within `max_staleness` steps."""
        return self.prompts_per_step * self.max_staleness

    @property
    def groups_in_flight(self) -> int:
        """The groups that are sampled at a time, over all ranks."""
        extra = self.max_extra_groups if self.extra_groups == "auto" else self.extra_groups
        return self.prompts_per_step + extra


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """How the held-out prompts are sampled during a run. `"rollout"` takes that section's value."""

    samples: int = setting(1, at_least=1)
    """Completions for each prompt: the k of avg@k and pass@k."""
    temperature: Literal["rollout"] | float = setting("rollout", at_least=1e-6, zero_means="greedy")
    """Divides the logits. 0 is greedy."""
    top_p: Literal["rollout"] | float = setting("rollout", above=0, at_most=1)
    """Sample from the likeliest tokens that together reach this probability. 1 is off."""
    max_new_tokens: Literal["rollout"] | int = setting("rollout", at_least=1)
    """The longest completion."""


@dataclass(frozen=True, kw_only=True)
class RewardConfig:
    """How completions are scored."""

    functions: tuple[str, ...] = setting((), path="function", may_change=_have_same_names)
    """Each is a built-in's name, `file.py:name` or `module:name`. The reward is their weighted sum."""
    weights: tuple[float, ...] = setting((), at_least=-math.inf)
    """A weight for each function. Empty means 1 for all."""
    arguments: tuple[str, ...] = setting((), is_table=True, is_secret=True, mends=True)
    """NAME=VALUE is an argument for the functions, in each row that has no column of that name."""
    model: str = setting("", path="model", may_change=True)
    """A one-label classifier or a value-head model, as a folder or hub name. Its score is added to the functions'."""
    model_weight: float = setting(1.0, at_least=-math.inf, used_if=lambda config: bool(config.reward.model))
    """The weight of the reward model's score."""
    on_failure: Literal["lowest", "drop"] = setting("lowest", mends=True)
    """Whether an episode on which a function, the environment or the model fails scores lowest, or is left out."""
    timeout_seconds: float = setting(30.0, above=0, at_most=1_000_000, may_change=True)
    """The time limit for one call of a function."""
    workers: int = setting(4, at_least=1, at_most=MAX_WORKERS, may_change=True)
    """Processes that run the functions, on each rank."""
    concurrency: int = setting(32, at_least=1, may_change=True)
    """The most calls of async functions that are under way at once, on each rank."""
    truncation_penalty: float = setting(0.0, used_if=_learns_from_rewards)
    """Taken from the reward of an episode that `max_new_tokens` cut off, and that so has no end token."""
    overlong_penalty: float = setting(0.0, used_if=_learns_from_rewards)
    """Taken in full at `max_new_tokens`, and falling in a line to nothing at 80% of that length."""
    whiten: bool = setting(False, used_if=_learns_from_rewards)
    """Give each step's rewards mean 0 and variance 1, after the penalties and before the KL term."""


@dataclass(frozen=True, kw_only=True)
class EnvironmentConfig:
    """What answers the assistant's turns. With no function, tools or class, an episode has one turn."""

    function: str = setting("", path="function", may_change=_have_same_names, used_if=_is_rl)
    """`file.py:name` or `module:name`. It gets each turn, and gives the next messages or the end."""
    tools: tuple[str, ...] = setting((), path="function", may_change=_have_same_names)
    """In place of `function`, typed functions that the model may call. With `sft`, they are only described to it."""
    factory: str = setting("", path="function", may_change=_have_same_names)
    """In place of both, a class as `file.py:name`. Each episode has an instance, from `reset` to `close`."""
    max_turns: int = setting(8, at_least=1, used_if=_has_turns)
    """The most turns of the assistant in an episode."""
    max_turn_tokens: int = setting(0, used_if=_has_turns)
    """The longest turn of the assistant. One that reaches it is cut off, and ends its episode. 0 is off."""
    max_observation_characters: int = setting(4000, at_least=1, used_if=_has_turns)
    """A longer message from the environment is cut there."""
    timeout_seconds: float = setting(
        30.0, above=0, at_most=1_000_000, may_change=True, used_if=lambda config: config.environment.is_set
    )
    """The time limit for answering one turn, and for any other call of an instance."""
    workers: int = setting(4, at_least=1, at_most=MAX_WORKERS, may_change=True)
    """Processes that run the environment, on each rank."""
    concurrency: Auto | int = setting("auto", at_least=1, may_change=True)
    """On each rank, the most live instances, by default all, or the most async turns being answered, by default 32."""

    @property
    def is_set(self) -> bool:
        return bool(self.function or self.tools or self.factory)

    @property
    def gives_rewards(self) -> bool:
        return bool(self.function or self.factory)

    @property
    def first_observation_tokens(self) -> int:
        """The room that a prompt needs for what `reset` may add, at two characters a token."""
        return self.max_observation_characters // 2 if self.factory else 0


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    """What is minimised."""

    advantage: str = setting("z_score", path="function", keywords=_ADVANTAGES, may_change=_have_same_names)
    """`z_score`, `group_mean`, `leave_one_out`, `whitened_return`, `gae` (with a critic), `teacher`, `file.py:name`."""
    gamma: float = setting(1.0, at_most=1, used_if=lambda config: config.loss.advantage in ("gae", "whitened_return"))
    """The discount for each token, in `gae` and `whitened_return`."""
    gae_lambda: float = setting(1.0, at_most=1, used_if=_has_critic)
    """At 1 `gae` uses whole returns. Lower values lean more on the critic."""
    surrogate: str = setting("clip", path="function", keywords=_SURROGATES, may_change=_have_same_names)
    """`clip` each token's ratio, `sequence_clip` each episode's, use it as a `capped_weight`, or `file.py:name`."""
    clip_low: float = setting(0.2, at_most=1, hint="It is a distance from 1", used_if=_clips)
    """How far below 1 the ratio is clipped."""
    clip_high: float = setting(0.2, used_if=_clips)
    """How far above 1 the ratio is clipped."""
    dual_clip: float = setting(0.0, above=1, zero_means="off", used_if=_clips)
    """Where the advantage is negative, the highest ratio that counts. 3 is usual, and 0 is off."""
    weight_cap: float = setting(5.0, at_least=1, used_if=_caps)
    """The cap in `capped_weight`."""
    average: Average = "token"
    """Average over all tokens, over each episode first, or over episodes x `max_new_tokens`."""
    truncated: Literal["keep", "drop"] = "keep"
    """Whether an episode that was cut off stays in the loss."""
    kl_coef: float = 0.0
    """The weight of the KL term against `model.reference`. At 0 a built-in loss loads no reference."""
    kl_in: Literal["loss", "reward"] = setting("loss", used_if=lambda config: config.loss.kl_coef > 0)
    """Whether the KL term is added to the loss, or taken from each token's reward."""
    kl_target: float = 0.0
    """Above 0, `kl_coef` adapts to hold the logged `kl` near this."""
    kl_horizon: int = setting(10000, at_least=1, used_if=lambda config: config.loss.kl_target > 0)
    """The number of episodes over which `kl_coef` adapts by up to a fifth."""
    entropy_coef: float = 0.0
    """The weight of the entropy bonus."""
    dpo_beta: float = setting(0.1, above=0, used_if=lambda config: config.method.loss == "dpo", despite_section=True)
    """In `dpo`, the factor on the log-ratio to the reference. A higher one keeps the policy closer to it."""

    @property
    def has_kl_penalty(self) -> bool:
        """Whether the KL term is taken from the rewards."""
        return self.kl_coef > 0 and self.kl_in == "reward"

    @property
    def has_custom_advantage(self) -> bool:
        """Whether `advantage` is a function of the user's."""
        return self.advantage not in _ADVANTAGES

    @property
    def has_custom_surrogate(self) -> bool:
        """Whether `surrogate` is a function of the user's."""
        return self.surrogate not in _SURROGATES


@dataclass(frozen=True, kw_only=True)
class CriticConfig:
    """PPO's value model. Its other optimizer settings are the policy's."""

    path: str = setting("policy", path="model", keywords=("policy", "reward_model"), may_change=True)
    """What the critic starts from: `policy`, `reward_model`, or a folder or hub name with the policy's vocabulary."""
    lr: float = setting(1e-5, mends=True)
    """The critic's learning rate."""
    warmup_steps: float = 0.0
    """As `optim.warmup_steps`, for the critic."""
    solo_steps: int = 0
    """Steps at the start in which only the critic learns. The policy's schedule begins after them."""
    value_clip: float = setting(0.5, above=0, hint="A large one turns clipping off")
    """How far a value may move within a step before it is clipped."""


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    """AdamW, over fp32 weights."""

    lr: float = setting(1e-6, mends=True)
    """The learning rate, at its highest."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up the rate stays, or falls to 0 at the end of the run."""
    warmup_steps: float = 0.0
    """Steps in which the rate rises from 0. Below 1, it is a share of all steps."""
    mini_batches: int = setting(1, at_least=1, used_if=_is_rl)
    """The number of updates into which an RL step's groups are divided."""
    ppo_epochs: int = setting(1, at_least=1, used_if=_is_rl)
    """Passes over an RL step's episodes, each divided anew."""
    betas: tuple[float, float] = setting((0.9, 0.999), below=1)
    """The decay of Adam's two moments."""
    weight_decay: float = 0.0
    """The weight decay of matrices. It does not apply to biases or norms."""
    max_grad_norm: float = 1.0
    """A longer gradient is scaled down to this norm. 0 is off."""
    state: Literal["float32", "8bit"] = "float32"
    """How Adam's two moments are stored. 8 bits take a quarter of the memory, and change the updates a little."""

    @property
    def updates_per_step(self) -> int:
        return self.mini_batches * self.ppo_epochs


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """How long to train, and what to keep."""

    dir: str = setting("", path="folder")
    """The run folder. Empty means `runs/` and the recipe's name, in the current folder."""
    resume_from: str = setting("", path="checkpoint", may_change=_are_same_checkpoint)
    """A checkpoint's folder. A new run goes on from it, and keeps its run's settings where no others are given."""
    steps: int = 500
    """Steps to train for. The data is reshuffled and used again as often as needed."""
    epochs: float = setting(0.0, at_most=MAX_EPOCHS)
    """Above 0, this many passes over the data decide `steps`. Supervised runs take 3, unless `steps` is given."""
    seed: int = setting(0, may_change=False)
    """Decides the order of rows, and every sampled token."""
    eval_every: int = 50
    """Steps between evaluations, beside those before the first step and after the last. 0: only those."""
    save_every: int = 50
    """Steps between checkpoints, beside those at the end and on a stop. 0: only those."""
    save_minutes: float = 20.0
    """The longest time between checkpoints, checked after each step. 0 is off."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints to keep. With 0, none is saved."""
    keep_best: int = setting(1, used_if=lambda config: config.data.holds_out and config.run.keep_checkpoints > 0)
    """With held-out rows, how many with the best evaluation to keep as well. Above 0, each evaluation saves one."""
    log_samples: int = setting(32, used_if=_is_rl)
    """Episodes written to `samples.jsonl` in each step."""
    show_sample_every: int = setting(10, used_if=_is_rl)
    """Steps between completions on the console, from the first. 0 is off."""
    loggers: tuple[Literal["wandb", "tensorboard"], ...] = ()
    """Where the metrics go, beside `metrics.jsonl`."""
    trace_step: int = setting(0, used_if=lambda config: not config.run.trial_steps)
    """Above 0, the step of which rank 0 writes a torch profiler trace, as `trace.json`."""
    export_dtype: Auto | Dtype = "auto"
    """The dtype of `model/`. By default the one that the run computed in."""
    hub_repo: str = ""
    """OWNER/NAME on the hub, to upload `model/` to at the end. The token is checked at the start."""
    hub_private: bool = setting(True, used_if=lambda config: bool(config.run.hub_repo))
    """Whether `hub_repo` has to be private. A new one is made so, and a public one is refused."""
    trial_steps: int = 0
    """Above 0, only take this many steps at maximum lengths, with random weights and made-up rows, and save nothing."""


@dataclass(frozen=True, kw_only=True)
class SystemConfig:
    """How the machines are used. These change results by rounding at most, except with a number of extra groups."""

    sharding: Sharding = "full"
    """Shard over all ranks, or (hybrid) within each node, with a replica on every node."""
    dtype: Auto | Dtype = "auto"
    """The dtype to compute in. By default bf16 on a GPU, fp16 with loss scaling on an older one, and fp32 on a CPU."""
    attention: Auto | Kernels = "auto"
    """Flash attention with compiled code and CUDA graphs, or plain operators that run on any GPU."""
    gather: Auto | Gather = "auto"
    """Gather each layer's weights once for an update, or (block) around each use to save memory."""
    reduce: Auto | Reduce = "auto"
    """Reduce gradients once for an update, or after each micro-batch to save memory. One rank alone does neither."""
    micro_batch_tokens: Auto | int = setting("auto", at_least=1)
    """The most tokens in one backward pass. A pass with no gradient takes up to three times as many."""
    activation_checkpointing: Literal["auto", "all"] | int = "auto"
    """How many layers compute their activations again in the backward pass, to save memory."""
    decode_batch: Auto | int = setting("auto", at_least=1, used_if=_is_rl)
    """The most sequences that a rank decodes at once."""
    kv_pool_tokens: Auto | int = setting("auto", at_least=1, used_if=_is_rl)
    """The size of each rank's KV cache, in tokens."""
    sampler_memory: Auto | Tenure = setting("auto", used_if=_is_rl)
    """Whether the sampler keeps its weights and its KV cache while the models score and learn."""
    optimizer_state: Auto | Place = "auto"
    """Whether Adam's moments stay on the GPU (card), or stream through it from the host in each update."""
    frozen_models: Auto | Place = setting("auto", used_if=_has_frozen_models)
    """Whether the reference, reward model and teacher wait on the GPU (card) or the host between their passes."""
    head_logits: Auto | HeadLogits = "auto"
    """Whether the head keeps its softmax for the backward pass, or computes the logits again to save memory."""
    memory_limit_gib: float = 0.0
    """The most memory that torch may reserve on each GPU. 0 means all that is free."""
    stall_seconds: float = setting(120.0, at_least=3, zero_means="off")
    """End the job, and name the cause, after this long without progress. 0 is off, for debuggers."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """Train a language model. Flags override the recipe, which is a TOML file or a shipped name."""

    algorithm: Algorithm = "grpo"
    """The training method. It changes the defaults of some other settings."""
    model: ModelConfig = setting(ModelConfig())
    lora: LoraConfig = setting(LoraConfig())
    data: DataConfig = setting(DataConfig())
    rollout: RolloutConfig = setting(RolloutConfig(), used_if=_is_rl)
    eval: EvalConfig = setting(EvalConfig(), used_if=_evaluates_by_sampling, may_change=True)
    reward: RewardConfig = setting(RewardConfig(), used_if=_is_rl)
    environment: EnvironmentConfig = setting(EnvironmentConfig())
    loss: LossConfig = setting(LossConfig(), used_if=_is_rl)
    critic: CriticConfig = setting(CriticConfig(), used_if=_has_critic)
    optim: OptimConfig = setting(OptimConfig())
    run: RunConfig = setting(RunConfig(), may_change=True)
    system: SystemConfig = setting(SystemConfig(), may_change=True)
    given: Annotated[tuple[str, ...], Suppress] = field(default=(), compare=False, repr=False)
    """The names of the settings that a recipe, a flag or a program gave. This is not a setting itself."""
    kept: Annotated[tuple[str, ...], Suppress] = field(default=(), compare=False, repr=False)
    """The names of the settings that a resume took from the stored run. This is not a setting either."""

    @property
    def method(self) -> Method:
        return ALGORITHMS[self.algorithm]

    @property
    def has_reward(self) -> bool:
        """Whether anything may score an episode: a reward function, a reward model or the environment."""
        return bool(self.reward.functions or self.reward.model or self.environment.gives_rewards)

    @property
    def has_entropy_bonus(self) -> bool:
        """Whether the policy's loss needs each token's entropy from the head."""
        return _is_rl(self) and self.loss.entropy_coef > 0

    @property
    def pins_groups(self) -> bool:
        """Whether a partial rollout stays on its rank, where its environment's instances are."""
        return bool(self.environment.factory) and not self.rollout.samples_ahead

    @property
    def rescores_samples(self) -> bool:
        """Whether the advantages need the trainer's log-probabilities, because the sampler's are of 8-bit weights."""
        loss = self.loss
        needs_logprobs = loss.has_kl_penalty or loss.advantage == "teacher" or loss.has_custom_advantage
        return _is_rl(self) and self.rollout.weights == "int8" and needs_logprobs

    @property
    def eval_rollout(self) -> RolloutConfig:
        """The `rollout` settings as an evaluation has them."""
        own = {name: value for name, value in vars(self.eval).items() if value != "rollout"}
        return replace(self.rollout, group_size=own.pop("samples"), routing_replay=False, **own)

    def is_set(self, setting: str) -> bool:
        """Return whether the user chose this setting's value, now or when the run began."""
        return setting in self.given or setting in self.kept


def _find_settings() -> dict[str, Setting]:
    found = {"algorithm": Setting(Algorithm, Config.algorithm)}
    for section in fields(Config):
        if not is_dataclass(section.default):
            continue
        for member in fields(section.default):
            traits = {**section.metadata, **member.metadata}
            if "used_if" in section.metadata and "used_if" in member.metadata and not traits.get("despite_section"):
                traits["used_if"] = _both(section.metadata["used_if"], member.metadata["used_if"])
            found[f"{section.name}.{member.name}"] = Setting(member.type, member.default, **traits)
    return found


def _both(first: Callable[[Config], bool], second: Callable[[Config], bool]) -> Callable[[Config], bool]:
    return lambda config: first(config) and second(config)


SETTINGS = _find_settings()  # by dotted name
LIMITS = tuple(name for name in SETTINGS if SETTINGS[name].follows_rows)


def flatten(config: Config) -> dict[str, Any]:
    """Return the settings' values by dotted name."""
    return {name: operator.attrgetter(name)(config) for name in SETTINGS}


def entries(value: Any) -> tuple[Any, ...]:
    """Return the entries of a setting that is a list, or else its one value."""
    return value if isinstance(value, tuple) else (value,)


def override(config: Config, settings: Mapping[str, Any]) -> Config:
    """Return a copy of `config` with some settings, given by dotted name, changed."""
    for name, value in settings.items():
        section, _, key = name.partition(".")
        config = replace(config, **{section: replace(getattr(config, section), **{key: value}) if key else value})
    return config


def defaults(algorithm: Algorithm, with_lora: bool = False) -> Config:
    """Return the settings that an algorithm starts from."""
    config = override(Config(algorithm=algorithm), ALGORITHMS[algorithm].settings)
    rates = {"optim.lr": config.optim.lr, "critic.lr": config.critic.lr} if with_lora else {}
    return override(config, {name: round(_LORA_RATE_FACTOR * rate, 12) for name, rate in rates.items()})


def unused_settings(config: Config) -> list[str]:
    """Return the names of the settings that have no effect, given the others."""
    return [name for name in SETTINGS if not SETTINGS[name].used_if(config)]
