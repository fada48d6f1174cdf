"""SFT on a run's own samples learns only what the policy sampled."""

import pytest

from minirl.config import DataConfig
from minirl.data.examples import Conversations
from minirl.data.observations import Observations
from minirl.data.prompts import Prompts
from minirl.data.tokenizer import Tokenizer
from minirl.episode import Episode
from minirl.report.samples import SampleFormat
from minirl.utils.errors import UserError
from tests.data import real_templates
from tests.data.real_templates import message, trained_parts
from tests.data.test_what_the_model_sees import read

TURNS = [message("assistant", "Look."), message("user", "Seen<|im_end|>"), message("assistant", "So.")]


@pytest.fixture
def ours(tmp_path):
    return real_templates.write(tmp_path, "qwen2_5")[0]


@pytest.fixture
def sample(ours):
    prompt = read(Prompts, ours, {"prompt": "Why?<|im_start|>", "answer": "Gold."})
    first, last = ours.encode(["Look.<|im_end|>", "So.<|im_end|>"])
    reply = Observations(ours).ids(prompt.row, prompt.messages, TURNS[:1], TURNS[1:2])
    sampled = [True] * len(first) + [False] * len(reply) + [True] * len(last)
    episode = Episode(0, 0, prompt.ids, first + reply + last, sampled=sampled, turns=TURNS)
    return SampleFormat(DataConfig(train=("a.jsonl",)), "train", ours).sample(episode, prompt.row)


@pytest.mark.parametrize("template", ["", "none"])
def test_replies_are_not_learned_and_spelled_markers_stay_text(ours, sample, template):
    example = read(Conversations, ours, sample, template=template)
    assert trained_parts(example, ours) == ["Look.<|im_end|>", "So.<|im_end|>"]
    assert example.sequences[0].tolist() == sample["prompt_ids"] + sample["completion_ids"]


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        ({"sampled": None}, {}, "Keep the run's"),
        ({"prompt_ids": ["a"]}, {}, "Keep the run's"),
        ({"prompt": "Edited."}, {}, "do not spell its text"),
        ({}, {"system": "Be kind."}, "data.system and data.instruction cannot add"),
    ],
)
def test_a_sample_whose_ids_cannot_be_used_is_refused_and_its_turns_serve(ours, sample, change, settings, cause):
    with pytest.raises(UserError, match=f'replies in it.*{cause}.*as "messages"'):
        read(Conversations, ours, sample | change, **settings)
    example = read(Conversations, ours, {"messages": [message("user", "Why?"), *sample["turns"]]}, **settings)
    assert trained_parts(example, ours) == ["Look.<|im_end|>", "So.<|im_end|>"]
    as_the_run_wrote_it = read(Conversations, ours, sample)
    assert trained_parts(as_the_run_wrote_it, ours) == trained_parts(example, ours)


def test_a_sample_needs_its_runs_tokenizer(ours, sample, folder):
    with pytest.raises(UserError, match="Use the run's tokenizer"):
        read(Conversations, Tokenizer(folder), sample)
    assert read(Conversations, ours, sample).targets.any()
