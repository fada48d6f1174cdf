"""Rounds of tool calls under real chat templates give the ids that transformers gives for the same conversation.

A script stands in for the sampler. The real templates are read from TRL's package, which has copies.
"""

import contextlib
import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

import minirl
from minirl.config import RolloutConfig
from minirl.data.observations import Observations
from minirl.data.prompts import Prompt
from minirl.data.rows import Row
from minirl.data.tokenizer import Tokenizer
from minirl.data.tool_turns import CallTranslator
from minirl.episode import Episode
from minirl.functions.arguments import Arguments
from minirl.functions.tools import describe
from minirl.rollout.conversations import Conversations
from minirl.rollout.environment import Environment
from minirl.utils.errors import UserError
from tests import tiny

TOOL = """
import os
def show(text: str, count: int, loud: bool = False) -> str:
    return os._exit(1) if text == "die" else repr((text, count, loud))
"""
exec(TOOL, namespace := {})
TOOLS = [describe("show", namespace["show"])]
QUESTION = [{"role": "user", "content": "Show it."}]
ROW = Row({}, "a.jsonl, line 1")
# It has the demands of Mistral Nemo's: ids of nine characters, roles in turn, and the tools at the last question.
STRICT = """
{%- set spoken = messages | rejectattr('role', 'eq', 'tool') | rejectattr('tool_calls') | list %}
{%- for m in spoken %}
  {{- raise_exception('Roles must alternate.') if (m.role == 'user') != (loop.index is odd) }}
{%- endfor %}
{%- for m in messages %}
  {%- for id in (m.tool_calls or []) | map(attribute='id') | list + ([m.tool_call_id] if m.role == 'tool' else []) %}
    {{- raise_exception('An id has nine characters.') if id | length != 9 }}
  {%- endfor %}
  {%- if m.role == 'user' %}
    {{- tools | tojson if tools and m is sameas (messages | selectattr('role', 'eq', 'user') | list | last) }}
    {{- '[INST]' + m.content + '[/INST]' }}
  {%- elif m.role == 'tool' %}{{ '[TOOL_RESULTS]' + m.tool_call_id + ' ' + m.content + '[/TOOL_RESULTS]' }}
  {%- elif m.tool_calls %}CALLS{{ eos_token }}
  {%- else %}{{ m.content + eos_token }}
  {%- endif %}
{%- endfor %}"""
CHATML = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
OWN = {
    "mistral_list": STRICT.replace(
        "CALLS",
        "[TOOL_CALLS][{% for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}"
        "{% endfor %}]",
    ),
    "mistral_ids": STRICT.replace(
        "CALLS",
        "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]"
        "{{ c.function.arguments | tojson }}{% endfor %}",
    ),
    "chatml": CHATML.replace("CALLS", ""),
    "described": '<tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>' + CHATML.replace("CALLS", ""),
    "fenced": CHATML.replace(
        "CALLS",
        "{% for c in m.tool_calls or [] %}{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}"
        "```{% endfor %}",
    ),
    "numbered": CHATML.replace("CALLS", "").replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"),
}
READABLE = ["qwen2_5", "qwen3_coder", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "mistral_list", "mistral_ids"]


class Model:
    """A byte tokenizer under a chat template, as minirl and as transformers read it."""

    def __init__(self, name, folder):
        real = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja"
        template = OWN.get(name) or real.read_text()
        self.end = next((token for token in ("<|im_end|>", "<|eot_id|>") if token in template), "</s>")
        specials = dict.fromkeys(["<s>", self.end, *re.findall(r"<\|\w+\|>|\[/?[A-Z_]{4,}\]", template)])
        (tiny.write_byte_tokenizer(folder, list(specials)) / "chat_template.jinja").write_text(template)
        self.ours, self.theirs = Tokenizer(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def render(self, messages, tools=TOOLS, **options):
        return self.theirs.apply_chat_template(messages, tools=tools, tokenize=False, **options)

    def turn(self, message):
        """Return what a model samples for this message, as transformers writes it."""
        opening = self.render(QUESTION, add_generation_prompt=True)
        return self.render([*QUESTION, message]).removeprefix(opening).partition(self.end)[0]


class Script:
    """Stands in for the sampler, and gives an episode these turns."""

    config = RolloutConfig(max_new_tokens=9999)

    def __init__(self, tokenizer, turns):
        self.turns, self.waiting = iter([ids + tokenizer.end_ids[:1] for ids in tokenizer.encode(turns)]), []

    def add(self, episodes, first=False):
        self.waiting += [episode for episode in episodes if not episode.finish]

    @property
    def is_busy(self):
        return bool(self.waiting)

    def advance(self):
        ended, self.waiting = self.waiting, []
        for episode in ended:
            episode.completion_ids += (ids := next(self.turns))
            episode.sampled += [True] * len(ids)
            episode.finish = "stop"
        return ended

    def stop(self):
        return []

    def check_stop(self):
        pass

    def forget(self, episode):
        pass


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Gives a model and the function that plays turns in its environment. Each is started once."""
    (tool := tmp_path_factory.mktemp("tool") / "tool.py").write_text(TOOL)
    settings = {"model.path": str(tool.parent), "environment.tools": [f"{tool}:show"], "environment.workers": 1}
    config = minirl.configure(settings=settings | {"environment.max_turns": 9, "rollout.max_new_tokens": 9999})
    started = {}

    def start(name):
        if name in started:
            return started[name]
        model = Model(name, tmp_path_factory.mktemp(name))
        model.ours.configure(config.data, TOOLS)
        prompts = SimpleNamespace(tokenizer=model.ours, sample=[Prompt([], ROW, QUESTION)])
        environment = Environment(config, prompts, Arguments(config, model.ours, []), SimpleNamespace(on_instances=[]))
        stack.callback(environment.close)

        def play(*turns, messages=QUESTION):
            prompt = Prompt(model.ours.encode([model.ours.render(messages)])[0], ROW, messages)
            episodes = [Episode(0, 0, prompt_ids=prompt.ids)]
            [episode] = Conversations(environment, Script(model.ours, list(turns)), episodes, {0: prompt}).generate(
                lambda: False
            )
            return episode

        model.warnings = environment.check()
        started[name] = model, play
        return model, play

    with contextlib.ExitStack() as stack:
        yield start


def exchange(*calls, content=""):
    """Return a message that makes these calls, each an id and arguments, and the results that they should get."""
    made = [{"type": "function", "id": id, "function": {"name": "show", "arguments": given}} for id, given in calls]
    results = [
        {"role": "tool", "name": "show", "tool_call_id": id, "content": namespace["show"](**given)}
        for id, given in calls
    ]
    return [{"role": "assistant", "content": content, "tool_calls": made}, *results]


def rounds(parallel):
    arguments = [{"text": "12", "count": 3}, {"text": ' é"\n}', "count": -1, "loud": True}, {"text": "", "count": 0}]
    calls = [(f"aBcDeFgH{number}", each) for number, each in enumerate(arguments * 2)]
    groups = [calls[:1], calls[1:3], calls[3:4], calls[4:]] if parallel else [[call] for call in calls]
    return [exchange(*group) for group in groups]


ANSWER = {"role": "assistant", "content": "Done."}


@pytest.mark.parametrize("name", READABLE)
def test_rounds_of_calls_have_transformers_ids(start, name):
    model, play = start(name)
    exchanges = rounds(parallel="llama" not in name)
    episode = play(*(model.turn(each[0]) for each in exchanges), model.turn(ANSWER))
    whole = model.render([*QUESTION, *(message for each in exchanges for message in each), ANSWER]).rstrip()
    assert episode.prompt_ids + episode.completion_ids == model.theirs.encode(whole, add_special_tokens=False)
    assert episode.finish == "stop" and episode.turns[0] == {
        "role": "assistant",
        "content": model.turn(exchanges[0][0]),
    }


@pytest.mark.parametrize(
    ("name", "malformed", "shown"),
    [
        ("qwen2_5", "<tool_call>show()</tool_call>", '<tool_call>{"name": ..., "arguments"'),
        ("qwen3_coder", '<tool_call>{"name": "show"}</tool_call>', "<function=NAME>"),
        ("llama3_1", '{"name": "show", "parameters": {', '"parameters"'),
        ("mistral_list", "[TOOL_CALLS]show()", '[TOOL_CALLS][{"name"'),
        ("mistral_medium_3_5", "[TOOL_CALLS]show()", "[TOOL_CALLS]NAME[ARGS]"),
    ],
)
def test_a_malformed_call_is_shown_its_own_form_and_the_episode_goes_on(start, name, malformed, shown):
    model, play = start(name)
    call, result = rounds(False)[0]
    turns = play(malformed, model.turn(call), "Done.").turns
    assert turns[1]["content"].startswith("Error: ") and shown in turns[1]["content"]
    assert turns[3]["content"] == result["content"] and turns[4] == ANSWER


@pytest.mark.parametrize(("name", "count", "error"), [("qwen2_5", 17, "16 calls."), ("llama3_1", 2, "1 call.")])
def test_a_turn_has_no_more_calls_than_the_template_takes(start, name, count, error):
    model, play = start(name)
    [_, result, _] = play(model.turn(rounds(False)[0][0]) * count, "Done.").turns
    assert result["content"] == f"Error: a turn can have at most {error}"


def test_each_call_has_a_result_when_the_worker_is_lost(start):
    model, play = start("mistral_ids")
    call, *results = rounds(parallel=True)[1]
    turns = play(model.turn(call).replace('"text": ""', '"text": "die"'), "Done.").turns
    assert [turn["tool_call_id"] for turn in turns[1:-1]] == [result["tool_call_id"] for result in results]
    assert all("died" in turn["content"] for turn in turns[1:-1])


def test_a_call_without_an_id_gets_one_of_its_own(start):
    _, play = start("mistral_list")
    call = '[TOOL_CALLS][{"name": "show", "arguments": {"text": "a", "count": 1}}]'
    episode = play(call, call, "Done.")
    ids = {message["tool_call_id"] for message in episode.turns[1::2]}
    assert len(ids) == 2 and all(re.fullmatch("[a-z0-9]{9}", each) for each in ids)


@pytest.mark.parametrize("rounds_before", [0, 1])
def test_no_call_is_made_in_reasoning_that_the_template_opened(start, rounds_before):
    model, play = start("qwen3_5_think")
    closed = model.turn(rounds(False)[0][0])
    episode = play(*[closed] * rounds_before, closed.partition("</think>")[2], "Never sampled.")
    assert [message["role"] for message in episode.turns] == [*["assistant", "tool"] * rounds_before, "assistant"]


def test_a_template_that_only_describes_qwens_format_is_taken_at_its_word(start):
    model, play = start("described")
    call, result = rounds(False)[0]
    episode = play(start("qwen2_5")[0].turn(call), "Done.")
    assert episode.turns[1]["content"] == result["content"]
    assert (
        model.ours.text(episode.prompt_ids + episode.completion_ids) == model.render(QUESTION + episode.turns).strip()
    )


@pytest.mark.parametrize("name", ["chatml", "fenced", "olmo3_instruct"])
def test_a_template_whose_calls_cannot_be_read_is_refused(start, name):
    with pytest.raises(UserError, match="does not write tool calls in a format that minirl reads"):
        start(name)


def test_llamas_end_of_a_call_should_end_a_turn(start):
    model, _ = start("llama3_1")
    [warning] = model.warnings
    assert f"Add {model.ours.vocabulary['<|eom_id|>']} to eos_token_id" in warning


@pytest.mark.parametrize("judge", READABLE)
def test_a_reward_model_reads_the_calls_in_its_own_format(start, judge, tmp_path):
    reader = Model(judge, tmp_path)
    for name in ("qwen3_coder", "mistral_list"):
        model, play = start(name)
        exchanges = rounds(parallel=True)
        episode = play(*(model.turn(each[0]) for each in exchanges), "Done.")
        messages = CallTranslator(model.ours, reader.ours).conversation(QUESTION, episode.turns, TOOLS)
        expected = [message for each in rounds(parallel="llama" not in judge) for message in each]
        ours = reader.ours.render_row(ROW, messages, finished=True)
        theirs = reader.render([*QUESTION, *expected, ANSWER], tools=None)
        assert re.sub(r"call\d{5}|aBcDeFgH\d", "ID", ours) == re.sub(r"aBcDeFgH\d", "ID", theirs)


@pytest.mark.parametrize("judge", [*READABLE, "chatml", "gemma"])
def test_a_reward_model_reads_malformed_and_unanswered_calls_as_text(start, judge, tmp_path):
    reader, (model, play) = Model(judge, tmp_path), start("qwen2_5")
    call = model.turn(rounds(False)[0][0])
    turns = play(f"Well. {call}", "<tool_call>Oh</tool_call>", call, call, "Done.").turns[:-2]
    messages = CallTranslator(model.ours, reader.ours).conversation(QUESTION, turns, TOOLS)
    text = reader.ours.render_row(ROW, messages, finished=True)
    assert "<tool_call>Oh</tool_call>" in text and "Error: a call" in text and text.count("('12', 3, False)") == 2


@pytest.mark.parametrize(("name", "is_bounded"), [("chatml", True), ("mistral_list", True), ("numbered", False)])
@pytest.mark.parametrize("role", ["user", "tool"])
def test_earlier_turns_are_rendered_only_if_the_template_counts_them(name, is_bounded, role, tmp_path, monkeypatch):
    model = Model(name, tmp_path)
    observations, reply = Observations(model.ours), {"role": role, "content": "More.", "tool_call_id": "aBcDeFgH1"}
    observations.ids(ROW, QUESTION, [ANSWER], [reply])
    render, lengths = model.ours.render, []
    monkeypatch.setattr(
        model.ours, "render", lambda said, **options: lengths.append(len(said)) or render(said, **options)
    )
    ids = observations.ids(ROW, QUESTION, [ANSWER, reply] * 50 + [ANSWER], [reply])
    assert lengths == [7 if is_bounded else 103]

    turn = exchange(("aBcDeFgH1", {"text": "", "count": 0}))[0] if role == "tool" else ANSWER
    before, after = (
        model.render([*QUESTION, *[turn, reply] * 50, turn, *more], None, add_generation_prompt=bool(more))
        for more in ([], [reply])
    )
    assert model.ours.text(ids) == after.removeprefix(before.rstrip())


@pytest.mark.parametrize(
    ("name", "prefill", "sampled", "roles"),
    [
        ("qwen2_5", "<think>So", '<tool_call>{"name": "show", "arguments": {}}</tool_call>', []),
        ("qwen2_5", '<tool_call>{"name": "show", ', '"arguments": {}}</tool_call>', ["tool", "assistant"]),
        ("qwen3_5_think", "<think>\nSo", "<tool_call><function=show></function></tool_call>", []),
        ("qwen3_5_think", "So", "<tool_call><function=show></function></tool_call>", ["tool", "assistant"]),
        ("mistral_list", "[TOOL_CALLS]", '[{"name": "show", "arguments": {}}]', ["tool", "assistant"]),
        ("llama3_1", '{"name": ', '"show", "parameters": {}}', ["tool", "assistant"]),
    ],
)
def test_the_first_turn_goes_on_from_the_prompts_last_message(start, name, prefill, sampled, roles):
    _, play = start(name)
    episode = play(sampled, "Done.", messages=[*QUESTION, {"role": "assistant", "content": prefill}])
    assert [message["role"] for message in episode.turns[1:]] == roles
