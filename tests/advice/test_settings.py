"""The advice on flags, recipes and settings that do not go together."""

import re
import shlex
from pathlib import Path

import pytest

import minirl
from minirl import recipe as recipes
from minirl.checks import check
from minirl.config import SETTINGS, flatten
from minirl.planner import trial
from minirl.utils.errors import UserError
from tests.advice.cases import PLAN, each_change

CASES = [
    ("plan --run.seed 0", {}, "Give --model.path", ["--model.path model"]),
    ("preview --model.path model", {}, "Give --data.train", ["--data.train train.jsonl"]),
    (f"{PLAN} --run.steps 1 --run.epochs 1", {}, "Give one of them", [("--run.steps 1", ""), ("--run.epochs 1", "")]),
    (f"{PLAN} --reward.arguments -k", {}, "as --reward.arguments NAME=VALUE", [("-k", "k=1")]),
    (PLAN.replace("plan", "plan quickstart gsm8k"), {}, "Give one recipe", [(" gsm8k", "")]),
    (f"{PLAN} --rollout.group-sise 4", {}, "Did you mean rollout.group_size", [("sise", "size")]),
    (f"{PLAN} --gpu-memory 40", {}, "Did you mean --gpu-memory-gib", [("memory", "memory-gib")]),
    (PLAN.replace("plan", "plann"), {}, "Did you mean plan", [("plann", "plan")]),
    (PLAN.replace("plan", "plan quikstart"), {}, "Did you mean quickstart", [("quik", "quick")]),
    (f"{PLAN} --system.attention flash --system.dtype float32", {}, "Set it to auto", ["--system.attention auto"]),
    (
        f"{PLAN} --system.kv-pool-tokens 5",
        {},
        "Raise it to 40, or set it to auto",
        [("tokens 5", "tokens 40"), ("tokens 5", "tokens auto")],
    ),
    (f"{PLAN} --gpus 12 --system.sharding hybrid", {}, "Set it to full", ["--system.sharding full"]),
    *(
        (f"{PLAN} {flags}", {}, rule, changes)
        for flags, rule, *changes in [
            ("--rollout.group-size 1", "at least 2", "--rollout.group-size 2"),
            ("--rollout.group-size 15626", "limit for a step is 500,000", "--rollout.group-size 15625"),
            ("--optim.ppo-epochs 10001", "limit for a step is 10,000", "--optim.ppo-epochs 10000"),
            ("--rollout.temperature 1e-9", "0 for greedy, or at least 1e-6", "--rollout.temperature 1e-6"),
            ("--rollout.extra-groups 129", "rollout.max_staleness = 128", "--rollout.extra-groups 128"),
            ("--rollout.extra-rounds 1 --algorithm ppo --rollout.group-size 1", "0 unless", "--rollout.group-size 2"),
            ("--optim.mini-batches 33", "at most rollout.prompts_per_step = 32", "--optim.mini-batches 32"),
            ("--loss.kl-target 0.1", "0 unless loss.kl_coef", "--loss.kl-target 0", "--loss.kl-coef 0.1"),
            ("--loss.dual-clip 1", "0 for off, or above 1", "--loss.dual-clip 0", "--loss.dual-clip 3"),
            ("--algorithm distill", "the model to distil from", "--model.teacher model"),
            ("--algorithm ppo --critic.path reward_model", "unless", "--critic.path policy", "--reward.model {judge}"),
            ("--critic.value-clip 0", "A large one turns clipping off", "--critic.value-clip 1e9"),
            ("--data.eval a.csv --data.eval-fraction 0.1", "0 when data.eval is set", "--data.eval-fraction 0"),
            ("--data.train a.csv b.csv --data.weights 1", "one for each source", "--data.weights 1 2"),
            ("--data.columns query", "NAME=VALUE for each", ("query", "prompt=query")),
            ("--reward.functions math json --reward.weights 1", "one for each function", "--reward.weights 1 2"),
            ("--environment.tools t:f --environment.function t:f", "empty if", "--environment.tools"),
            ("--system.stall-seconds 1", "0 for off, or at least 3", "--system.stall-seconds 3"),
        ]
    ),
    (f"{PLAN} --nodes 2", {}, "Choose from: --gpus,", [("nodes", "gpus")]),
    (PLAN.replace("plan", "fit"), {}, "Choose from: train, plan,", [("fit", "plan")]),
    (PLAN.replace("plan", "plan sums"), {}, "gsm8k, gsm8k-granite,", [("sums", "gsm8k")]),
    (
        PLAN.replace("plan", "plan a.toml"),
        {"a.toml": "rollout.completions = 4"},
        "Choose from: rollout.prompts_per_step, rollout.group_size,",
        [{"a.toml": "rollout.group_size = 4"}],
    ),
    (PLAN.replace("plan", "plan a.toml"), {"a.toml": "run.lr = 1"}, "optim.lr", [{"a.toml": "optim.lr = 1"}]),
    (
        PLAN.replace("plan", "plan a.toml"),
        {"a.toml": "data.system = 1"},
        "text in quotes",
        [{"a.toml": 'data.system = "1"'}],
    ),
    (
        f"{PLAN} --data.eval eval.jsonl --eval.samples 500001",
        {},
        "Lower eval.samples to 500000.",
        ["--eval.samples 500000"],
    ),
]


@each_change(CASES)
def test_the_advice_works(follow, line, files, advice, change):
    assert follow(line, files, advice, change)


def parsed(line):
    return flatten(recipes.parse(shlex.split(line)))


@pytest.mark.parametrize(("flags", "setting"), [("--run.seed 0", "model.path"), ("--model.path a/b", "data.train")])
def test_the_quickstart_has_what_is_not_set(flags, setting):
    with pytest.raises(UserError, match=f"{setting} is not set.*or a recipe first, such as quickstart"):
        parsed(flags)
    assert parsed(f"quickstart {flags}")[setting]


@pytest.mark.parametrize(
    ("flags", "rule", "changes"),
    [
        ("--run.steps many", "a whole number", ["--run.steps 2"]),
        ("--optim.betas 0.9", "a list of 2, each a number", ["--optim.betas 0.9 0.99"]),
        ("--reward.whiten yes", "true or false", ["--reward.whiten true", "--reward.whiten false"]),
        ("--optim.state 4bit", '"float32" or "8bit"', ["--optim.state float32", "--optim.state 8bit"]),
        ("--optim.lr inf", "finite", ["--optim.lr 1"]),
        (f"--run.steps {2**63}", f"at most {2**63 - 1:,}", [f"--run.steps {2**63 - 1}"]),
        ("--reward.arguments key", "NAME=VALUE for each", ["--reward.arguments key=1"]),
        (
            f"--reward.arguments a={'[' * 101}{']' * 101}",
            "limit of 100",
            [f"--reward.arguments a={'[' * 100}{']' * 100}"],
        ),
        (
            "--loss.surrogate ppo",
            "clip, sequence_clip, capped_weight, or your own function as file.py:name",
            [f"--loss.surrogate {name}" for name in ("clip", "sequence_clip", "capped_weight", "own.py:f")],
        ),
        ("--data.weights 0", "above 0 for some source", ["--data.weights 1"]),
        (
            "--environment.factory e.py:C --environment.tools e.py:f",
            "empty if environment.function or environment.tools is set",
            ["--environment.factory e.py:C", "--environment.tools e.py:f"],
        ),
        (
            "--reward.functions",
            "set, unless reward.model, environment.function or environment.factory is",
            [
                f"--reward.functions {other}"
                for other in ("math", "--reward.model a/b", "--environment.function e:f", "--environment.factory e:C")
            ],
        ),
        (
            "--algorithm ppo --critic.path ''",
            "policy, reward_model or a path",
            [f"--algorithm ppo --critic.path {path}" for path in ("policy", "reward_model --reward.model a/b", "a/b")],
        ),
        ("--algorithm ppo --critic.path reward_model", "policy or a path", ["--algorithm ppo --critic.path a/b"]),
        ("--rollout.stop ''", "1 to 1,000 characters", ["--rollout.stop a", f"--rollout.stop {'a' * 1000}"]),
        (
            "--algorithm distill --model.teacher a/b --rollout.group-size 2 --rollout.extra-rounds 1"
            " --reward.functions",
            "0 unless there is a reward",
            [
                f"--algorithm distill --model.teacher a/b --rollout.group-size 2 {rest}"
                for rest in ("--reward.functions --rollout.extra-rounds 0", "--rollout.extra-rounds 1")
            ],
        ),
    ],
    ids=lambda value: re.sub(r"\W+", "-", value)[:24] if isinstance(value, str) else "",
)
def test_a_setting_is_taken_once_it_is_what_it_must_be(flags, rule, changes):
    with pytest.raises(UserError, match=f"must be .*{re.escape(rule)}"):
        parsed(f"quickstart {flags}")
    assert all(parsed(f"quickstart {change}") for change in changes)


@pytest.mark.parametrize("name", [name for name, setting in SETTINGS.items() if type(setting.default) in (int, float)])
def test_the_bounds_that_an_error_gives_are_the_settings_own(name):
    def problem(value):
        try:
            check(minirl.configure(settings={"model.path": "a/b", name: SETTINGS[name].type(value)}), "plan")
        except UserError as error:
            return str(error)
        return ""

    if not (refusal := problem(-1)):
        assert SETTINGS[name].at_least < 0
        return
    rule = refusal.partition("must be ")[2]
    bounds = re.findall(r"(at least|at most|above|below|(?=0 for)) ?(\d[\d,]*(?:\.\d+|e-\d+)?)", rule)
    step = 1 if SETTINGS[name].type is int else 1e-9
    assert bounds
    for words, number in bounds:
        value = float(number.replace(",", "")) + {"above": step, "below": -step}.get(words, 0)
        assert rule not in problem(value)  # a rule that spans several settings may still object, and has its own case


@pytest.mark.parametrize(
    ("algorithm", "first", "second"),
    [
        ("grpo", "rollout.prompts_per_step", "data.max_prompt_tokens"),
        ("sft", "data.tokens_per_step", "data.max_tokens"),
    ],
)
def test_a_trial_goes_on_with_the_setting_lowered_that_was_too_high(folder, algorithm, first, second):
    def rows_made_up(high):
        settings = {"model.path": folder, "algorithm": algorithm, first: 4, second: 4} | high
        with trial.stand_ins(minirl.configure(settings=settings)) as config:
            return Path(config.data.train[0]).read_text().count("\n")

    for name in first, second:
        with pytest.raises(UserError, match=f"Lower {first} or {second}"):
            rows_made_up({name: 10**9})
        assert rows_made_up({name: 8})
