"""The advice on the user's functions, and that of `minirl score`, `eval` and `generate`."""

import pytest

from tests.advice.cases import EVAL, ROWS, SCORE, SHORT, TEMPLATE, TOOL, TOOLS_TEMPLATE, TRAIN, each_change, rows

CASES = [
    ("score --reward.functions json", rows(SHORT), "Give the file", [("score", SCORE)]),
    (SCORE + " --run.seed 0", rows(SHORT), "Give --reward.functions", ["--reward.functions json"]),
    (f"{SCORE} --reward.functions reward.py:even", rows(SHORT), "Give --model.path", ["--model.path model"]),
    (f"{SCORE} --reward.functions even_words", rows(SHORT), "file.py:name", [("even", "reward.py:even")]),
    (
        f"{SCORE} --reward.functions r.py:f",
        rows(SHORT | {"label": 1}) | {"r.py": "def f(completion, level): return level"},
        "give --data.columns level=COLUMN",
        ["--data.columns level=label"],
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
    (f"{EVAL} --output train.jsonl", {}, "Give another --output", ["--output out.jsonl"]),
    (f"{EVAL} --greedy --samples 2", {}, "Leave out --samples, or sample", [("--samples 2", ""), ("--greedy", "")]),
    (f"{EVAL} --data.eval", {}, "or --data.eval-fraction", ["--data.eval eval.jsonl", "--data.eval-fraction 0.2"]),
    (
        f"{EVAL} --algorithm sft --reward.functions",
        {},
        "Give --reward.functions, or --reward.model",
        ["--reward.functions json", "--reward.model {judge}"],
    ),
    (f"{TRAIN} --run.dir mine", {"mine/config.toml": "# mine"}, "Give another --run.dir", ["--run.dir other"]),
    (f"{TRAIN} --system.memory-limit-gib 0.1", {}, "--system.memory-limit-gib 0", ["--system.memory-limit-gib 0"]),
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
