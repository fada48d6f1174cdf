"""Refuses settings that cannot work. Each has its own bounds in `config.py`, and the rules here span several."""

import math
from collections.abc import Iterator

from minirl.algorithms import GROUP_ADVANTAGES, model_settings
from minirl.config import SETTINGS, Config, Setting, entries, flatten
from minirl.utils.errors import UserError
from minirl.utils.limits import MAX_STEP_EPISODES, MAX_STEP_UPDATES, MAX_STOP_CHARACTERS, MAX_WHOLE_NUMBER, TOO_DEEP
from minirl.utils.text import is_too_deep_json

Problems = Iterator[tuple[str, str]]  # each is a setting's name, and what it must be


def check(config: Config, command: str) -> None:
    """Raise `UserError` for the first setting with which the command cannot work."""
    if command == "train" and config.run.trial_steps:  # like a plan, a trial needs no rows and no rewards
        command = "plan"
    if command != "score" and not config.model.path:
        raise UserError("model.path is not set. Give --model.path, or a recipe first, such as quickstart.")
    if command in ("train", "preview", "generate") and not config.data.train:
        raise UserError("data.train is not set. Give --data.train, or a recipe first, such as quickstart.")

    problems = [*_out_of_bounds(config), *_conflicts(config)]
    if not config.method.is_supervised:
        problems += _oversized_step(config)
        problems += _rl_conflicts(config, needs_rewards=command in ("train", "eval"))
    if not problems:
        return
    name, rule = problems[0]
    if SETTINGS[name].is_secret:
        raise UserError(f"{name} must be {rule}.")
    value = flatten(config)[name]
    shown = "not set" if value in ("", ()) else str(value)
    raise UserError(f"{name} is {shown:.200}, but must be {rule}.")


def settings_warnings(config: Config) -> Iterator[str]:
    """Yield a warning for each setting that works, but hardly as it was meant to."""
    rollout, steps = config.rollout, config.run.steps
    is_greedy = not config.method.is_supervised and (rollout.temperature == 0 or rollout.top_k == 1)
    if is_greedy and config.loss.advantage in GROUP_ADVANTAGES:
        yield "sampling is greedy, so a prompt's completions are all the same, and none has an advantage."
    evaluates = not config.method.is_supervised and config.data.holds_out
    if evaluates and config.eval.samples > 1 and (config.eval_rollout.temperature == 0 or rollout.top_k == 1):
        remedy = "Set eval.samples to 1" + ("" if rollout.top_k == 1 else ", or eval.temperature above 0")
        yield f"evaluation is greedy, so a prompt's samples are all the same. {remedy}."
    if "critic" in model_settings(config) and 0 < steps <= config.critic.solo_steps:
        yield "critic.solo_steps covers the whole run, so the policy never learns."
    if config.method.defined_by.get("loss.advantage") == "gae" and "critic" not in model_settings(config):
        yield "loss.advantage is not gae, so this run has no critic."
    if 0 < steps <= config.optim.warmup_steps:
        yield "optim.warmup_steps covers the whole run, so the rate never reaches optim.lr."
    if config.run.trace_step > steps:
        yield "run.trace_step is after the last step, so no trace will be written."


def _describe_bounds(setting: Setting) -> str:
    """Return the numbers that a setting allows, in words."""
    words = f"above {setting.above}" if setting.above >= setting.at_least else f"at least {setting.at_least}"
    if setting.at_most < math.inf:
        words += f" and at most {setting.at_most:,}"
    if setting.below < math.inf:
        words += f" and below {setting.below}"
    if setting.zero_means:
        words = f"0 for {setting.zero_means}, or {words}"
    words = words.replace("e-0", "e-")  # 1e-06 as people write it
    return f"{words}. {setting.hint}" if setting.hint else words


def _out_of_bounds(config: Config) -> Problems:
    for name, value in flatten(config).items():
        setting = SETTINGS[name]
        if config.method.is_supervised and not setting.used_if(config) and isinstance(value, float):
            setting = Setting(float, setting.default, min(setting.at_least, 0))  # stored runs can hold any such value
        for entry in entries(value):
            if setting.is_table and entry.find("=") < 1:
                yield name, "NAME=VALUE for each"
            if setting.is_table and is_too_deep_json(entry.partition("=")[2]):
                yield name, f"without JSON that is {TOO_DEEP}"
            if setting.path == "function" and setting.keywords and entry not in setting.keywords and ":" not in entry:
                yield name, f"{', '.join(setting.keywords)}, or your own function as file.py:name"
            if isinstance(entry, str) or (entry == 0 and setting.zero_means):
                continue
            if not abs(entry) < math.inf:
                yield name, "finite"
            elif not (setting.at_least <= entry <= setting.at_most and setting.above < entry < setting.below):
                yield name, _describe_bounds(setting)
            elif isinstance(entry, int) and entry > MAX_WHOLE_NUMBER and name != "run.seed":  # a seed is only hashed
                yield name, f"at most {MAX_WHOLE_NUMBER:,}"


def _oversized_step(config: Config) -> Problems:
    """Yield the largest of the settings that together take a step past a limit."""
    rollout, values = config.rollout, flatten(config)
    if rollout.groups_in_flight * rollout.group_size > MAX_STEP_EPISODES:
        extra, groups = "rollout.extra_groups", "(rollout.prompts_per_step + rollout.extra_groups)"
        if rollout.samples_ahead:
            extra, groups = "rollout.max_staleness", "rollout.prompts_per_step x (rollout.max_staleness + 1)"
        name = max(("rollout.prompts_per_step", "rollout.group_size", extra), key=values.__getitem__)
        product = f"{groups} x rollout.group_size"
        yield name, f"lower: the limit for a step is {MAX_STEP_EPISODES:,} episodes, which are {product}"
    if config.optim.updates_per_step > MAX_STEP_UPDATES:
        name = max(("optim.mini_batches", "optim.ppo_epochs"), key=values.__getitem__)
        product = "optim.mini_batches x optim.ppo_epochs"
        yield name, f"lower: the limit for a step is {MAX_STEP_UPDATES:,} updates, which are {product}"


def _conflicts(config: Config) -> Problems:
    data = config.data
    if config.lora.is_on and not config.lora.targets:
        yield "lora.targets", "at least one linear layer"
    if data.weights and len(data.weights) != len(data.train):
        yield "data.weights", "one for each source in data.train"
    if data.weights and not any(data.weights):
        yield "data.weights", "above 0 for some source"
    if data.eval and data.eval_fraction:
        yield "data.eval_fraction", "0 when data.eval is set"
    if config.environment.tools and config.environment.function:
        yield "environment.tools", "empty if environment.function is set"
    if config.environment.factory and (config.environment.tools or config.environment.function):
        yield "environment.factory", "empty if environment.function or environment.tools is set"


def _rl_conflicts(config: Config, needs_rewards: bool) -> Problems:
    rollout, reward, loss = config.rollout, config.reward, config.loss
    models = model_settings(config)
    lacks_rewards = needs_rewards and not config.has_reward
    if lacks_rewards and "teacher" not in models:
        yield "reward.functions", "set, unless reward.model, environment.function or environment.factory is"
    if "teacher" in models and not config.model.teacher:
        yield "model.teacher", "the model to distil from"
    if "critic" in models and not config.critic.path:
        yield "critic.path", "policy, reward_model or a path"
    if models.get("critic") == "reward.model" and not reward.model:
        yield "critic.path", "policy or a path, unless reward.model is set"
    if not all(0 < len(string) <= MAX_STOP_CHARACTERS for string in rollout.stop):
        yield "rollout.stop", f"strings of 1 to {MAX_STOP_CHARACTERS:,} characters"
    if rollout.group_size < 2 and loss.advantage in GROUP_ADVANTAGES:
        yield "rollout.group_size", f"at least 2: loss.advantage = {loss.advantage} compares a prompt's completions"
    if rollout.extra_rounds and (rollout.group_size < 2 or lacks_rewards):
        rule = "0 unless there is a reward and rollout.group_size is at least 2: every group would be replaced"
        yield "rollout.extra_rounds", rule
    if rollout.samples_ahead and not rollout.max_staleness:
        yield "rollout.max_staleness", "at least 1 with partial rollouts"
    limit = rollout.max_extra_groups
    if rollout.extra_groups != "auto" and rollout.extra_groups > limit:
        rule = f"at most rollout.prompts_per_step x rollout.max_staleness = {limit}: more would have to wait for longer"
        yield "rollout.extra_groups", rule
    if config.optim.mini_batches > rollout.prompts_per_step:
        rule = f"at most rollout.prompts_per_step = {rollout.prompts_per_step}: a group is never divided"
        yield "optim.mini_batches", rule
    if reward.weights and len(reward.weights) != len(reward.functions):
        yield "reward.weights", "one for each function"
    if loss.kl_target and not loss.kl_coef:
        yield "loss.kl_target", "0 unless loss.kl_coef gives a weight to start from"
