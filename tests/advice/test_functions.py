"""The advice on the user's rewards, environments, tools and losses, and that of `minirl score`."""

import re
from pathlib import Path
from typing import Literal

import pytest

from minirl.functions.in_process import imported
from minirl.functions.tools import describe
from minirl.utils.errors import UserError
from tests import tiny
from tests.advice.cases import (
    JUDGED,
    ROWS,
    SCORE,
    SHORT,
    TEMPLATE,
    TOOL,
    TOOLS_TEMPLATE,
    TRAIN,
    chat,
    each_change,
    rows,
    write,
)

SAMPLE = {
    "step": 1,
    "group": 0,
    "prompt": "w9",
    "completion": "7",
    "completion_ids": [],
    "rewards": {},
    "finish": "stop",
}
FROM_B = SAMPLE | {"source": "b", "row_number": 1}
B = {"b.jsonl": '{"prompt": "w9", "level": 1}'}
BY_LEVEL = {"r.py": "def f(completion, level): return level"}
CASES = [
    (
        "score --reward.functions json",
        rows(SHORT),
        "Give the file, and then a recipe or the rewards",
        [("score", SCORE), ("score", "score a.jsonl quickstart --reward.workers 1")],
    ),
    (
        SCORE + " --run.seed 0",
        rows(SHORT),
        "Give --reward.functions, or a recipe after the file",
        ["--reward.functions json", ("a.jsonl", "a.jsonl tiny.toml")],
    ),
    (f"{SCORE} --reward.functions reward.py:even", rows(SHORT), "Give --model.path", ["--model.path model"]),
    (
        f"{SCORE} --reward.functions even_words",
        rows(SHORT),
        "file.py:name or module:name. The built-in rewards are math, exact, json",
        [("even", "reward.py:even"), ("even_words", "minirl.functions.builtin:valid_json"), ("even_words", "json")],
    ),
    (
        f"{SCORE} --reward.functions r.py:f",
        rows(SHORT | {"label": 1}) | {"r.py": "def f(completion, labl): return labl"},
        "Did you mean label? To use another column, give --data.columns labl=COLUMN",
        ["--data.columns labl=label", {"r.py": "def f(completion, label): return label"}],
    ),
    (
        f"{SCORE} --reward.functions r.py:f",
        rows(SHORT) | {"r.py": "def f(completions): return 1"},
        "name a parameter `completion`",
        [{"r.py": "def f(completion): return 1"}, {"r.py": "def f(completions): return [1]"}],
    ),
    (
        f"{SCORE} --reward.functions r.py:f",
        rows(SHORT) | {"r.py": "def f(completion, /): return 1"},
        "by keyword",
        [{"r.py": "def f(completion): return 1"}],
    ),
    (
        f"{SCORE} --reward.functions a/r.py:f b/r.py:f",
        rows(SHORT)
        | {f"{place}/r.py": "from helpers import f" for place in "ab"}
        | {f"{place}/helpers.py": "def f(completion): return 1" for place in "ab"},
        "Rename one",
        [{"b/helpers.py": None, "b/others.py": "def f(completion): return 1", "b/r.py": "from others import f"}],
    ),
    (
        f"{ROWS} --environment.function t.py:f --environment.workers 1",
        rows(SHORT) | {"t.py": "def f(turn): ..."},
        "needs a parameter `completion`",
        [{"t.py": "def f(completion): ..."}],
    ),
    (
        f"{ROWS} --environment.tools t.py:f --environment.workers 1",
        rows(SHORT) | {"t.py": "def f(key): ...", TEMPLATE: TOOLS_TEMPLATE},
        "needs a name and a type",
        [{"t.py": TOOL}],
    ),
    (
        f"{JUDGED} --environment.function e.py:f --environment.workers 1 --environment.max-turns 2",
        {"e.py": "def f(completion): return 1"},
        "An environment returns text, a list of messages that are not the assistant's, None for the end, or a dict",
        [
            {"e.py": f"def f(completion): return {reply}"}
            for reply in ("'w9'", chat("user"), None, {"messages": "w9", "reward": 1, "state": 2})
        ],
    ),
    (
        f"{SCORE} --reward.functions json",
        rows(SAMPLE, SAMPLE | {"group": "0"}),
        "Mend or remove this line",
        [rows(SAMPLE, SAMPLE), rows(SAMPLE)],
    ),
    (
        f"{SCORE} --reward.functions r.py:f",
        rows(SAMPLE) | BY_LEVEL,
        "Add what the functions take to each line",
        [rows(SAMPLE | {"level": 1})],
    ),
    (
        f"{SCORE} --reward.functions r.py:f",
        rows(FROM_B) | BY_LEVEL | B | {"config.toml": 'data.train = "b.jsonl"'},
        "Give the run's config.toml after the file",
        [("a.jsonl", "a.jsonl config.toml")],
    ),
    (
        f"{SCORE} --reward.functions json --data.train b.jsonl",
        rows(FROM_B) | {"b.jsonl": '{"prompt": "w8"}'},
        "Give the rows that the run had, or --data.train and --data.eval with no value",
        [B, "--data.train --data.eval"],
    ),
    (
        f"{SCORE} --reward.functions math",
        rows(*({"completion": "7", "answer": text, "label": "7"} for text in ("7", "It follows. " * 200))),
        "long solution. Mend the row. Or, for a new run, remove it, or name the right column",
        [rows({"completion": "7", "answer": "7"}), "--data.columns answer=label"],
    ),
]


@each_change(CASES)
def test_the_advice_works(follow, line, files, advice, change):
    assert follow(line, files, advice, change)


def test_the_advice_on_a_class_that_gives_no_reward_works(train, tmp_path, capsys):
    source = "class C:\n    def reset(self): ...\nclass D(C):\n    def get_reward(self):\n        return 2"
    (tmp_path / "c.py").write_text(source)

    def run(name, *flags):
        return train("--environment.factory", f"{tmp_path}/c.py:{name}", "--run.steps", 1, *flags, name=name)

    with pytest.raises(SystemExit):
        run("C", "--reward.functions")
    assert "a method `get_reward`, or set reward.functions" in capsys.readouterr().err
    assert {sample["reward"] for sample in run("D", "--reward.functions").samples} == {2}
    assert len(run("C").steps) == 1  # with the recipe's reward


@pytest.mark.parametrize(
    ("setting", "wrong", "advice", "mended"),
    [
        ("advantage", "(reward): ...", "Did you mean rewards", "(rewards): return rewards"),
        ("advantage", "(x): ...", "Choose from: rewards, episodes, groups", "(rewards, episodes): return rewards"),
        ("advantage", "(x): ...", "episodes, groups", "(rewards, groups): return rewards"),
        ("surrogate", "(logprobs, /): ...", "by keyword", "(logprobs): return -logprobs"),
        (
            "surrogate",
            "(logprobs): return logprobs.sum()",
            "a loss for each",
            "(logprobs): return -logprobs",
        ),
        (
            "surrogate",
            "(logprobs): return -logprobs, dict(a='b')",
            "a dict of numbers, or of a value",
            "(logprobs): return -logprobs, dict(a=1, b=logprobs)",
        ),
    ],
)
def test_the_advice_on_a_loss_of_the_users_works(follow, setting, wrong, advice, mended):
    follow(f"{JUDGED} --loss.{setting} mine.py:f", {"mine.py": f"def f{wrong}"}, advice, {"mine.py": f"def f{mended}"})
    assert tiny.Run(Path("runs/tiny")).steps[0]["grad_norm"] > 0


@pytest.mark.parametrize(("name", "advice"), [("evn", "Did you mean even?"), ("f", "Choose from: even, even_words")])
def test_a_function_that_is_suggested_can_be_loaded(run, name, advice):
    with pytest.raises(UserError, match=re.escape(advice)), imported("reward.functions", f"reward.py:{name}"):
        pass
    with imported("reward.functions", "reward.py:even") as even:
        assert even("", [2]) == 1


def test_a_class_serves_once_it_has_a_reset(follow):
    source = "class Game:\n    def get_reward(self): return 2\n"
    line = f"{TRAIN} --reward.functions --environment.factory e.py:Game --environment.workers 1"
    follow(line, {"e.py": source}, "needs a method `reset`", {"e.py": f"{source}    def reset(self): return 'w9'"})
    assert {sample["reward"] for sample in tiny.Run(Path("runs/tiny")).samples} == {2}


@pytest.mark.parametrize("kind", [str, int, float, bool, Literal["a"], list[int], dict[str, int], int | str], ids=str)
def test_a_tools_parameter_can_have_each_type_that_is_offered(kind):
    def tool(key): ...

    with pytest.raises(UserError, match="str, int, float, bool, a Literal, or a list, dict or union of them"):
        describe("tool", tool)
    tool.__annotations__["key"] = kind
    assert describe("tool", tool)["function"]["parameters"]["properties"]["key"]


def test_an_advantage_is_taken_once_it_gives_what_it_must(run, refusal):
    line = f"{JUDGED} --loss.advantage mine.py:f"
    for result, rule in [("1", "an entry for each of 3 episodes"), ("[[1] * 9] * 3", "one number, or one for each")]:
        write({"mine.py": f"def f(episodes): return {result}"})
        assert rule in refusal(line)
    write({"mine.py": "def f(episodes): return [1, 2, [3] * episodes[2].length]"})
    run(line)
    assert len(tiny.Run(Path("runs/tiny")).steps) == 1
