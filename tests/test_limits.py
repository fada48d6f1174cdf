"""Past a limit, the refusal names it. Those of tables, templates and functions are tested beside their code."""

import json
import re

import pytest

import minirl
from minirl import recipe as recipes
from minirl.checks import check
from minirl.config import SETTINGS, override
from minirl.data.call_formats import MAX_CALLS
from minirl.planner import trial
from minirl.utils import limits
from minirl.utils.errors import UserError
from minirl.utils.files import read_json
from minirl.utils.text import from_json
from tests import tiny

TABLE = {  # the start of each row in the manual, and its limit
    "A row": f"{limits.MAX_ROW_BYTES >> 20} MiB",
    "A table's columns": f"{limits.MAX_COLUMNS:,}",
    "The rows of a function": f"{limits.MAX_PYTHON_ROWS:,}",
    "Nesting": f"{limits.MAX_DEPTH} levels",
    "A model's layers": f"{limits.MAX_LAYERS:,}",
    "A layer's experts": f"{limits.MAX_EXPERTS:,}",
    "`lora.rank`": f"{limits.MAX_LORA_RANK:,}",
    "A stop string": f"{limits.MAX_STOP_CHARACTERS:,} characters",
    "A chat template's time": f"{limits.MAX_TEMPLATE_SECONDS} seconds",
    "A text that a template makes": f"{limits.MAX_TEMPLATE_CHARACTERS:,} characters",
    "A number that a template makes": f"{limits.MAX_TEMPLATE_INTEGER_BITS:,} bits",
    "A template's memory": f"{limits.MAX_TEMPLATE_BYTES >> 30} GiB",
    "A reward's size": f"{limits.MAX_REWARD:g}",
    "The fields that a reward function logs": f"{limits.MAX_FIELDS:,}",
    "The text of all those fields": f"{limits.MAX_LOGGED_CHARACTERS:,} characters",
    "The text of one field": f"{limits.MAX_FIELD_CHARACTERS:,} characters",
    "A field's name": f"{limits.MAX_NAME_CHARACTERS} characters",
    "A function's exception": f"{limits.MAX_ERROR_CHARACTERS:,} characters",
    "The tool calls in a turn": f"{MAX_CALLS}",
    "The messages in an environment's reply": f"{limits.MAX_REPLY_MESSAGES:,}",
    "Those messages, without their content": f"{limits.MAX_FIELD_CHARACTERS:,} characters",
    "An environment's state": f"{limits.MAX_STATE_CHARACTERS:,} characters",
    "The episodes that a step samples": f"{limits.MAX_STEP_EPISODES:,}",
    "The updates in a step": f"{limits.MAX_STEP_UPDATES:,}",
    "The made-up rows of a trial": f"{limits.MAX_TRIAL_TOKENS:,} tokens",
    "`run.epochs`": f"{limits.MAX_EPOCHS:,}",
    "`reward.workers`": f"{limits.MAX_WORKERS}",
    "Any other whole number": f"{limits.MAX_WHOLE_NUMBER:,}",
}


def test_the_manuals_table_has_every_limit_as_it_is():
    section = (tiny.ROOT / "docs/memory.md").read_text().partition("## Limits")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (.*?) \| (.*?) \|", section, re.MULTILINE)[1:]
    assert [(what[: len(start)], limit) for (what, limit), start in zip(rows, TABLE, strict=True)] == [*TABLE.items()]
    used = set(re.findall(r"limits\.(MAX_\w+)", (tiny.ROOT / "tests/test_limits.py").read_text()))
    assert used == {name for name in vars(limits) if name.startswith("MAX_")}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((f"rollout.{key}", 10**9) for key in ("group_size", "prompts_per_step", "extra_groups")),
        *((name, 10**6) for name in ("optim.ppo_epochs", "reward.workers", "environment.workers")),
        ("run.epochs", 1e308),
    ],
)
def test_an_absurd_size_is_refused_by_name(name, value):
    with pytest.raises(UserError, match=f"^{name} is .*(the limit for a step is|at most) [0-9,]+"):
        check(minirl.configure(settings={"model.path": "a/b", name: value}), "plan")


def test_no_whole_number_is_too_large_for_a_float():
    config = minirl.configure(settings={"model.path": "a/b"})
    for name in SETTINGS.keys() - {"run.seed"}:
        if "a whole number" in recipes.describe_type(SETTINGS[name].type):
            with pytest.raises(UserError, match=f"^{name} is 1000.*at most"):
                check(override(config, {name: 10**400}), "plan")


@pytest.mark.parametrize(("algorithm", "name"), [("grpo", "data.max_prompt_tokens"), ("sft", "data.tokens_per_step")])
def test_a_trial_does_not_make_up_endless_rows(algorithm, name):
    config = minirl.configure(settings={"algorithm": algorithm, name: 10**12})
    with pytest.raises(UserError, match=f"the limit is 100,000,000. Lower .*{name}"), trial.stand_ins(config):
        pass


@pytest.mark.parametrize("depth", [limits.MAX_DEPTH + 1, 400, 5000])
def test_deep_recipes_settings_and_model_files_are_refused(tmp_path, depth):
    brackets = "[" * depth + "]" * depth
    for text in [
        f"reward.arguments = {brackets}",
        f"reward.arguments.key = {brackets}",
        "data.system = " + "{a = " * depth + "1" + "}" * depth,
        "data.template_options" + ".a" * min(depth + 1, 1500) + " = 1",
    ]:
        (tmp_path / "a.toml").write_text(text)
        with pytest.raises(UserError, match=r"a.toml.*nested deeper than the limit of 100"):
            recipes.parse([str(tmp_path / "a.toml")])
    for flag in ("--reward.arguments", "--data.template-options"):
        with pytest.raises(UserError, match="nested deeper than the limit of 100") as raised:
            recipes.parse(["quickstart", flag, f"key={brackets}"])
        assert len(str(raised.value)) < 400
    (tmp_path / "config.json").write_text(f'{{"key": {brackets}}}')
    with pytest.raises(UserError, match=r"config.json.*nested deeper than the limit of 100"):
        read_json(tmp_path / "config.json")
    assert from_json(brackets) == brackets


def test_nesting_up_to_the_limit_is_read():
    brackets = "[" * limits.MAX_DEPTH + "]" * limits.MAX_DEPTH
    assert from_json(brackets) == json.loads(brackets)


def test_a_number_with_too_many_digits_is_no_traceback(tmp_path):
    (tmp_path / "a.toml").write_text("run.steps = " + "9" * 5000)
    with pytest.raises(UserError, match=r"a.toml is not valid TOML"):
        recipes.parse([str(tmp_path / "a.toml")])
