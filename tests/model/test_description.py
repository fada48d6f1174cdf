"""A folder's small files are read as transformers reads them, and an export behaves as its source did."""

import json
import shlex
import shutil

import pytest
import torch
import transformers
from tokenizers import Tokenizer as Backend

from minirl.cli import main
from minirl.data.tokenizer import Tokenizer
from minirl.model.description import Description, read_description_files
from minirl.model.sources import read_source
from minirl.utils.errors import UserError
from tests import tiny

MESSAGES = [{"role": "user", "content": "w9"}]
TOOLS = [{"type": "function", "function": {"name": "w8"}}]
CODE = {
    "modeling_own.py": "from .layers import Base\nclass Own(Base): ...\n",
    "layers.py": "from transformers import Qwen2ForCausalLM as Base\n",
    "constants.py": "",
    "tokenization_own.py": "raise SystemExit('The code of a folder was run.')\nfrom . import (\n    constants,\n)\n",
}


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def read(path):
    return json.loads(path.read_text())


def described(source, template=""):
    """Return a folder with what an export of the source has beside its weights."""
    folder = source.with_name("described")
    Description(read_description_files(source), {}, Tokenizer(source).end_ids, torch.float32, template).write(folder)
    return folder


def add_template(folder, name, text):
    (folder / "additional_chat_templates").mkdir(exist_ok=True)
    (folder / f"additional_chat_templates/{name}.jinja").write_text(text)


def add_code(folder, edit_json):
    for name, code in (CODE | {"notes.py": "KEY = 'private'"}).items():
        (folder / name).write_text(code)
    classes = {"AutoModelForCausalLM": "modeling_own.Own", "AutoModel": "owner/other--notes.Model"}
    edit_json(folder / "config.json", auto_map=classes)
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_own.Own", None]})


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens.json": {"<b>": 260, "<a>": 259}},
        {"added_tokens.json": {"<a>": 259}, "tokenizer_config.json": {"added_tokens_decoder": {}}},
        {"tokenizer_config.json": {"additional_special_tokens": ["<b>", "<a>"]}},
        {"tokenizer_config.json": {"extra_special_tokens": ["<a>"], "pad_token": "<b>"}},
        {"special_tokens_map.json": {"eos_token": {"content": "<a>", "lstrip": True}}},
        {"tokenizer_config.json": {"added_tokens_decoder": {"1": {"content": "<end>", "lstrip": True}}}},
    ],
)
def test_a_token_that_only_another_file_lists_gets_the_id_that_transformers_gives(tmp_path, files):
    tiny.write_byte_tokenizer(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 1}')
    for name, content in files.items():
        before = read(tmp_path / name) if (tmp_path / name).exists() else {}
        (tmp_path / name).write_text(json.dumps(before | content))
    text, theirs = "x <a> y <b> <end>", transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ours = Tokenizer(tmp_path)
    assert ours.encode([text]) == [theirs.encode(text, add_special_tokens=False)]
    assert ours.end_ids[0] == theirs.eos_token_id


def test_the_line_that_converts_an_older_tokenizer_works(copy, edit_json, tmp_path):
    tiny.write_byte_tokenizer(copy)
    Backend.from_file(str(copy / "tokenizer.json")).model.save(str(copy))
    (copy / "tokenizer.json").unlink()
    edit_json(copy / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    expected = transformers.AutoTokenizer.from_pretrained(copy).encode("Say hi<end>")
    with pytest.raises(UserError, match=r"no tokenizer\.json.*converts it") as caught:
        Tokenizer(copy)
    exec(shlex.split(str(caught.value).splitlines()[-1])[-1])
    assert Tokenizer(copy).encode(["Say hi<end>"]) == [expected]

    for name in ("tokenizer.json", "vocab.json"):
        (copy / name).unlink()
    with pytest.raises(UserError, match="Copy in the tokenizer files"):
        Tokenizer(copy)
    shutil.copytree(tiny.write_byte_tokenizer(tmp_path / "source"), copy, dirs_exist_ok=True)
    assert Tokenizer(copy).encode(["Say hi<end>"]) == [expected]


def test_additional_templates_are_read_and_exported_unless_they_were_replaced(copy):
    add_template(copy, "tool_use", "{{ tools[0].function.name }} {{ messages[0].content }}")
    add_template(copy, "short", "w7")
    theirs = transformers.AutoTokenizer.from_pretrained(copy)
    for tools in (TOOLS, None):
        expected = theirs.apply_chat_template(MESSAGES, tools=tools, tokenize=False, add_generation_prompt=True)
        assert Tokenizer(copy).render(MESSAGES, tools=tools) == expected
    assert transformers.AutoTokenizer.from_pretrained(described(copy)).chat_template == theirs.chat_template
    shutil.rmtree(copy.with_name("described"))
    assert (
        transformers.AutoTokenizer.from_pretrained(described(copy, "{{ messages }}")).chat_template == "{{ messages }}"
    )


def test_code_and_templates_reach_checkpoints_and_exports(train, copy, hub, tmp_path, edit_json, monkeypatch):
    add_code(copy, edit_json)
    add_template(copy, "tool_use", tiny.TEMPLATE)
    hub.models["owner/base"] = copy
    for steps in (1, 2):
        run = train("--model.path", "owner/base", "--run.steps", steps, "--run.keep-checkpoints", 1, "--data.eval")
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["step-000002"]
    main(["export", str(run.path), "--output", str(tmp_path / "out")])
    for exported in (run.path / "model", tmp_path / "out"):
        assert {path.name: path.read_text() for path in exported.glob("*.py")} == CODE
        assert (exported / "additional_chat_templates/tool_use.jinja").exists()
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    config = transformers.AutoConfig.from_pretrained(exported)
    load = transformers.dynamic_module_utils.get_class_from_dynamic_module
    assert issubclass(load(config.auto_map["AutoModelForCausalLM"], exported), transformers.Qwen2ForCausalLM)


def test_code_outside_the_folder_is_not_copied(copy, tmp_path, edit_json):
    (tmp_path / "outside.py").write_text("")
    (copy / "own.py").write_text("from ..outside import x\nfrom .. import outside\n")
    edit_json(copy / "config.json", auto_map={"A": "own.A", "B": "../outside.B", "C": f"{tmp_path}/outside.C"})
    assert [name for name in read_description_files(copy) if name.endswith(".py")] == ["own.py"]


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_the_export_generates_as_its_source_did(copy, edit_json, has_generation_config):
    edit_json(copy / "config.json", eos_token_id=20 if has_generation_config else tiny.END, do_sample=True, top_k=7)
    edit_json(copy / "config.json", max_length=77, no_repeat_ngram_size=3)
    if not has_generation_config:
        (copy / "generation_config.json").unlink()
    source = tiny.load_reference(copy).generation_config
    export = transformers.GenerationConfig.from_pretrained(described(copy))
    assert export.eos_token_id == [source.eos_token_id] == Tokenizer(copy).end_ids
    for key in ("bos_token_id", "pad_token_id", "do_sample", "top_k", "max_length", "no_repeat_ngram_size"):
        assert getattr(export, key) == getattr(source, key)


@pytest.mark.parametrize("scaling", [{}, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}])
def test_an_export_has_the_spellings_that_transformers_4_reads(tmp_path, edit_json, scaling):
    source = tiny.write_model(tmp_path / "source", rope_parameters={"rope_theta": 5e5} | scaling)
    edit_json(source / "tokenizer_config.json", extra_special_tokens=["<think>"])
    export = described(source)
    config, tokenizer_config = read(export / "config.json"), read(export / "tokenizer_config.json")
    assert (config["rope_theta"], config.get("rope_scaling", {}), config["torch_dtype"]) == (5e5, scaling, "float32")
    assert tokenizer_config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert "extra_special_tokens" not in tokenizer_config

    configs = [transformers.AutoConfig.from_pretrained(path) for path in (source, export)]
    tokenizers = [transformers.AutoTokenizer.from_pretrained(path) for path in (source, export)]
    assert configs[0].rope_parameters == configs[1].rope_parameters
    assert len({(type(tokenizer), *tokenizer.all_special_tokens) for tokenizer in tokenizers}) == 1
    edit_json(export / "config.json", rope_parameters=...)  # which transformers 4 ignores
    assert tiny.model_config_of(export) == tiny.model_config_of(source)


@pytest.mark.parametrize(
    ("head", "config_pad", "tokenizer_pad"),
    [
        ("CausalLM", None, ...),
        ("CausalLM", -1, ...),
        ("CausalLM", 2, "<end>"),
        ("SequenceClassification", None, "<end>"),
    ],
)
def test_an_exported_reward_model_scores_a_batch(train, tmp_path, edit_json, head, config_pad, tokenizer_pad):
    source = tiny.write_model(tmp_path / "source", "llama", head=head, num_labels=1)
    edit_json(source / "config.json", pad_token_id=config_pad)
    edit_json(source / "tokenizer_config.json", pad_token=tokenizer_pad)
    run = train(*tiny.supervised("reward_model", tmp_path).split(), "--run.steps", 0, "--model.path", source)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    batch = tokenizer(["w9 w10 w11 <end>", "w12 <end>"], padding=True, return_tensors="pt")
    for score, ids, mask in zip(model(**batch).logits, batch.input_ids, batch.attention_mask, strict=True):
        at_the_end_token = model.score(model.model(ids[None, mask.bool()]).last_hidden_state[0, -1])
        assert tiny.error(score, at_the_end_token) < 1e-4
    assert read_source("model.path", str(source)).tokenizer.pad_id == tokenizer.pad_token_id
