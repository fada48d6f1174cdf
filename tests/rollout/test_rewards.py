import json
import subprocess
import sys
import textwrap

import pytest

from minirl.config import Config, RewardConfig
from minirl.data.prompts import Prompt
from minirl.data.rows import Row
from minirl.data.tokenizer import Tokenizer
from minirl.episode import Episode
from minirl.functions.arguments import Arguments
from minirl.rollout.rewards import RewardCalls, Rewards
from minirl.utils.errors import UserError
from tests import tiny
from tests.jobs import wait_until

pytestmark = pytest.mark.usefixtures("short_completions")

CHAT = [{"role": "user", "content": "w9"}]
PROMPTS = [
    Prompt([9], Row({"prompt": "w9", "answer": "w10", "extra": 1}, "rows, line 1")),
    Prompt([9], Row({"prompt": CHAT, "answer": "w21"}, "rows, line 2")),
]


def make_episodes():
    completions = [10, tiny.END], [11], [20, tiny.END], [21, tiny.END]
    return [Episode(number // 2, 0, [9], ids) for number, ids in enumerate(completions)]


def ending(episodes):
    for episode in episodes:
        episode.finish = "stop" if episode.completion_ids[-1] == tiny.END else "length"
        yield episode


@pytest.fixture
def start(tmp_path, folder):
    started = []

    def start(source, names=("f",), file="reward.py", prompts=PROMPTS, **settings):
        (tmp_path / file).write_text(textwrap.dedent(source))
        functions = tuple(f"{tmp_path / file}:{name}" for name in names)
        config = RewardConfig(**{"functions": functions, "workers": 2, **settings})
        started.append(
            Rewards(config, Arguments(Config(reward=config), Tokenizer(folder), [[prompt.row for prompt in prompts]]))
        )
        started[-1].warnings = started[-1].check()
        return started[-1]

    yield start
    for rewards in started:
        rewards.close()


def score_as_they_end(rewards, episodes, ended, prompts):
    scoring = RewardCalls(rewards, episodes, prompts)
    for episode in ended:
        scoring.submit(episode)
    scoring.wait()


def score(rewards):
    episodes = make_episodes()
    score_as_they_end(rewards, episodes, ending(reversed(episodes)), PROMPTS)
    return episodes


def values(episodes):
    return [episode.reward for episode in episodes]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


@pytest.mark.parametrize(
    "source",
    [
        "def f(completion, answer): return completion == answer",
        "async def f(answer, *, completion, other=3): return float(completion == answer)",
        "import numpy\ndef f(completion_ids, **_): return numpy.isin([ids[0] for ids in completion_ids], [10, 21])",
        "async def f(completion_ids): return [float(ids[0] in (10, 21)) for ids in completion_ids]",
        "from signal import *\ndef f(completion, answer): signal(SIGALRM, id); alarm(9); return completion == answer",
    ],
)
def test_forms_of_function(start, source):
    assert values(score(start(source))) == [1, 0, 0, 1]


def test_what_each_form_is_given(start, tmp_path):
    source = f"""
        import json
        def note(arguments):
            with open({str(tmp_path / "calls")!r}, "a") as file:
                file.write(json.dumps(arguments) + "\\n")
        def one(completion, **rest):
            note({{"completion": completion, **rest}})
        def batch(**arguments):
            assert callable(arguments.pop("log_metric")) and callable(arguments.pop("log_extra"))
            assert arguments.pop("trainer_state").global_step == 0
            note(arguments)
            return [None] * 2
    """
    score(start(source, ["one", "batch"], workers=1))
    calls = [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]
    assert len(calls) == 4 + 2
    assert dict(prompt=CHAT, completion="w20", completion_ids=[20, 1], finish="stop", answer="w21", extra=None) in calls
    as_text = dict(prompts=["w9"] * 2, completions=["w10", "w11"], completion_ids=[[10, 1], [11]])
    assert as_text | dict(finish=["stop", "length"], answer=["w10"] * 2, extra=[1, 1]) in calls
    [as_messages] = [call for call in calls if call.get("prompts") == [CHAT] * 2]
    assert as_messages["completions"] == [[{"role": "assistant", "content": text}] for text in ("w20", "w21")]


def test_weights_and_none(start):
    source = """
        def f(completion): return None if completion in ("w10", "w11") else 1
        def g(completion): return None if completion in ("w11", "w20") else 3
    """
    episodes = score(start(source, ["f", "g"], weights=(0.5, -2.0)))
    assert values(episodes) == [-6, None, 0.5, -5.5]
    assert not any(episode.failures for episode in episodes)


@pytest.mark.parametrize("form", ["f", "batch"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("float('nan')", "nan"),
        ("'1.0'", "not a finite number"),
        ("sys.exit(3)", "SystemExit"),
        ("os._exit(3)", "exit code 3"),
        ("re.match('(a+)+$', 'a' * 99 + 'b')", "timed out"),
    ],
)
def test_a_fault_on_one_completion_costs_only_that_episode(start, form, fault, reason):
    source = f"""
        import os, re, sys
        def f(completion): return {fault} if completion == "w11" else 1
        def batch(completions): return [f(completion) for completion in completions]
        def fine(completion): return 1
    """
    rewards = start(source, [form, "fine"], timeout_seconds=1, workers=1)
    episodes = score(rewards)
    assert values(episodes) == [2, None, 2, 2]
    assert reason in episodes[1].failures[rewards.specs[0]]
    rewards.check_some_worked(episodes)


def test_start_up_does_not_count_against_the_limit(start):
    source = "import os, time\ntime.sleep(1.5)\ndef f(completion): return os._exit(1) if completion == 'w20' else 1"
    assert values(score(start(source, timeout_seconds=1, workers=1))) == [1, 1, None, 1]


@pytest.mark.parametrize("returned", ["[1.0]", "1.0"])
def test_a_wrong_list_names_the_function(start, returned):
    with pytest.raises(UserError, match=r"reward\.py:f was given 2 completions"):
        score(start(f"def f(completions): return {returned}"))


def test_a_function_that_gave_one_number_for_a_list_works_once_it_names_completion(start):
    with pytest.raises(UserError, match="name a parameter `completion`"):
        score(start("def f(completions): return 1"))
    assert values(score(start("def f(completion): return 1"))) == [1] * 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", r"reward\.py, line 1: ModuleNotFoundError.*no_such_module"),
        ("def f(:", "SyntaxError.*line 1"),
        ("def ff(completion): ...\nf = 3", "no function f"),
        ("import os; os._exit(7)", "exit code 7"),
        ("def f(completion, anwser): ...", "needs `anwser`.*Did you mean answer"),
        ("def f(completion, /): ...", "by keyword"),
    ],
)
def test_a_function_that_cannot_work_is_refused_at_the_start(start, source, message):
    with pytest.raises(UserError, match=message):
        start(source)


def test_a_file_may_import_its_neighbours_and_be_called_math(start, tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUE = 16")
    source = "import math, neighbour\ndef f(completion): return math.sqrt(neighbour.VALUE)"
    assert values(score(start(source, file="math.py"))) == [4] * 4


def test_a_files_own_neighbour_wins_and_a_clash_is_refused(start, tmp_path, monkeypatch):
    for value, name in enumerate(["a", "b", "."]):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "helpers.py").write_text(f"VALUE = {value}")
        (tmp_path / name / "r.py").write_text("import helpers\ndef f(completion): return helpers.VALUE")
    monkeypatch.chdir(tmp_path)
    assert values(score(start("", functions=(f"{tmp_path}/b/r.py:f",)))) == [1] * 4
    with pytest.raises(UserError, match=r"a/helpers\.py and .*b/helpers\.py share a module name"):
        start("", functions=(f"{tmp_path}/a/r.py:f", f"{tmp_path}/b/r.py:f"))
    (tmp_path / "b/helpers.py").rename(tmp_path / "b/others.py")
    (tmp_path / "b/r.py").write_text("import others\ndef f(completion): return others.VALUE")
    assert values(score(start("", functions=(f"{tmp_path}/a/r.py:f", f"{tmp_path}/b/r.py:f")))) == [1] * 4


def test_an_alarm_left_armed_does_not_hit_the_next_call(start):
    assert values(score(start("import signal\ndef f(completion): return signal.alarm(50)", workers=1))) == [0] * 4


def test_rows_that_lack_a_needed_column_are_pointed_out(start):
    [warning] = start("def f(completion, answer, extra): ...").warnings
    assert "`extra` in 1 rows that lack it, first at rows, line 2" in warning


def test_a_function_in_a_module(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert values(score(start("def f(completion): return 5", functions=("reward:f",)))) == [5] * 4


def test_workers_see_no_gpu_and_no_rank(start, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    source = (
        "from os import environ as e\ndef f(completion): return e['CUDA_VISIBLE_DEVICES'] == '' and 'RANK' not in e"
    )
    assert values(score(start(source))) == [1] * 4


def test_an_episode_is_scored_while_others_still_decode(start, tmp_path):
    rewards = start(f"def f(completion): open({str(tmp_path)!r} + '/' + completion, 'w').close(); return 1")
    episodes = make_episodes()

    def decoding():
        yield episodes[0]
        wait_until((tmp_path / "w10").exists)
        yield from episodes[1:]

    score_as_they_end(rewards, episodes, decoding(), PROMPTS)
    assert values(episodes) == [1] * 4


def test_a_busy_worker_and_its_children_end_when_their_rank_is_killed(tmp_path):
    pids = tmp_path / "pids"
    (tmp_path / "reward.py").write_text(
        "import os, re, subprocess\n"
        "def f(completion):\n"
        "    child = subprocess.Popen(['sleep', '100'])\n"
        f"    print(os.getpid(), child.pid, file=open({str(pids)!r}, 'w'), flush=True)\n"
        "    re.match('(a+)+$', 'a' * 99 + 'b')\n"
    )
    program = f"""if True:
        from minirl.functions.calls import Call, WorkerConfig
        from minirl.functions.workers import Workers
        workers = Workers(WorkerConfig("reward.functions", ("{tmp_path}/reward.py:f",), 100), 1, 1)
        workers.submit(Call(0, dict(completion=""))).result()
    """
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=tiny.ROOT) as rank:
        wait_until(lambda: pids.exists() and pids.read_text().endswith("\n"))
        assert all(map(is_running, pids.read_text().split()))
        rank.kill()
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))


def score_row(start, source, row, **settings):
    prompts = [Prompt([9], Row(row, "here"))] * 2
    rewards, episodes = start(source, prompts=prompts, **settings), make_episodes()
    score_as_they_end(rewards, episodes, ending(episodes), prompts)
    return episodes


VERL_ROW = {"prompt": CHAT, "data_source": "sums", "reward_model": {"ground_truth": "w10"}, "extra_info": {"n": 4}}


@pytest.mark.parametrize(
    "source",
    [
        """
        def f(data_source, solution_str, ground_truth, extra_info=None):
            return {"score": solution_str == ground_truth, "n": extra_info["n"], "from": data_source}
        """,
        """
        def f(data_sources, solution_strs, ground_truths, extra_infos):
            every = zip(data_sources, solution_strs, ground_truths, extra_infos)
            return [{"score": said == right, "n": info["n"], "from": source} for source, said, right, info in every]
        """,
    ],
)
def test_verls_functions_work_as_they_are(start, source):
    episodes = score_row(start, source, VERL_ROW)
    assert values(episodes) == [1, 0, 0, 0]
    assert (episodes[0].scores, episodes[0].extras) == ({"f": 1, "f/n": 4}, {"n": 4, "from": "sums"})


def test_verls_function_on_rows_of_another_shape(start):
    source = "def f(data_source, solution_str, ground_truth, extra_info): return solution_str == ground_truth"
    assert values(score_row(start, source, {"Problem": "w9", "Solution": "w11"})) == [0, 1, 0, 0]


def test_trls_hooks(start):
    source = """
        def f(completion_ids, trainer_state, log_metric, **more):
            log_metric("size", len(completion_ids)), log_metric("size", 4)
            more["log_extra"]("first", [ids[0] for ids in completion_ids])
            return [trainer_state.max_steps - trainer_state.global_step] * len(completion_ids)
    """
    episodes = score(start(source))
    assert [episode.scores for episode in episodes] == [{"f": 500, "f/size": 3}] * 4
    assert [episode.extras["first"] for episode in episodes] == [10, 11, 20, 21]


@pytest.mark.parametrize(
    ("annotation", "stored", "given"),
    [(": str", 42, "42"), (": str", 42.0, "42"), (": int", "42", 42), (": float | None", "0.5", 0.5), ("", 42, 42)],
)
def test_a_column_comes_as_the_function_annotates_it(start, annotation, stored, given):
    source = f"def f(completion, level{annotation}): return repr(level) == {repr(given)!r}"
    assert values(score_row(start, source, {"prompt": "w9", "LEVEL": stored})) == [1] * 4


def test_an_argument_from_the_settings_yields_to_a_column(start):
    rewards = start("def f(completion, extra, bonus=9): return extra + bonus", arguments=("extra=5",))
    assert values(score(rewards)) == [10, 10, 14, 14]


def test_a_dict_without_a_score_is_a_failure(start):
    assert all('"score"' in str(episode.failures) for episode in score(start("def f(completion): return {'acc': 1}")))


def test_functions_of_one_name_are_told_apart(start):
    [episode, *_] = score(start("def f(completion): return 1", ["f", "f"], weights=(1.0, 2.0)))
    assert (episode.scores, episode.reward) == ({"f": 1, "f_2": 1}, 3)


@pytest.mark.parametrize("cap", [2, 4])
def test_async_functions_run_at_once_up_to_the_cap(start, cap):
    source = f"""
        import asyncio
        inside, most, barrier = 0, 0, asyncio.Barrier({cap})
        async def f(completion):
            global inside, most
            most = max(most, inside := inside + 1)
            await barrier.wait()
            await asyncio.sleep(0.1)
            inside -= 1
            return most
    """
    assert values(score(start(source, workers=1, concurrency=cap))) == [cap] * 4


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("await asyncio.sleep(99)", "timed out"),
        ("time.sleep(99)", "timed out"),
        ("os._exit(3)", "code 3"),
        ("exit()", "Exit"),
    ],
)
def test_a_fault_in_one_async_call_costs_only_that_episode(start, fault, reason):
    source = f"""
        import asyncio, os, time
        async def f(completion):
            await asyncio.sleep(0.1 if completion == "w11" else 0.3)
            return {fault} if completion == "w11" else 1
    """
    episodes = score(start(source, timeout_seconds=1))
    assert values(episodes) == [1, None, 1, 1]
    assert reason in str(episodes[1].failures)
