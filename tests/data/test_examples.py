import random
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer as Core
from tokenizers import decoders, models, pre_tokenizers

from minirl.config import DataConfig
from minirl.data.examples import Example, Examples, as_episodes, load_conversations, load_pairs
from minirl.data.packing import deal, pack
from minirl.data.rows import Row
from minirl.data.tokenizer import Tokenizer
from minirl.errors import UserError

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
def tokenizer(folder, tmp_path):
    """One token for each byte, so that any text can be read back."""

    def make(template=CHATML):
        copy = shutil.copytree(folder, tmp_path / "copy", dirs_exist_ok=True)
        words = ["<s>", "<end>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        core = Core(models.BPE({word: number for number, word in enumerate(words)}, []))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        core.add_special_tokens(words[:3])
        core.save(str(copy / "tokenizer.json"))
        (copy / "chat_template.jinja").write_text(template)
        return Tokenizer(copy)

    return make


def load(loader, tokenizer, rows, **settings):
    return loader([Row(row, f"line {n}") for n, row in enumerate(rows, 1)], tokenizer, DataConfig(**settings))


def marked(tokenizer, row, **settings):
    """The example's text, with the targets in braces."""
    [example] = load(load_conversations, tokenizer, [row], **settings).kept
    edges = np.flatnonzero(np.diff(example.targets, prepend=False))
    parts = [tokenizer.text(part.tolist()) for part in np.split(example.sequences[0], edges)]
    return "".join(f"{{{part}}}" if number % 2 else part for number, part in enumerate(parts))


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
        {"prompt": [SYSTEM, *chat("a", "é字", "c\n\nd")], "completion": "a"},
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
    examples = load(
        load_conversations, Tokenizer(copy), [{"text": text} for text in ("w9 w10", "<s> w9 w10 <end>", " ")]
    )
    assert [(e.completion_ids, e.sampled) for e in as_episodes(examples.kept)] == [([9, 10, 1], [True] * 3)] * 2
    with pytest.raises(UserError, match="no chat template"):
        load(load_conversations, Tokenizer(copy), [{"messages": chat("w9", "w10")}])


def test_long_rows_are_cut_or_dropped_and_counted(tokenizer):
    rows = [{"messages": chat(*texts)} for texts in [("q" * 99, "a"), ("q", "a" * 10**6), ("q",), (), ("q", "a")]]
    examples = load(load_conversations, tokenizer(), rows, max_tokens=24)
    assert [example.row.place for example in examples.kept] == ["line 2", "line 5"]
    assert examples.notes == [
        "cut 1 at data.max_tokens = 24, first at line 2",
        "dropped 3 with nothing of the assistant's within data.max_tokens = 24, first at line 1",
    ]
    assert marked(tokenizer(), rows[1], max_tokens=24) == "<s>user\nq<end>\n<s>assistant\n{aaaa}"


@pytest.mark.parametrize(
    ("loader", "row", "cause"),
    [
        (load_conversations, {"question": "q", "text": None}, "This row has: question."),
        (load_conversations, {"messages": [{"role": "user"}]}, 'message 1 of "messages"'),
        (load_conversations, {"messages": 3}, "text or a list"),
        (load_conversations, {"instruction": "q", "output": 4}, '"output" is 4, but must be text'),
        (load_conversations, {"instruction": "q", "output": "a", "history": ["q"]}, "pairs of text"),
        (load_conversations, {"text": "\ud83d"}, "half of a character"),
        (
            load_conversations,
            {"conversations": [{"from": "human", "value": "q"}, {"from": "bot", "value": "a"}]},
            "'bot'",
        ),
        (load_conversations, {"messages": '[{"role": "user"}]'}, "is text, but must be a list"),
        (load_pairs, {"question": "q", "chosen": "a", "rejected": "b"}, '"question", but no "prompt"'),
        (load_pairs, {"chosen": "a", "rejected": chat("q", "b")}, 'no "prompt"'),
        (load_pairs, {"chosen": chat("q", "a")[1:], "rejected": chat("q", "b")[1:]}, 'no "prompt"'),
        (load_pairs, {"chosen": chat("q"), "rejected": chat("r")}, "no message from the assistant"),
        (load_pairs, {"prompt": "q", "chosen": "a"}, 'no "rejected"'),
        (load_pairs, {"chosen": [], "rejected": "b"}, '"chosen" is empty'),
        (load_pairs, {"chosen": None, "rejected": "b"}, "text or a list"),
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
    [example] = load(load_pairs, tokenizer(), [row]).kept
    texts = [tokenizer().text(ids.tolist()) for ids in example.sequences]
    assert texts == [f"<s>user\nq<end>\n<s>assistant\n{answer}<end>\n" for answer in "ab"]


def test_pairs_that_are_too_long_or_alike_are_dropped_and_counted(tokenizer):
    rows = [{"chosen": a, "rejected": b} for a, b in [("a", "b" * 9), ("a", "a"), ("ab", "abc"), ("x", "y")]]
    examples = load(load_pairs, tokenizer(), rows, max_tokens=8)
    assert [note.split(" first at ")[1] for note in examples.notes] == ["line 1", "line 1", "line 2"]
    assert examples.notes[0].startswith("read 4 with no prompt as plain text")
    batch = pack(as_episodes(examples.kept), torch.device("cpu"))
    assert tokenizer().text(batch.tokens.tolist()) == "abbcxy"
    assert batch.rows.tolist() == [1, 3, 4, 5]


def of_lengths(lengths, tokens_per_step):
    return Examples(tokens_per_step, [Example(None, [np.zeros(n, np.int32)], np.ones(n, bool)) for n in lengths])


@pytest.mark.parametrize("seed", range(30))
def test_an_epoch_has_every_example_once_and_no_empty_step(seed):
    generator = random.Random(seed)
    lengths = [generator.randint(2, generator.choice([3, 90])) for _ in range(generator.randint(1, 40))]
    examples = of_lengths(lengths, generator.choice([1, 50, 100, 10_000]))
    count = examples.steps_per_epoch
    for epoch in range(2):
        steps = [examples.for_step(epoch * count + step, seed) for step in range(1, count + 1)]
        assert all(steps)
        assert sorted(id(example) for step in steps for example in step) == sorted(map(id, examples.kept))


@pytest.mark.parametrize(("ranks", "budget"), [(1, 8192), (4, 16384)])
def test_packing_wastes_under_two_percent(ranks, budget):
    """Neither on padding, nor on steps short of their tokens, nor on ranks that wait for the fullest one."""
    generator = random.Random(0)
    lengths = [generator.randint(64, 192) + min(int(generator.expovariate(1 / 600)), 800) for _ in range(2048)]
    examples, paid_for = of_lengths(lengths, 32768), 0
    for step in range(1, examples.steps_per_epoch + 1):
        for side_by_side in zip(*deal(as_episodes(examples.for_step(step, 0)), ranks, budget), strict=True):
            paid_for += ranks * max(len(pack(share, torch.device("cpu")).tokens) for share in side_by_side)
    assert sum(lengths) / paid_for > 0.98
    assert sum(lengths) / examples.steps_per_epoch == pytest.approx(32768, rel=0.02)
