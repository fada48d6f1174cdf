"""The training methods. Each is one record here, and no other code asks for an algorithm's name.

The RL methods differ only in their settings, any of which a user can override. What an RL run does follows from the
settings alone: which models it holds, and which of them learn.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from minirl.config import Config

Algorithm = Literal[
    "grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp", "ppo", "distill", "sft", "reward_model", "dpo"
]
# The policy is the model that a run exports, even when that is a reward model.
Role = Literal["policy", "reference", "reward_model", "teacher", "critic"]
UPDATE_PHASES: dict[Role, str] = {"policy": "update", "critic": "critic_update"}  # of the models that learn
GROUP_ADVANTAGES = ("z_score", "group_mean", "leave_one_out")


@dataclass(frozen=True)
class Method:
    """What an algorithm is made of. The defaults are those of RL."""

    defined_by: dict[str, Any] = field(default_factory=dict)
    """The settings that make it what it is, where they differ from `config.py`'s defaults."""
    tuning: dict[str, Any] = field(default_factory=dict)
    """Other defaults that suit it."""
    rows: Literal["prompts", "conversations", "pairs"] = "prompts"
    """What it reads. `inputs.py` has the class for each."""
    models: tuple[Role, ...] = ("policy", "reference", "reward_model", "teacher", "critic")
    """The models that it holds, as far as the settings call for them."""
    head: Literal["tokens", "scalar"] = "tokens"
    """Whether the policy gives log-probabilities, or one score."""
    loss: Literal["policy", "likelihood", "preference", "dpo"] = "policy"
    """What it minimises. `objectives/losses.py` has the class for each."""

    @property
    def settings(self) -> dict[str, Any]:
        return self.defined_by | self.tuning

    @property
    def is_supervised(self) -> bool:
        """Whether it learns from fixed examples, in `supervised.py`, and not from its own samples, in `rl.py`."""
        return self.rows != "prompts"


# With one update a step every ratio is 1, and the clips and caps that define these methods never act.
_SEVERAL_UPDATES = {"optim.mini_batches": 4}
_KL_IN_REWARD = {"loss.kl_coef": 0.01, "loss.kl_in": "reward"}

ALGORITHMS: dict[Algorithm, Method] = {
    "grpo": Method(),  # Shao et al., 2024. As in TRL, the average is over tokens and there is no KL term
    "dr_grpo": Method({"loss.advantage": "group_mean", "loss.average": "constant"}),  # Liu et al., 2025
    "dapo": Method(  # Yu et al., 2025
        {"loss.clip_high": 0.28, "rollout.extra_rounds": 4, "reward.overlong_penalty": 1.0}, _SEVERAL_UPDATES
    ),
    "gspo": Method(  # Zheng et al., 2025
        {"loss.surrogate": "sequence_clip", "loss.clip_low": 3e-4, "loss.clip_high": 4e-4, "loss.average": "sequence"},
        _SEVERAL_UPDATES,
    ),
    "cispo": Method({"loss.surrogate": "capped_weight"}, _SEVERAL_UPDATES),  # MiniMax, 2025
    "rloo": Method({"loss.advantage": "leave_one_out", "loss.average": "constant"}),  # Ahmadian et al., 2024
    "reinforce_pp": Method({"loss.advantage": "whitened_return", **_KL_IN_REWARD}),  # Hu, 2025
    "ppo": Method({"loss.advantage": "gae", **_KL_IN_REWARD}, _SEVERAL_UPDATES),  # Schulman et al., 2017
    "distill": Method({"loss.advantage": "teacher"}),  # Agarwal et al., 2024
    "sft": Method(
        tuning={"optim.lr": 2e-5, "run.epochs": 3.0}, rows="conversations", models=("policy",), loss="likelihood"
    ),
    "reward_model": Method(
        tuning={"optim.lr": 1e-5, "run.epochs": 3.0}, rows="pairs", models=("policy",), head="scalar", loss="preference"
    ),
    "dpo": Method(  # Rafailov et al., 2023
        tuning={"run.epochs": 3.0}, rows="pairs", models=("policy", "reference"), loss="dpo"
    ),
}


def model_settings(config: "Config") -> dict[Role, str]:
    """Return the models that a run holds, each with the name of the setting that gives its path."""
    reference = "model.reference" if config.model.reference else "model.path"
    is_for_own_loss = bool(config.model.reference) and config.loss.has_custom_surrogate
    critic = {"policy": "model.path", "reward_model": "reward.model"}.get(config.critic.path, "critic.path")
    candidates: list[tuple[Role, str, bool]] = [
        ("policy", "model.path", True),
        ("reference", reference, config.loss.kl_coef > 0 or config.method.is_supervised or is_for_own_loss),
        ("reward_model", "reward.model", bool(config.reward.model)),
        ("teacher", "model.teacher", config.loss.advantage == "teacher"),
        ("critic", critic, config.loss.advantage == "gae"),
    ]
    return {role: setting for role, setting, needed in candidates if needed and role in config.method.models}


def shares_policys_base(config: "Config", role: Role) -> bool:
    """Return whether this model differs from the policy only in its adapters and its head."""
    return config.lora.is_on and role != "policy" and model_settings(config)[role] == "model.path"
