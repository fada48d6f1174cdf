"""The advice on flags, recipes and settings that do not go together."""

import re
from pathlib import Path

import pytest

import minirl
from minirl.checks import check
from minirl.config import SETTINGS
from minirl.utils.errors import UserError
from tests import tiny
from tests.advice.cases import JUDGED, PLAN, TOOL, TOOLS_TEMPLATE, each_change, write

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
    (f"{PLAN} --gpus 12 --system.sharding hybrid", {}, "Set it to full", ["--system.sharding full"]),
    *(
        (f"{PLAN} {flags}", {}, rule, changes)
        for flags, rule, *changes in [
            ("--rollout.group-size 15626", "limit for a step is 500,000", "--rollout.group-size 15625"),
            ("--rollout.extra-groups auto --rollout.max-staleness 0", "at least 1 with", "--rollout.max-staleness 1"),
            (
                "--rollout.extra-groups auto --rollout.max-staleness 2000",
                "max_staleness is 2000, but must be lower",
                "--rollout.max-staleness 4",
            ),
            ("--optim.ppo-epochs 10001", "limit for a step is 10,000", "--optim.ppo-epochs 10000"),
        ]
    ),
    (f"{PLAN} --lora.rank 2 --lora.targets all-linear", {}, "Leave it out", [("--lora.targets all-linear", "")]),
    (f"{PLAN} --nodes 2", {}, "Choose from: --gpus,", [("nodes", "gpus")]),
    (PLAN.replace("plan", "fit"), {}, "Choose from: train, plan,", [("fit", "plan")]),
    (PLAN.replace("plan", "plan sums"), {}, "grpo-long, gsm8k, gsm8k-granite,", [("sums", "gsm8k")]),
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


OWN_CODE = {
    "e.py": "def f(completion): ...\nclass C:\n    def reset(self): ...\n    def get_reward(self): return 1",
    "paying.py": "def f(completion): return dict(messages=None, reward=1)",
    "t.py": TOOL,
    "own.jinja": TOOLS_TEMPLATE,
}
TOOLS = "--environment.tools t.py:f --data.template own.jinja"
UNSAVED = f"{JUDGED} --run.keep-checkpoints 0"
NO_REWARD = "--reward.model ''"
DISTILL = f"--algorithm distill --model.teacher model {NO_REWARD}"
# Each has the wrong flags, the rule that they break, and flags that keep it, which are given after the wrong ones.
RULES = [
    ("--system.attention flash --system.dtype float32", "Set it to auto", "--system.attention auto"),
    (
        "--data.max-prompt-tokens 18 --system.kv-pool-tokens 5",
        "Raise it to 20, or set it to auto",
        "--system.kv-pool-tokens 20",
        "--system.kv-pool-tokens auto",
    ),
    ("--rollout.group-size 1", "at least 2", "--rollout.group-size 2"),
    ("--rollout.temperature 1e-9", "0 for greedy, or at least 1e-6", "--rollout.temperature 1e-6"),
    ("--rollout.extra-groups 17", "rollout.max_staleness = 16", "--rollout.extra-groups 16"),
    ("--rollout.extra-rounds 1 --algorithm ppo --rollout.group-size 1", "0 unless", "--rollout.group-size 2"),
    ("--optim.mini-batches 5", "at most rollout.prompts_per_step = 4", "--optim.mini-batches 4"),
    ("--loss.kl-target 0.1", "0 unless loss.kl_coef", "--loss.kl-target 0", "--loss.kl-coef 0.1"),
    ("--loss.dual-clip 1", "0 for off, or above 1", "--loss.dual-clip 0", "--loss.dual-clip 3"),
    ("--algorithm distill", "the model to distil from", "--model.teacher model"),
    ("--algorithm ppo --critic.value-clip 0", "A large one turns clipping off", "--critic.value-clip 1e9"),
    ("--data.eval eval.jsonl --data.eval-fraction 0.1", "0 when data.eval is set", "--data.eval-fraction 0"),
    ("--data.train train.jsonl eval.jsonl --data.weights 1", "one for each source", "--data.weights 1 2"),
    ("--data.weights 0", "above 0 for some source", "--data.weights 1"),
    ("--data.columns prompt", "NAME=VALUE for each", ("columns prompt", "columns prompt=prompt")),
    ("--reward.functions json reward.py:even --reward.weights 1", "one for each function", "--reward.weights 1 2"),
    ("--system.stall-seconds 1", "0 for off, or at least 3", "--system.stall-seconds 3"),
    ("--run.steps many", "a whole number", ("many", "2")),
    ("--optim.betas 0.9", "a list of 2, each a number", ("0.9", "0.9 0.99")),
    ("--reward.whiten yes", "true or false", ("yes", "true"), ("yes", "false")),
    ("--optim.state 4bit", '"float32" or "8bit"', ("4bit", "float32"), ("4bit", "8bit")),
    ("--optim.lr inf", "finite", ("inf", "1")),
    (f"--run.save-every {2**63}", f"at most {2**63 - 1:,}", f"--run.save-every {2**63 - 1}"),
    ("--reward.functions json --reward.arguments key", "NAME=VALUE for each", ("key", "key=1")),
    (f"--reward.functions json --reward.arguments a={'[' * 101}{']' * 101}", "limit of 100", ("[]", "")),
    (
        "--loss.surrogate ppo",
        "clip, sequence_clip, capped_weight, or your own function as file.py:name",
        *(f"--loss.surrogate {name}" for name in ("clip", "sequence_clip", "capped_weight", "own.py:grpo_loss")),
    ),
    (f"{TOOLS} --environment.function e.py:f", "empty if environment.function is set", "--environment.tools"),
    (
        f"{TOOLS} --environment.factory e.py:C",
        "empty if environment.function or environment.tools is set",
        "--environment.factory ''",
        "--environment.tools",
    ),
    (
        NO_REWARD,
        "set, unless reward.model, environment.function or environment.factory is",
        "--reward.functions json",
        "--reward.model {judge}",
        "--environment.function paying.py:f",
        "--environment.factory e.py:C",
    ),
    (
        "--algorithm ppo --critic.path ''",
        "policy, reward_model or a path",
        *(f"--critic.path {path}" for path in ("policy", "reward_model", "{other}")),
    ),
    (
        f"--algorithm ppo --critic.path reward_model {NO_REWARD} --reward.functions json",
        "policy or a path, unless reward.model is set",
        *("--critic.path policy", "--critic.path {other}", "--reward.model {judge}"),
    ),
    ("--rollout.stop ''", "1 to 1,000 characters", "--rollout.stop a", f"--rollout.stop {'a' * 1000}"),
    (
        f"{DISTILL} --rollout.extra-rounds 1",
        "0 unless there is a reward",
        "--rollout.extra-rounds 0",
        "--reward.model {judge}",
    ),
]


@each_change([(f"{UNSAVED} --environment.workers 1 {flags}", OWN_CODE, rule, rest) for flags, rule, *rest in RULES])
def test_a_run_takes_a_step_once_a_setting_is_what_it_must_be(follow, line, files, advice, change):
    follow(line, files, advice, change)
    assert tiny.Run(Path("runs/tiny")).steps


@pytest.mark.parametrize(("flags", "setting"), [("--run.seed 0", "model.path"), ("--model.path model", "data.train")])
def test_the_quickstart_has_what_is_not_set(follow, hub, folder, flags, setting):
    hub.models[minirl.configure("quickstart").model.path] = folder
    line = f"train {flags} --run.steps 1 --rollout.max-new-tokens 2 --data.eval --reward.workers 1"
    advice = f"Give --{setting}, or a recipe first, such as quickstart"
    follow(line, {}, advice, ("train", "train quickstart"))
    assert tiny.Run(Path("runs/quickstart")).steps


# The flags under which a step uses the settings whose names begin so.
USED_WITH = {
    ("critic.", "loss.ga", "rollout.group_size"): "--algorithm ppo --optim.mini-batches 1",
    ("data.max_tokens", "data.tokens_per_step", "loss.dpo_beta"): f"{tiny.supervised('dpo', '.')} --data.eval",
    ("environment.",): "--environment.function e.py:f --environment.workers 1",
    ("eval.", "run.eval_every", "run.keep_best"): "--data.eval eval.jsonl",
    ("lora.alpha",): "--lora.rank 2",
    ("loss.kl_",): "--loss.kl-coef 0.1",
    ("loss.weight_cap",): "--loss.surrogate capped_weight",
    ("reward.timeout", "reward.workers", "reward.concurrency"): "--reward.functions json",
}
# At their lower bounds, these would leave no row, or a function no time.
WORKABLE = {
    "data.max_prompt_tokens": 18,
    "data.max_tokens": 40,
    "reward.timeout_seconds": 10,
    "environment.timeout_seconds": 10,
}


@pytest.mark.parametrize("name", [name for name, setting in SETTINGS.items() if type(setting.default) in (int, float)])
def test_the_bounds_that_an_error_gives_are_the_settings_own_and_a_run_goes_on_at_the_lowest(run, name):
    number = type(SETTINGS[name].default)

    def problem(value):
        try:
            check(minirl.configure(settings={"model.path": "a/b", name: number(value)}), "plan")
        except UserError as error:
            return str(error)
        return ""

    if not (refusal := problem(-1)):
        assert SETTINGS[name].at_least < 0
        return
    rule = refusal.partition("must be ")[2]
    bounds = re.findall(r"(at least|at most|above|below|(?=0 for)) ?(\d[\d,]*(?:\.\d+|e-\d+)?)", rule)
    step = 1 if number is int else 1e-9
    values = [float(x.replace(",", "")) + {"above": step, "below": -step}.get(words, 0) for words, x in bounds]
    for value in values:
        assert rule not in problem(value)  # a rule that spans several settings may still object, and has its own case

    write(OWN_CODE)
    flags = next((flags for names, flags in USED_WITH.items() if name.startswith(names)), "")
    line = JUDGED if name.startswith("run.") else UNSAVED
    run(f"{line} {flags} --{name} {number(WORKABLE.get(name, min(values)))}")
    assert Path("runs/tiny/model").exists()


@pytest.mark.parametrize(
    ("algorithm", "first", "second"),
    [
        ("grpo", "rollout.prompts_per_step", "data.max_prompt_tokens"),
        ("sft", "data.tokens_per_step", "data.max_tokens"),
    ],
)
def test_a_trial_goes_on_with_the_setting_lowered_that_was_too_high(follow, algorithm, first, second):
    first_flag, second_flag = (f"--{name.replace('_', '-')}" for name in (first, second))
    line = f"train --model.path model --algorithm {algorithm} --run.trial-steps 1 --rollout.max-new-tokens 2"
    for flag in first_flag, second_flag:
        too_high = f"{line} {first_flag} 8 {second_flag} 8 {flag} {10**9} --rollout.group-size 2"
        if flag == "--rollout.prompts-per-step":  # any more would break the limit on a step's episodes first
            too_high += f" {flag} 250000 {second_flag} 500"
        assert "step 1/1" in follow(too_high, {}, f"Lower {first} or {second}", f"{flag} 16")
