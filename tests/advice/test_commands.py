"""The advice of `minirl eval` and `minirl generate`, and on a start of `minirl train`."""

import itertools
import json
import re
import shutil
from pathlib import Path

import pytest

from minirl.cli.output import Inputs, Output
from minirl.utils.errors import UserError
from tests.advice.cases import (
    EVAL,
    SHORT,
    TRAIN,
    each_change,
    rows,
    write,
)

# With no reward, no worker has to start. Every word that the tiny model knows ends a completion.
GENERATE = "generate --model.path model --data.train eval.jsonl --output out.jsonl --rollout.stop w"
CASES = [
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
    *(
        (
            f"{EVAL} --reward.functions --reward.model {{judge}} {flags}",
            {},
            advice,
            changes,
        )
        for flags, advice, *changes in [
            (
                "--eval.temperature 0 --eval.samples 2",
                "Leave out --eval.samples, or sample with an --eval.temperature above 0",
                (" --eval.samples 2", ""),
                "--eval.temperature 1",
            ),
            ("--samples 900000000", "Lower --samples or", "--samples 2"),
            (
                f"--eval.max-new-tokens {10**13}",
                "Lower --samples or --eval.max-new-tokens",
                "--eval.max-new-tokens 2",
            ),
        ]
    ),
    *(
        (f"{GENERATE} {flags}", {}, advice, changes)
        for flags, advice, *changes in [
            ("--eval.samples 2", "Give --samples in its place", ("eval.samples", "samples")),
            ("--rollout.group-size 2", "Give --samples in its place", ("rollout.group-size", "samples")),
            ("--eval.temperature 2", "Give --rollout.temperature in its place", ("--eval.", "--rollout.")),
            ("--eval.top-p 0.5", "Give --rollout.top-p in its place", ("--eval.", "--rollout.")),
            ("--eval.max-new-tokens 9", "Give --rollout.max-new-tokens in its place", ("--eval.", "--rollout.")),
            ("--output out.csv", "End --output in .jsonl", ("out.csv", "out.jsonl")),
            (
                "--samples 2 --rollout.temperature 0",
                "Leave out --samples, or give a --rollout.temperature above 0",
                (" --samples 2", ""),
                "--rollout.temperature 1",
            ),
            (
                "--samples 2 --rollout.top-k 1",
                "Leave out --samples, or give --rollout.top-k 0",
                (" --samples 2", ""),
                "--rollout.top-k 0",
            ),
            (
                "--keep 1",
                "Give --reward.functions or --reward.model, or leave it out",
                "--reward.functions json --reward.workers 1",
                "--reward.model {judge}",
                (" --keep 1", ""),
            ),
            (
                f"--rollout.max-new-tokens {10**13}",
                "--samples or --rollout.max-new-tokens",
                "--rollout.max-new-tokens 9",
            ),
            (
                "--rollout.stop --rollout.max-new-tokens 1",
                "To let them end, raise --rollout.max-new-tokens.",
                "--rollout.max-new-tokens 200",
            ),
        ]
    ),
]


@each_change(CASES)
def test_the_advice_works(follow, line, files, advice, change):
    assert follow(line, files, advice, change)


@pytest.fixture
def kept(run):
    """Runs `minirl generate` with further flags, and gives the number of lines that it wrote."""
    numbers = itertools.count()

    def kept(flags):
        output = Path(f"out-{next(numbers)}.jsonl")
        run(f"{GENERATE} {flags} --output {output}")
        return output.read_text().count("\n")

    return kept


def test_the_advice_on_rewards_that_were_all_too_low_works(run, refusal, kept):
    flags = "--reward.model {judge} --samples"
    kept(f"{flags} 32")
    best = max(json.loads(line)["reward"] for line in Path("out-0.jsonl").read_text().splitlines()) - 1e-4
    assert "Lower it, or raise --samples" in refusal(f"{GENERATE} {flags} 1 --min-reward {best}")
    assert kept(f"{flags} 1 --min-reward -9") == 2 and kept(f"{flags} 32 --min-reward {best}")


def test_a_higher_limit_samples_for_the_rows_that_were_too_long(refusal, kept):
    write(rows(SHORT, {"prompt": "w9 w9"}))
    flags = "--data.train a.jsonl --reward.model {judge} --data.max-prompt-tokens"
    assert "To sample for them, raise --data.max-prompt-tokens" in refusal(f"{GENERATE} {flags} 5 --min-reward 99")
    assert (kept(f"{flags} 5"), kept(f"{flags} 6")) == (1, 2)


@pytest.mark.parametrize(("limit", "low", "high"), [("max-turns", 1, 2), ("max-turn-tokens", 1, 200)])
def test_a_higher_limit_of_an_environment_lets_its_episodes_end(refusal, kept, limit, low, high):
    write({"e.py": "def f(completion, turns): return 'w9' if len(turns) < 2 else None"})
    flags = f"--environment.function e.py:f --environment.workers 1 --rollout.stop --environment.{limit}"
    assert re.search(f"To let them end, raise .*--environment.{limit}", refusal(f"{GENERATE} {flags} {low}"))
    assert kept(f"{flags} {high}")


def write_output(path, seed=0, stop_after=None, meanwhile=lambda: None):
    """Write two rows as `minirl generate` does, and return the file's text. A stop leaves it unfinished."""
    output = Output(Path(path), Inputs({"run.seed": seed}, lambda rows, running: running + sum(rows)))
    with output.claimed():
        for row in range(output.record.rows_done, stop_after or 2):
            output.append(range(row, row + 1), [{"row": row}], {})
        meanwhile()
        if not stop_after and not output.is_finished:
            output.finish()
    return output.path.read_text() if output.is_finished else ""


WHOLE = '{"row": 0}\n{"row": 1}\n'
ANOTHER, LINES, RECORD = "another --output", "a.progress/lines.jsonl", "a.progress/record.json"


@pytest.mark.parametrize(
    ("stop_after", "files", "seed", "way"),
    [
        (stop_after, files, seed, way)
        for stop_after, files, seed, *ways in [
            (1, {}, 1, "put those back", ANOTHER, "remove a.progress"),
            (1, {LINES: ""}, 0, ANOTHER, "remove a.progress"),
            (1, {RECORD: "{"}, 0, ANOTHER, "remove a.progress"),
            (None, {}, 1, ANOTHER, "remove it"),
            (None, {RECORD: "{"}, 0, "already exists. Give another --output.$"),  # without the record it is anyone's
        ]
        for way in ways
    ],
)
def test_the_advice_on_an_output_that_was_begun_works(tmp_path, monkeypatch, stop_after, files, seed, way):
    monkeypatch.chdir(tmp_path)
    write_output("a", stop_after=stop_after)
    write(files)
    with pytest.raises(UserError, match=way):
        write_output("a", seed)
    if way == "remove a.progress":
        shutil.rmtree("a.progress")
    elif way == "remove it":
        Path("a").unlink()
    assert write_output("b" if ANOTHER in way else "a", 0 if way == "put those back" else seed) == WHOLE


def test_the_advice_on_an_output_that_another_has_taken_works(tmp_path):
    def second_command():
        with pytest.raises(UserError, match=r"Another command is writing .* Give another --output"):
            write_output(path)
        assert write_output(tmp_path / "b") == WHOLE
        path.write_text("mine")

    path = tmp_path / "a"
    with pytest.raises(UserError, match="Move it away, and give the same command again"):
        write_output(path, meanwhile=second_command)
    path.rename(tmp_path / "away")
    assert write_output(path) == WHOLE
