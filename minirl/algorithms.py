"""An algorithm is a named choice of settings. Any of them can be overridden, and the RL loop never asks for the name.

What an RL run does follows from the settings alone: which models it holds, and which of them learn.
"""

from typing import Any, Literal

from minirl.config import Algorithm, Config, flatten, override

# With one update a step every ratio is 1, and the clips and caps that define these methods never act.
_SEVERAL_UPDATES = {"optim.mini_batches": 4}
# What each changes in `config.py`'s defaults.
ALGORITHMS: dict[Algorithm, dict[str, Any]] = {
    "grpo": {},  # Shao et al., 2024. As in TRL, the average is over tokens and there is no KL term
    "dr_grpo": {"loss.advantage": "group_mean", "loss.average": "constant"},  # Liu et al., 2025
    "dapo": {  # Yu et al., 2025
        "loss.clip_high": 0.28,
        "rollout.extra_rounds": 4,
        "reward.overlong_penalty": 1.0,
        **_SEVERAL_UPDATES,
    },
    "gspo": {  # Zheng et al., 2025
        "loss.surrogate": "sequence_clip",
        "loss.clip_low": 3e-4,
        "loss.clip_high": 4e-4,
        "loss.average": "sequence",
        **_SEVERAL_UPDATES,
    },
    "cispo": {"loss.surrogate": "capped_weight", **_SEVERAL_UPDATES},  # MiniMax, 2025
    "rloo": {"loss.advantage": "leave_one_out", "loss.average": "constant"},  # Ahmadian et al., 2024
    "reinforce_pp": {"loss.advantage": "whitened_return", "loss.kl_coef": 0.01, "loss.kl_in": "reward"},  # Hu, 2025
    "ppo": {  # Schulman et al., 2017
        "loss.advantage": "gae",
        "loss.kl_coef": 0.01,
        "loss.kl_in": "reward",
        **_SEVERAL_UPDATES,
    },
    "distill": {"loss.advantage": "teacher"},  # Agarwal et al., 2024
    "sft": {"optim.lr": 2e-5, "run.epochs": 3.0},
    "reward_model": {"optim.lr": 1e-5, "run.epochs": 3.0},
}
GROUP_ADVANTAGES = ("z_score", "group_mean", "leave_one_out")

# The policy is the model that a run exports, even when that is a reward model.
Role = Literal["policy", "reference", "reward_model", "teacher", "critic"]
UPDATE_PHASES: dict[Role, str] = {"policy": "update", "critic": "critic_update"}  # of the models that learn


def defaults(algorithm: Algorithm) -> Config:
    return override(Config(algorithm=algorithm), ALGORITHMS[algorithm])


def is_supervised(config: Config) -> bool:
    """Whether the run learns from fixed examples, in `supervised.py`, and not from its own samples, in `rl.py`."""
    return config.algorithm in ("sft", "reward_model")


def model_settings(config: Config) -> dict[Role, str]:
    """The models that a run holds, each with the name of the setting that gives its path."""
    if is_supervised(config):
        return {"policy": "model.path"}
    critic = {"policy": "model.path", "reward_model": "reward.model"}.get(config.critic.path, "critic.path")
    candidates: list[tuple[Role, str, bool]] = [
        ("policy", "model.path", True),
        ("reference", "model.path", config.loss.kl_coef > 0),
        ("reward_model", "reward.model", bool(config.reward.model)),
        ("teacher", "model.teacher", config.loss.advantage == "teacher"),
        ("critic", critic, config.loss.advantage == "gae"),
    ]
    return {role: setting for role, setting, held in candidates if held}


def unused_settings(config: Config) -> list[str]:
    """Those that have no effect, given the others."""
    loss, supervised = config.loss, is_supervised(config)
    only_if = {  # by the start of their names
        ("rollout.", "reward.", "loss.", "critic.", "model.teacher"): not supervised,
        ("optim.mini_batches", "optim.ppo_epochs", "data.max_prompt_tokens", "data.long_prompts"): not supervised,
        ("run.show_sample_every",): not supervised,
        ("run.keep_best",): config.data.holds_out and config.run.keep_checkpoints > 0,
        ("data.eval_split",): config.data.eval_fraction > 0,
        ("run.hub_private",): bool(config.run.hub_repo),
        ("run.log_samples", "system.decode_batch", "system.kv_pool_tokens", "system.sampler_memory"): not supervised,
        ("system.frozen_models",): any(role not in UPDATE_PHASES for role in model_settings(config)),
        ("environment.function",): not supervised,
        ("environment.max_", "environment.timeout_seconds"): config.environment.is_set and not supervised,
        ("data.max_tokens", "data.tokens_per_step"): supervised,
        ("critic.", "loss.gae_lambda"): loss.advantage == "gae",
        ("loss.gamma",): loss.advantage in ("gae", "whitened_return"),
        ("model.teacher",): loss.advantage == "teacher",
        ("reward.whiten", "reward.truncation_penalty", "reward.overlong_penalty"): loss.advantage != "teacher",
        ("loss.clip_", "loss.dual_clip"): loss.surrogate != "capped_weight",
        ("loss.weight_cap",): loss.surrogate == "capped_weight",
        ("rollout.max_staleness",): config.rollout.extra_groups > 0,
        ("run.trace_step",): not config.run.trial_steps,
        ("loss.kl_in",): loss.kl_coef > 0,
        ("loss.kl_horizon",): loss.kl_target > 0,
        ("reward.model_weight",): bool(config.reward.model),
    }
    return [name for name in flatten(config) if any(name.startswith(s) and not used for s, used in only_if.items())]
