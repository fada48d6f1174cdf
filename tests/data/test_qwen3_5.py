"""Qwen3.5's chat templates, whose thinking is on by default in the larger models, and rows that have pictures."""

import pytest

from minirl.config import DataConfig
from minirl.data.examples import Conversations
from minirl.data.prompts import Prompts
from minirl.utils.errors import UserError
from tests import tiny
from tests.data.real_templates import message, trained_parts, write
from tests.data.test_real_templates import CHAT, TOOLS

each_template = pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink"])


@each_template
@pytest.mark.parametrize("thinks", [None, True, False])
def test_prompts_with_thinking_on_and_off(tmp_path, name, thinks):
    ours, theirs = write(tmp_path, name)
    options = {} if thinks is None else {"enable_thinking": thinks}
    entries = tuple(f"{key}={str(value).lower()}" for key, value in options.items())
    ours.configure(config := DataConfig(template_options=entries, max_prompt_tokens=9999))
    [prompt] = Prompts(tiny.as_rows([{"prompt": CHAT, "tools": TOOLS}]), ours, config).sample
    assert prompt.ids == theirs.apply_chat_template(CHAT, TOOLS, add_generation_prompt=True, **options)["input_ids"]
    assert ours.text(prompt.ids).endswith("<think>\n") == (name == "qwen3_5_think" if thinks is None else thinks)


@each_template
def test_sft_on_reasoning_and_a_call(tmp_path, name):
    ours, theirs = write(tmp_path, name)
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    calling = message("assistant", "", reasoning_content="Hm.", tool_calls=[call])
    messages = [message("user", "Add."), calling, message("tool", "RESULT"), message("assistant", "Two.")]
    [example] = Conversations(tiny.as_rows([{"messages": messages, "tools": TOOLS}]), ours, DataConfig()).sample
    assert example.sequences[0].tolist() == theirs.apply_chat_template(messages, TOOLS)["input_ids"][:-1]
    first, second = trained_parts(example, ours)
    assert "Hm.\n</think>\n\n<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>" in first
    assert second.endswith("Two.<|im_end|>") and "RESULT" not in first + second


@pytest.mark.parametrize(
    "columns",
    [
        {"images": [{"bytes": "AA==", "path": None}]},
        {"image": "figures/1.PNG"},
        {"Image": "data:image/x-icon;base64,AA=="},
        {"videos": ["clip"]},
        {"image": "iVBORw0KGgo="},
        {"image": "https://example.org/picture/7"},
        {"image_path": "7"},
    ],
)
def test_a_row_with_a_picture_is_refused_by_its_columns_name(tmp_path, columns):
    ours, _ = write(tmp_path, "qwen3_5_think")
    for dataset, column in [(Prompts, "prompt"), (Conversations, "text")]:
        with pytest.raises(UserError, match=f'has "{next(iter(columns)).lower()}", but minirl trains on text alone'):
            dataset(tiny.as_rows([{column: "What is shown?"} | columns]), ours, DataConfig())


@pytest.mark.parametrize(
    "columns", [{"images": []}, {"images": [None]}, {"image": False}, {"image": "python:3.11-slim"}]
)
def test_such_a_column_may_be_empty_or_name_a_container(tmp_path, columns):
    ours, _ = write(tmp_path, "qwen3_5_think")
    assert len(Prompts(tiny.as_rows([{"prompt": "Mend it."} | columns]), ours, DataConfig())) == 1
