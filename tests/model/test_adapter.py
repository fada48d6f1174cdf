"""A folder that holds an adapter gives what PEFT gives, or is refused by name."""

import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import minirl
from minirl.episode import Episode
from minirl.model.sources import read_source
from minirl.utils.errors import UserError
from tests import tiny

PROMPT, COMPLETION = [0, 9, 12, 30], [11, 25, 8, 39, 1]
FILE = "adapter_model.safetensors"


def assert_predicts_as(path, reference):
    episode = Episode(0, 0, PROMPT, completion_ids=COMPLETION, sampled=[True] * len(COMPLETION))
    [ours] = minirl.Model(path, device="cpu")([episode])
    assert tiny.error(ours, tiny.reference_logprobs(reference, PROMPT, COMPLETION)) < 1e-5


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "lora_dropout": 0.1},
        {"use_rslora": True, "init_lora_weights": "gaussian"},
        {"layers_to_transform": [1], "r": 1},
        {"target_modules": r".*\.0\..*_proj", "exclude_modules": ["k_proj"]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_an_adapter_is_merged_into_the_base_that_it_names(folder, adapter, settings):
    assert_predicts_as(adapter, tiny.write_adapter(adapter, folder, **settings))


@pytest.mark.parametrize("place", ["", "lora_adapter"])
def test_an_adapter_beside_weights_is_merged_into_those(folder, tmp_path, edit_json, place):
    model = shutil.copytree(folder, tmp_path / "model")
    reference = tiny.write_adapter(model / place, folder)
    edit_json(model / place / "adapter_config.json", base_model_name_or_path=None)
    assert_predicts_as(model, reference)


def test_an_adapter_in_a_bin_file(folder, adapter):
    reference = tiny.write_adapter(adapter, folder)
    torch.save(load_file(adapter / FILE), adapter / "adapter_model.bin")
    (adapter / FILE).unlink()
    assert_predicts_as(adapter, reference)


def test_an_adapter_and_its_base_come_from_the_hub_and_then_from_the_cache(
    folder, adapter, hub, edit_json, monkeypatch, capsys
):
    reference = tiny.write_adapter(adapter, folder)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="owner/base")
    hub.models["owner/lora"] = adapter
    for _ in range(2):
        assert_predicts_as("owner/lora", reference)
    assert hub.downloaded().count(FILE) == 1 and "warning" not in capsys.readouterr().err
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_predicts_as("owner/lora", reference)


def test_an_adapters_own_tokenizer_wins_and_the_base_still_names_end_tokens(folder, tmp_path, adapter, edit_json):
    base = shutil.copytree(folder, tmp_path / "base")
    edit_json(base / "generation_config.json", eos_token_id=[1, 4])
    tiny.write_adapter(adapter, base)
    tiny.tokenizer_of(folder).save_pretrained(adapter)
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    source = read_source("model.path", str(adapter))
    assert (source.tokenizer.chat_template, source.tokenizer.end_ids) == ("{{ messages }}", [1, 4])
    assert source.files()["config.json"] == (base / "config.json").read_bytes()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"modules_to_save": ["norm"]}, r"norm\.weight.*modules_to_save"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.*target_modules"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.*target_modules"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:PiSSA")
def test_what_only_peft_can_express_is_refused_by_name_and_works_merged(folder, adapter, tmp_path, settings, named):
    reference = tiny.write_adapter(adapter, folder, **settings)
    with pytest.raises(UserError, match=f"{named}.*merge_and_unload"):
        minirl.Model(adapter)
    merged = shutil.copytree(folder, tmp_path / "merged")
    reference.merge_and_unload().save_pretrained(merged)
    assert_predicts_as(merged, reference)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3' is not supported"),
        ({"some_later_method": {"a": 1}}, "some_later_method"),
        ({"r": 5}, "needs a lora_A and a lora_B of rank 5"),
        ({"r": "4"}, "r is '4'"),
        ({"lora_alpha": ...}, "lora_alpha is None"),
        ({"base_model_name_or_path": 3}, "must be text"),
    ],
)
def test_a_wrong_config_is_named(folder, adapter, edit_json, changes, message):
    tiny.write_adapter(adapter, folder)
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(UserError, match=message):
        minirl.Model(adapter)


def test_a_base_that_is_not_found_can_be_named_in_the_config(folder, adapter, tmp_path, edit_json):
    reference = tiny.write_adapter(adapter, folder)
    for base in (None, str(tmp_path / "gone"), str(adapter)):
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=base)
        with pytest.raises(UserError, match=r"Put the base model's path in .* as base_model_name_or_path"):
            minirl.Model(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(folder))
    assert_predicts_as(adapter, reference)


@pytest.mark.parametrize("other", [{"num_hidden_layers": 1}, {"intermediate_size": 80}])
def test_an_adapter_of_another_architecture_is_refused(folder, adapter, tmp_path, edit_json, other):
    tiny.write_adapter(adapter, folder)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tiny.write_model(tmp_path / "x", **other)))
    with pytest.raises(UserError, match="does not fit"):
        minirl.Model(adapter)


def test_missing_or_misplaced_tensors_are_named(folder, adapter, tmp_path):
    reference = tiny.write_adapter(adapter, folder)
    model = shutil.copytree(folder, tmp_path / "model")
    save_file(load_file(model / "model.safetensors") | load_file(adapter / FILE), model / "model.safetensors")
    with pytest.raises(UserError, match=r"holds an adapter among the base's weights.*lora_.*merge_and_unload"):
        minirl.Model(model)
    reference.merge_and_unload().save_pretrained(model)
    assert_predicts_as(model, reference)
    (adapter / FILE).unlink()
    with pytest.raises(UserError, match=f"but no {FILE}"):
        minirl.Model(adapter)
