"""Rows of any shape, from several sources, in data sets that are too large to read at the start."""

import json
from collections import Counter

import pytest

from minirl.config import DataConfig
from minirl.data import dataset
from minirl.data.examples import Conversations
from minirl.data.held_out import train_and_held_out
from minirl.data.prompts import Prompts
from minirl.data.rows import answer_in
from minirl.data.tokenizer import Tokenizer
from minirl.utils.errors import UserError
from tests import tiny

CHAT = [{"role": "user", "content": "w9 12"}]
ANSWERED = [*CHAT, {"role": "assistant", "content": "7"}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "w9 12", "answer": "7"},
        {"Question": "w9 12", "ANSWER": "7", "solution": "w8"},
        {" problem ": "w9 12", "solution": "7", "prompt": float("nan")},
        {"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "7"}},
        {"prompt": json.dumps(CHAT), "ground_truth": "7"},
        {
            "prompt": [{"role": "User", "content": [{"type": "text", "text": "w9 12"}], "tool_calls": None}],
            "answer": "7",
        },
        {"instruction": "w9", "input": 12.0, "output": "7"},
        {"conversations": [{"from": "human", "value": "w9 12"}, {"from": "gpt", "value": 7}]},
        {"conversations": [{"from": "user", "value": "w9 12"}, {"from": "assistant", "value": "7"}]},
        {"Messages": ANSWERED},
        {"problem": "w9 12", "answer": "", "reward_model": '{"ground_truth": "7"}'},
    ],
)
def test_every_shape_gives_the_same_prompt_and_answer(folder, row):
    [prompt] = Prompts(tiny.as_rows([row]), Tokenizer(folder), DataConfig()).sample
    assert (prompt.ids, answer_in(prompt.row)) == ([0, 6, 9, 2, 1, 7], "7")


def test_settings_name_columns_and_add_a_system_message_and_an_instruction(folder, tmp_path):
    rows = [{"query": "w9", "prompt": "w30", "meta": {"Label": 3}}, {"prompt": "w10", "system": "w21"}]
    sources = (str(tiny.write_rows(tmp_path / "a.jsonl", rows)),)
    config = DataConfig(train=sources, columns=("prompt=QUERY", "answer=meta.label"), system="w20", instruction="w22")
    first, second = Prompts(train_and_held_out(config, 0)[0], Tokenizer(folder), config).sample
    assert (first.ids, answer_in(first.row)) == ([0, 5, 20, 1, 6, 9, 22, 1, 7], 3)
    assert second.ids == [0, 5, 21, 1, 6, 10, 22, 1, 7]
    with pytest.raises(UserError, match=r'names "qeury".*This row has: query'):
        train_and_held_out(DataConfig(train=sources, columns=("prompt=qeury",)), 0)


def numbered(numbers, words=1):
    return [{"prompt": "w9 " * words, "completion": "w10", "n": number} for number in numbers]


@pytest.mark.parametrize("weights", [(1, 1), (0.02, 0.98), (0, 1), ()])
def test_sources_are_mixed_by_weight_and_gone_through_evenly(folder, weights):
    rows = tiny.as_rows(numbered(range(3)), numbered(range(100, 127)))
    prompts = Prompts(rows, Tokenizer(folder), DataConfig(weights=weights))
    counts = Counter(prompt.row.get("n") for prompt in prompts.draw(range(6000), 0).values())
    shares = weights or (3, 27)
    for numbers, share in zip([range(3), range(100, 127)], shares, strict=True):
        expected = 6000 * share / sum(shares) / len(numbers)
        assert [counts[number] for number in numbers] == pytest.approx(
            [expected] * len(numbers), rel=0.05, abs=10 * bool(share)
        )


def test_a_held_out_fraction_comes_from_all_sources_and_is_never_trained_on(tmp_path):
    sources = tuple(
        str(tiny.write_rows(tmp_path / f"{n}.jsonl", [{"prompt": f"w{k}"} for k in range(n, n + 50)])) for n in (0, 50)
    )
    train, held_out = train_and_held_out(DataConfig(train=sources, eval_fraction=0.2), 0)
    assert {n for epoch in range(20) for n in train.order((9, 1), 0, epoch)} == set(range(100)) - set(held_out.numbers)
    assert len(held_out) == 20 and all(map(len, held_out.by_source()))


@pytest.fixture
def large(monkeypatch):
    """Any data set counts as large, and is sampled at its first and last rows."""
    monkeypatch.setattr(dataset, "READ_WHOLE_UP_TO", 0)
    monkeypatch.setattr(dataset, "SAMPLE_ROWS", 2)


def test_a_large_data_set_is_tokenised_only_as_it_is_drawn(folder, tmp_path, monkeypatch):
    config = DataConfig(train=(str(tiny.write_rows(tmp_path / "a.jsonl", numbered(range(50_000)))),))
    encode, encoded = Tokenizer.encode, []
    monkeypatch.setattr(Tokenizer, "encode", lambda self, texts: encoded.extend(texts) or encode(self, texts))
    prompts = Prompts(train_and_held_out(config, 0)[0], Tokenizer(folder), config)
    assert len({prompt.row.get("n") for prompt in prompts.draw(range(32), 0).values()}) == 32
    assert (len(prompts), prompts.longest) == (50_000, config.max_prompt_tokens)
    assert len(encoded) <= dataset.SAMPLE_ROWS + 32


def test_in_a_large_data_set_another_row_stands_in_for_a_dropped_one(folder, large):
    rows = tiny.as_rows(numbered(range(5)) + numbered(range(5, 15), words=9) + numbered(range(15, 20)))
    prompts = Prompts(rows, Tokenizer(folder), DataConfig(max_prompt_tokens=8))
    drawn = prompts.draw(range(20), 0)
    assert {prompt.row.get("n") for prompt in drawn.values()} == {*range(5), *range(15, 20)}
    assert all(prompts.draw([place], 0) == {place: drawn[place]} for place in drawn)


def test_an_epoch_of_a_large_data_set_has_every_example_once(folder, large):
    examples = Conversations(tiny.as_rows(numbered(range(100))), Tokenizer(folder), DataConfig(tokens_per_step=70))
    steps = [examples.read(examples.rows_in_step(step, 0)) for step in range(1, examples.steps_per_epoch + 1)]
    assert sorted(example.row.get("n") for step in steps for example in step) == list(range(100))
    assert {sum(example.tokens for example in step) for step in steps} == {70}


def test_a_large_data_set_gives_the_run_of_a_small_one(train, unbroken, folder, request):
    expected = unbroken()
    request.getfixturevalue("large")
    train().assert_same(expected, folder)


def test_a_broken_row_that_is_met_late_can_be_mended_and_the_run_goes_on(
    train, unbroken, folder, tmp_path, request, capsys
):
    expected, path = unbroken(), tmp_path / "train.jsonl"
    request.getfixturevalue("large")
    clean = path.read_text()
    early = {sample["prompt"] for sample in expected.samples if sample["step"] == 1}
    late = next(line for line in clean.splitlines()[1:-1] if not any(json.loads(line)["prompt"] in x for x in early))
    path.write_text(clean.replace(late, '{"prompt": ["w9"]}'))
    with pytest.raises(SystemExit):
        train()
    assert f"train.jsonl, line {clean.splitlines().index(late) + 1}: message 1" in capsys.readouterr().err
    path.write_text(clean)
    run = train()
    assert "resuming from step" in capsys.readouterr().out
    run.assert_same(expected, folder)


def test_a_name_with_several_columns_takes_the_first_that_a_row_has(tmp_path):
    rows = [{"query": "a"}, {"task": "b"}, {"query": None, "task": "c"}, {"query": "d", "task": "e"}]
    source = str(tiny.write_rows(tmp_path / "rows.jsonl", rows))
    train, _ = train_and_held_out(DataConfig(train=(source,), columns=("prompt=query", "prompt=task")), 0)
    assert [row.get("prompt") for row in train] == ["a", "b", "c", "d"]
