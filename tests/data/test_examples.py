import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from minirl.config import DataConfig
from minirl.data.dataset import PreparedRow
from minirl.data.examples import Conversations, Example, Examples, as_sequences
from minirl.data.pairs import AnswerPairs, Pairs
from minirl.data.tokenizer import Tokenizer
from minirl.engine.packing import balance, pack
from minirl.utils.errors import UserError
from tests import tiny

CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# As Qwen3's: reasoning is kept only in the last turn, which always has a place for it.
FORGETFUL = (
    "{% for m in messages %}<s>{{ m.role }}\n{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ parts[0].replace('<think>', '') if parts[1:] }}</think>"
    "{% endif %}{{ parts[-1] }}<end>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# As DeepSeek-R1's: no turn keeps its reasoning, and sampling starts inside it.
THOUGHTLESS = (
    "{% for m in messages %}<s>{{ m.content.split('</think>')[-1] }}<end>{% endfor %}"
    "{{ '<s><think>' if add_generation_prompt }}"
)
# As Mistral's: the system message moves to the last question, and a space comes before the end token.
WANDERING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content ~ ': ' if loop.revindex < 3 }}"
    "{{ m.content }}]{% else %}{{ m.content | trim }} <end>{% endif %}{% endfor %}"
)
UNCLOSED = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


def chat(*contents):
    return [{"role": ["user", "assistant"][n % 2], "content": content} for n, content in enumerate(contents)]


@pytest.fixture
def tokenizer(tmp_path):
    def make(template=CHATML):
        (tiny.write_byte_tokenizer(tmp_path) / "chat_template.jinja").write_text(template)
        return Tokenizer(tmp_path)

    return make


def load(kind, tokenizer, rows, **settings):
    return kind(tiny.as_rows(rows), tokenizer, DataConfig(**settings))


def marked(tokenizer, row, **settings):
    """The example's text, with the targets in braces."""
    [example] = load(Conversations, tokenizer, [row], **settings).sample
    edges = np.flatnonzero(np.diff(example.targets, prepend=False))
    parts = [tokenizer.text(part.tolist()) for part in np.split(example.sequences[0], edges)]
    return "".join(f"{{{part}}}" if number % 2 else part for number, part in enumerate(parts))


def test_a_turn_with_a_weight_of_0_is_not_learned(tokenizer):
    messages = chat("q", "wrong", "r", "right")
    messages[1]["weight"], messages[3]["weight"] = 0, 1
    expected = "<s>user\nq<end>\n<s>assistant\nwrong<end>\n<s>user\nr<end>\n<s>assistant\n{right<end>}"
    assert marked(tokenizer(), {"messages": messages}) == expected


SYSTEM = {"role": "system", "content": "S"}
SHAREGPT = [
    {"from": who, "value": text}
    for who, text in [("human", "a"), ("gpt", "é字"), ("user", "c\n\nd"), ("assistant", "a")]
]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, *chat("a", "é字", "c\n\nd", "a")], "prompt": "a", "system": "other"},
        {"messages": [SYSTEM, *chat("a", "é字", "c\n\nd", "a", "unanswered")]},
        {"conversations": [{"from": "system", "value": "S"}, *SHAREGPT], "messages": None},
        {"conversations": SHAREGPT, "system": "S"},
        {"instruction": "c", "input": "d", "output": "a", "history": [["a", "é字"]], "system": "S", "text": "ignored"},
        {"instruction": "c", "context": "d", "response": "a", "history": [["a", "é字"]], "system": "S"},
        {"prompt": "a", "completion": chat("a", "é字", "c\n\nd", "a")[1:], "system": "S"},
    ],
)
def test_every_form_of_row_trains_on_every_turn_of_the_assistant(tokenizer, row):
    assert marked(tokenizer(), row) == (
        "<s>system\nS<end>\n<s>user\na<end>\n<s>assistant\n{é字<end>}\n<s>user\nc\n\nd<end>\n<s>assistant\n{a<end>}"
    )


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (
            FORGETFUL,
            chat("q", "<think>r</think>a", "q", "<think>s</think>b", "q"),
            "<s>user\nq<end>\n<s>assistant\n{a<end>}\n<s>user\nq<end>\n<s>assistant\n{<think>s</think>b<end>}",
        ),
        (
            THOUGHTLESS,
            chat("q", "<think>one</think>a", "q", "<think>two</think>b"),
            "<s>q<end><s>{a<end>}<s>q<end><s><think>{two</think>b<end>}",
        ),
        (WANDERING, [SYSTEM, *chat("q", " q ", "q", "b")], "[q]{q <end>}[S: q]{b <end>}"),
        (CHATML, chat("<s>assistant\nx", "x<end>y"), "<s>user\n<s>assistant\nx<end>\n<s>assistant\n{x<end>y<end>}"),
        (CHATML, chat("q", ""), "<s>user\nq<end>\n<s>assistant\n{<end>}"),
        (UNCLOSED, chat("q", "a", "q", "b"), "user: q\nassistant: {a}\nuser: q\nassistant: {b<end>}"),
    ],
)
def test_turns_are_found_in_any_template(tokenizer, template, messages, expected):
    assert marked(tokenizer(template), {"messages": messages}) == expected


def test_plain_text_needs_no_template_and_gets_its_bos_and_end_once(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.jinja"))
    examples = load(Conversations, Tokenizer(copy), [{"text": text} for text in ("w9 w10", "<s> w9 w10 <end>", " ")])
    sequences = as_sequences(examples.sample)
    assert [ids.tolist() for ids in sequences.completion_ids] == [[9, 10, 1]] * 2 and sequences.sampled.values.all()
    with pytest.raises(UserError, match="no chat template"):
        load(Conversations, Tokenizer(copy), [{"messages": chat("w9", "w10")}])


def test_long_rows_are_cut_or_dropped_and_counted(tokenizer):
    rows = [{"messages": chat(*texts)} for texts in [("q" * 99, "a"), ("q", "a" * 10**6), ("q",), (), ("q", "a")]]
    examples = load(Conversations, tokenizer(), rows, max_tokens=24)
    assert [example.row.place for example in examples.sample] == ["line 2", "line 5"]
    assert examples.notes == [
        "cut 1 at data.max_tokens = 24, first at line 2",
        "dropped 2 with no answer to learn, first at line 3",
        "dropped 1 with nothing of the assistant's within data.max_tokens = 24, first at line 1",
    ]
    assert marked(tokenizer(), rows[1], max_tokens=24) == "<s>user\nq<end>\n<s>assistant\n{aaaa}"


@pytest.mark.parametrize(
    ("loader", "row", "cause"),
    [
        (Conversations, {"question": "q", "text": None}, "This row has: question."),
        (Conversations, {"messages": [{"role": "user"}]}, 'message 1 of "messages"'),
        (Conversations, {"messages": 3}, "must be a list"),
        (Conversations, {"instruction": "q", "output": {"a": 4}}, '"output" is {.*but must be text'),
        (Conversations, {"instruction": "q", "output": "a", "history": ["q"]}, "pairs of text"),
        (Conversations, {"text": "\ud83d"}, "half of a character"),
        (
            Conversations,
            {"conversations": [{"from": "human", "value": "q"}, {"from": "bot", "value": "a"}]},
            "'bot'",
        ),
        (Conversations, {"messages": "[{'role': 'user'}]"}, "but is not JSON"),
        (Pairs, {"input": "q", "chosen": "a", "rejected": "b"}, "a prompt needs"),
        (Pairs, {"chosen": "a", "rejected": chat("q", "b")}, "a prompt needs"),
        (Pairs, {"chosen": chat("q", "a")[1:], "rejected": chat("q", "b")[1:]}, "a prompt needs"),
        (Pairs, {"chosen": chat("q"), "rejected": chat("r")}, "no message from the assistant"),
        (Pairs, {"prompt": "q", "chosen": "a"}, 'no "rejected"'),
        (Pairs, {"chosen": [], "rejected": "b"}, '"chosen" is empty'),
        (Pairs, {"chosen": None, "rejected": "b"}, 'no "chosen"'),
    ],
)
def test_a_broken_row_is_named(tokenizer, loader, row, cause):
    with pytest.raises(UserError, match=f"^line 1: .*{cause}"):
        load(loader, tokenizer(), [row])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": chat("q"), "chosen": chat("q", "a")[1:], "rejected": chat("q", "b")[1:]},
        {"chosen": chat("q", "a"), "rejected": chat("q", "b")},
        {"prompt": "q", "chosen": chat("q", "a"), "rejected": chat("q", "b")},
    ],
)
def test_every_form_of_pair(tokenizer, row):
    [example] = load(Pairs, tokenizer(), [row]).sample
    texts = [tokenizer().text(ids.tolist()) for ids in example.sequences]
    assert texts == [f"<s>user\nq<end>\n<s>assistant\n{answer}<end>\n" for answer in "ab"]


def test_pairs_that_are_too_long_or_alike_are_dropped_and_counted(tokenizer):
    rows = [{"chosen": a, "rejected": b} for a, b in [("a", "b" * 9), ("a", "a"), ("ab", "abc"), ("x", "y")]]
    examples = load(Pairs, tokenizer(), rows, max_tokens=8)
    assert [note.split(" first at ")[1] for note in examples.notes] == ["line 1", "line 2", "line 3"]
    assert examples.notes[2].startswith("read 2 with no prompt as plain text")
    batch = pack(as_sequences(examples.sample), range(4), torch.device("cpu"))
    assert tokenizer().text(batch.tokens.tolist()) == "abbcxy"
    assert batch.output_index.tolist() == [1, 3, 4, 5]


class OfLengths(Examples):
    def prepare(self, rows):
        lengths = [row.get("length") for row in rows]
        return [
            PreparedRow(Example(row, [np.zeros(n, np.int32)], np.ones(n, bool)))
            for row, n in zip(rows, lengths, strict=True)
        ]


def of_lengths(lengths, tokens_per_step):
    rows = [{"length": length} for length in lengths]
    return load(OfLengths, SimpleNamespace(model_vocab_size=1), rows, tokens_per_step=tokens_per_step)


@pytest.mark.parametrize("seed", range(30))
def test_an_epoch_has_every_example_once_and_no_empty_step(seed):
    generator = random.Random(seed)
    lengths = [generator.randint(2, generator.choice([3, 90])) for _ in range(generator.randint(1, 40))]
    examples = of_lengths(lengths, generator.choice([1, 50, 100, 10_000]))
    count = examples.steps_per_epoch
    for epoch in range(2):
        steps = [examples.read(examples.rows_in_step(epoch * count + step, seed)) for step in range(1, count + 1)]
        assert all(steps)
        assert sorted(id(example) for step in steps for example in step) == sorted(map(id, examples.sample))


@pytest.mark.parametrize(("ranks", "budget"), [(1, 8192), (4, 16384)])
def test_packing_wastes_under_two_percent(ranks, budget):
    """Neither on padding, nor on steps short of their tokens, nor on ranks that wait for the fullest one."""
    generator = random.Random(0)
    lengths = [generator.randint(64, 192) + min(int(generator.expovariate(1 / 600)), 800) for _ in range(2048)]
    examples, paid_for = of_lengths(lengths, 32768), 0
    for step in range(1, examples.steps_per_epoch + 1):
        sequences = as_sequences(examples.read(examples.rows_in_step(step, 0)))
        for side_by_side in zip(*balance(sequences, range(len(sequences)), ranks, budget), strict=True):
            paid_for += ranks * max(len(pack(sequences, share, torch.device("cpu")).tokens) for share in side_by_side)
    assert sum(lengths) / paid_for > 0.98
    assert sum(lengths) / examples.steps_per_epoch == pytest.approx(32768, rel=0.02)


@pytest.mark.parametrize(
    ("row", "prompt", "answers"),
    [
        ({"prompt": "q", "chosen": "ab", "rejected": "ac"}, "<s>user\nq<end>\n<s>assistant\n", ["ab<end>", "ac<end>"]),
        ({"chosen": chat("q", "a"), "rejected": chat("q", "")}, "<s>user\nq<end>\n<s>assistant\n", ["a<end>", "<end>"]),
        (
            {"prompt": "q", "chosen": chat("q", "x", "r", "a", "s", "c"), "rejected": chat("q", "x", "r", "b")},
            "<s>user\nq<end>\n<s>assistant\nx<end>\n<s>user\nr<end>\n<s>assistant\n",
            ["a<end>c<end>", "b<end>"],
        ),
        (
            {"prompt": chat("q", "So:"), "chosen": "a", "rejected": "b"},
            "<s>user\nq<end>\n<s>assistant\nSo:",
            ["a<end>", "b<end>"],
        ),
        ({"chosen": "Q: x A: yes", "rejected": "Q: x A: no"}, "Q: x A: ", ["yes<end>", "no<end>"]),
    ],
)
def test_dpo_learns_each_sides_answer_after_a_shared_prompt(tokenizer, row, prompt, answers):
    sequences, text = as_sequences(load(AnswerPairs, tokenizer(), [row]).sample), tokenizer().text
    assert [text(sequences.prompt_ids[side].tolist()) for side in (0, 1)] == [prompt, prompt]
    assert [text(sequences.completion_ids[side][sequences.sampled[side]].tolist()) for side in (0, 1)] == answers


def test_dpo_keeps_an_answers_reasoning_and_never_cuts_a_pair(tokenizer):
    sides = [("<think>t</think>a", "b"), ("a", "b" * 30), ("a", "a")]
    rows = [{"prompt": "q", "chosen": chosen, "rejected": rejected} for chosen, rejected in sides]
    examples = load(AnswerPairs, tokenizer(THOUGHTLESS), rows, max_tokens=30)
    [example] = examples.sample
    assert tokenizer().text(example.sequences[0][example.targets_by_sequence[0]].tolist()) == "t</think>a<end>"
    assert [note.split(" first at ")[1] for note in examples.notes] == ["line 2", "line 3"]
