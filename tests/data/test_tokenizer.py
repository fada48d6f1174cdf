import json
import shutil

import pytest
import transformers

from minirl.data.tokenizer import Tokenizer
from minirl.errors import UserError
from tests import tiny

MESSAGES = [{"role": "system", "content": "w9 <é> {{ 7 * 7 }}"}, {"role": "user", "content": "w10 w11"}]


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.mark.parametrize(
    "template",
    [
        tiny.TEMPLATE,
        "{% for m in messages %}\n  {% if loop.index > 1 %}{% break %}{% endif %}\n{{ m | tojson }}\n{% endfor %}\n",
        "{{ messages | tojson(indent=2) }}{% if tools is not none %}tools{% endif %}{{ strftime_now('%Y') }}",
        "{% for m in messages %}{% generation %}{{ m.content }} {% endgeneration %}{% endfor %}{{ pad_token }}",
    ],
)
def test_templates_give_what_transformers_gives(copy, template):
    (copy / "chat_template.jinja").write_text(template)
    ours, theirs = Tokenizer(copy), transformers.PreTrainedTokenizerFast.from_pretrained(copy)
    text = ours.render(MESSAGES)
    assert text == theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    assert ours.encode([text]) == [theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]]


@pytest.mark.parametrize("stored", [tiny.TEMPLATE, [{"name": "default", "template": tiny.TEMPLATE}]])
def test_an_older_folder_reads_the_same(folder, copy, edit_json, stored):
    (copy / "chat_template.jinja").unlink()
    with pytest.raises(UserError, match="no chat template"):
        Tokenizer(copy).render(MESSAGES)
    edit_json(copy / "tokenizer_config.json", chat_template=stored, bos_token={"content": "<s>"})
    assert Tokenizer(copy).render(MESSAGES) == Tokenizer(folder).render(MESSAGES)


def test_one_bos_when_both_template_and_tokenizer_write_it(folder):
    assert transformers.PreTrainedTokenizerFast.from_pretrained(folder)("w9")["input_ids"] == [0, 9]
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode([tokenizer.render(MESSAGES)])[0].count(0) == 1


def test_truncation_saved_in_the_tokenizer_is_ignored(copy, edit_json):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    edit_json(copy / "tokenizer.json", truncation=truncation)
    assert Tokenizer(copy).encode(["w9 w10 w11"]) == [[9, 10, 11]]


def test_tokens_listed_only_in_the_tokenizers_config_are_known(copy, edit_json):
    edit_json(copy / "tokenizer_config.json", added_tokens_decoder={"40": {"content": "<tool>", "special": True}})
    assert Tokenizer(copy).encode(["w9 <tool>"]) == [[9, 40]]


def test_end_ids_come_from_all_three_files(copy, edit_json):
    edit_json(copy / "config.json", eos_token_id=20)
    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [21, 22]}))
    assert sorted(Tokenizer(copy).end_ids) == [tiny.END, 20, 21, 22]


def test_a_completion_keeps_think_tags_and_loses_the_end_token(folder):
    assert Tokenizer(folder).completion_text([3, 9, 4, 10, tiny.END]) == "<think> w9 </think> w10"
