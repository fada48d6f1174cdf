"""Weights as transformers, LLaMA-Factory, TRL and verl save them. transformers is the reference for each."""

import json
import shlex
import shutil
import time
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import minirl
from minirl.cli import main
from minirl.engine.unsharded import load_module
from minirl.model.attention import PackedAttention
from minirl.model.sources import find_sources, read_source
from minirl.model.weights import Weights
from minirl.utils.errors import UserError
from minirl.utils.limits import MAX_LAYERS
from tests import tiny

CPU, IDS = torch.device("cpu"), [0, 9, 20, 11, 30, 13]
EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
GENERATOR = torch.Generator().manual_seed(0)
HEAD, BIAS = torch.randn(1, 64, generator=GENERATOR), torch.tensor([0.7])
VALUE_HEAD = {"v_head.summary.weight": HEAD, "v_head.summary.bias": BIAS}
OTHER_MATRIX = torch.randn(tiny.VOCABULARY, 64, generator=GENERATOR) / 8
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def as_bin(folder, shards=1):
    """Store the weights as `save_pretrained(safe_serialization=False)` of transformers 4 does."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    tensors.setdefault(LM_HEAD, tensors[EMBEDDING])  # such a file has a tied matrix under both names
    files = [f"pytorch_model-{n + 1:05}-of-{shards:05}.bin" for n in range(shards)]
    weight_map = {name: files[n % shards] if shards > 1 else "pytorch_model.bin" for n, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        torch.save({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def assert_predicts_as(path, reference_folder):
    episode = minirl.Episode(0, 0, IDS[:2], IDS[2:], sampled=[True] * 4)
    [ours] = minirl.Model(path, device="cpu")([episode])
    assert tiny.error(ours, tiny.reference_logprobs(tiny.load_reference(reference_folder), IDS[:2], IDS[2:])) < 1e-5


def hidden_states(folder, ids):
    return transformers.AutoModel.from_pretrained(folder)(torch.tensor([ids])).last_hidden_state[0]


@pytest.mark.parametrize("shards", [1, 3])
def test_bin_weights_from_a_folder_and_from_the_hub(copy, hub, shards):
    hub.models["owner/base"] = as_bin(copy, shards)
    assert_predicts_as(copy, copy)
    assert_predicts_as("owner/base", copy)


def test_safetensors_win_over_bin_weights_which_are_then_not_downloaded(copy, hub):
    hub.models["owner/base"] = copy
    (copy / "pytorch_model.bin").write_bytes(b"stale")
    assert_predicts_as(copy, copy)
    assert_predicts_as("owner/base", copy)
    assert "pytorch_model.bin" not in hub.downloaded()


def test_bin_weights_are_mapped_for_one_read_and_then_let_go(copy):
    fingerprint = Weights(copy, tiny.model_config_of(copy)).fingerprint()
    weights = Weights(as_bin(copy), tiny.model_config_of(copy))
    assert weights.fingerprint() == fingerprint
    rows = weights.read(EMBEDDING, slice(3, 5))
    assert str(copy / "pytorch_model.bin") in Path("/proc/self/maps").read_text()
    del rows
    assert str(copy / "pytorch_model.bin") not in Path("/proc/self/maps").read_text()


def test_a_bin_file_runs_no_code_and_a_torn_one_is_named(copy, folder, tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    path = as_bin(copy) / "pytorch_model.bin"
    for content in (path.read_bytes()[:-100], b"", b"version https://git-lfs.github.com/spec/v1"):
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"pytorch_model\.bin.*again"):
            tiny.weights_of(copy)
    torch.save({"extra": Toucher()}, path)
    with pytest.raises(UserError, match=r"objects other than tensors.*Save a state_dict\(\) there"):
        tiny.weights_of(copy)
    assert not (tmp_path / "touched").exists()
    torch.save(tiny.load_reference(folder).state_dict(), path)
    assert_predicts_as(copy, folder)


def test_the_line_that_converts_the_oldest_bin_format_works(copy, folder):
    path = as_bin(copy) / "pytorch_model.bin"
    torch.save(torch.load(path), path, _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match="Convert it") as caught:
        tiny.weights_of(copy)
    exec(shlex.split(str(caught.value).splitlines()[-1])[-1])
    assert_predicts_as(copy, folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {name.replace(EMBEDDING, LM_HEAD): tensor for name, tensor in tensors.items()},
        lambda tensors: tensors | {LM_HEAD: tensors[EMBEDDING].clone()},
        lambda tensors: {name.removeprefix("model."): tensor for name, tensor in tensors.items()},
        lambda tensors: tensors | VALUE_HEAD,
        lambda tensors: {f"pretrained_model.{name}": tensor for name, tensor in tensors.items()} | VALUE_HEAD,
        lambda tensors: {f"module._orig_mod.{name}": tensor for name, tensor in tensors.items()},
    ],
    ids=["as lm_head", "twice", "bare decoder", "value head", "in TRL's wrapper", "compiled in DDP"],
)
def test_a_tied_model_under_other_names(tmp_path, change):
    plain = tiny.write_model(tmp_path / "plain", tie_word_embeddings=True)
    rewrite(other := shutil.copytree(plain, tmp_path / "other"), change)
    assert_predicts_as(other, plain)
    assert Weights(other, tiny.model_config_of(other)).model_config.tie_word_embeddings


def test_a_head_that_differs_is_kept_though_the_config_says_tied(train, copy, folder, tmp_path, edit_json):
    edit_json(copy / "config.json", tie_word_embeddings=True)
    assert_predicts_as(copy, folder)
    for steps in (1, 2):
        run = train("--model.path", copy, "--run.steps", steps, "--optim.lr", 0, "--loss.kl-coef", 0.1)
    main(["export", str(run.path), "--output", str(tmp_path / "out")])
    for exported in (run.path / "model", tmp_path / "out"):
        assert not json.loads((exported / "config.json").read_text())["tie_word_embeddings"]
        assert torch.equal(tiny.load_reference(exported).lm_head.weight, tiny.weights_of(folder)[LM_HEAD])


def test_a_run_that_began_without_the_stored_heads_resumes_without_them(train, tmp_path):
    source = tiny.write_model(tmp_path / "source", tie_word_embeddings=True)
    flags = ["--model.path", source, "--algorithm", "ppo", "--loss.kl-coef", 0.1, "--rollout.max-new-tokens", 3]
    unbroken = train(*flags, "--run.steps", 2, name="unbroken")
    train(*flags, "--run.steps", 1)
    rewrite(source, lambda tensors: tensors | {LM_HEAD: OTHER_MATRIX})  # version 0.1.0 passed over both of these
    save_file(VALUE_HEAD, source / "value_head.safetensors")
    resumed = train(*flags, "--run.steps", 2)
    assert resumed.samples == unbroken.samples
    assert json.loads((resumed.path / "model/config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        ("value_head.safetensors", "value_head"),
        ("value_head.bin", "value_head"),
        ("v_head", "value_head"),
        ("Qwen2ForTokenClassification", "token_classifier"),
        ("Qwen2ForCausalLM", "sequence_classifier"),
    ],
)
def test_peers_scalar_heads(copy, folder, hub, edit_json, layout, kind):
    expected = hidden_states(folder, IDS) @ HEAD[0] + BIAS
    if layout.startswith("value_head"):
        (torch.save if layout.endswith(".bin") else save_file)(VALUE_HEAD, copy / layout)
    elif layout == "v_head":
        rewrite(copy, lambda tensors: tensors | VALUE_HEAD)
    else:
        head = {"score.weight": HEAD} | ({"score.bias": BIAS} if kind == "token_classifier" else {})
        rewrite(copy, lambda tensors: {name: x for name, x in tensors.items() if name != LM_HEAD} | head)
        edit_json(copy / "config.json", architectures=[layout], id2label={"0": "LABEL_0"})
        if kind == "sequence_classifier":
            expected -= BIAS
    hub.models["owner/judge"] = copy
    for path in (str(copy), "owner/judge"):
        settings = {"algorithm": "ppo", "model.path": str(folder), "reward.model": path, "critic.path": path}
        sources = find_sources(minirl.configure(settings=settings))
        assert sources["reward_model"].scalar_head() == kind
        for role in ("reward_model", "critic"):
            positions = torch.arange(len(IDS))
            module = load_module(sources[role], torch.float32, CPU)
            [numbers] = module(torch.tensor(IDS), positions, PackedAttention([(0, [len(IDS)])], CPU), positions)
            assert tiny.error(numbers, expected) < 1e-5


def test_verls_critic_learns_with_its_bias_and_scores_at_the_last_token(train, tmp_path):
    critic = tiny.write_model(tmp_path / "critic", head="TokenClassification", num_labels=1)
    run = train("--algorithm", "ppo", "--reward.model", critic, "--critic.path", "reward_model", "--run.steps", 1)
    model, sample = transformers.AutoModelForTokenClassification.from_pretrained(critic), run.samples[0]
    ids = sample["prompt_ids"] + tiny.tokenizer_of(critic).encode(sample["completion"], add_special_tokens=False)
    expected = model(torch.tensor([[*ids, tiny.END]])).logits[0, -1, 0].item()  # though that token also pads
    assert sample["rewards"]["reward.model"] == pytest.approx(expected, abs=1e-4)
    saved = {"critic/weight/score.bias": torch.empty(1)}
    tiny.read_into(saved, max(run.path.glob("checkpoints/*")))
    assert 0 < abs(saved["critic/weight/score.bias"] - model.score.bias) < 0.01


def test_a_reward_model_that_goes_on_from_a_value_head_is_exported_as_a_classifier(train, copy, folder, tmp_path):
    save_file(VALUE_HEAD, copy / "value_head.safetensors")
    run = train(*tiny.supervised("reward_model", tmp_path).split(), "--run.steps", 0, "--model.path", copy)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model, report = load(run.path / "model", output_loading_info=True)
    assert not any(report.values()) and torch.equal(model.score.weight, HEAD)


def test_the_ppo_recipe_runs_from_llama_factorys_folders_and_reads_the_score_at_the_end_token(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    policy = tiny.write_model(tmp_path / "policy", vocab_size=264, tie_word_embeddings=True)
    tiny.write_byte_tokenizer(policy, ("<|im_start|>", "<|im_end|>", "<|endoftext|>"))  # the end token also pads
    (policy / "chat_template.jinja").write_text(CHATML)
    judge = as_bin(shutil.copytree(policy, tmp_path / "judge"))
    torch.save(VALUE_HEAD, judge / "value_head.bin")
    flags = f"--model.path {as_bin(policy, shards=2)} --reward.model {judge} --run.dir {tmp_path}/run --run.steps 2"
    flags += " --rollout.max-new-tokens 8 --rollout.prompts-per-step 4 --run.log-samples 4"
    main(["train", "ppo-reward-model", *flags.split()])

    run, tokenizer = tiny.Run(tmp_path / "run"), tiny.tokenizer_of(judge)
    assert [(line["skipped_updates"], line["reward_failures"]) for line in run.steps] == [(0, 0)] * 2
    plain = [sample for sample in run.samples if "<|" not in sample["completion"]]
    assert plain
    for sample in plain[:3]:
        ids = sample["prompt_ids"] + tokenizer.encode(sample["completion"] + "<|im_end|>")
        expected = hidden_states(judge, ids)[-1] @ HEAD[0] + BIAS
        assert sample["rewards"]["reward.model"] == pytest.approx(expected.item(), abs=1e-4)
    assert tiny.load_reference(run.path / "model").config.tie_word_embeddings


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_window_layers": 2},
        {"max_window_layers": 1},
        {"max_window_layers": 0, "layer_types": ["full_attention"] * 2},
        {"layer_types": ["sliding_attention", "full_attention"]},
    ],
)
def test_a_layer_has_the_window_only_if_it_slides_in_transformers(copy, edit_json, settings):
    unset = {"layer_types": ..., "max_window_layers": ...}
    edit_json(copy / "config.json", use_sliding_window=True, sliding_window=4, **unset | settings)
    expected = [layer.self_attn.sliding_window for layer in tiny.load_reference(copy).model.layers]
    assert [layer.mixer.sliding_window for layer in tiny.model_config_of(copy).layers] == expected


def test_too_many_layers_are_refused_at_once(copy, edit_json):
    edit_json(copy / "config.json", num_hidden_layers=MAX_LAYERS)
    assert tiny.model_config_of(copy).num_layers == 1000
    edit_json(copy / "config.json", num_hidden_layers=10**12)
    start = time.monotonic()
    with pytest.raises(UserError, match=r"num_hidden_layers.*limit is 1,000"):
        read_source("model.path", str(copy))
    assert time.monotonic() - start < 5


def test_a_teacher_may_have_further_tokens(train, folder, tmp_path):
    teacher = tiny.write_model(tmp_path / "teacher", "llama", words=[*tiny.WORDS, "[PAD]"], vocab_size=41)
    run = train("--algorithm", "distill", "--model.teacher", teacher, "--run.steps", 1)
    model, gaps = tiny.load_reference(teacher), []
    for sample in run.samples:
        theirs = tiny.reference_logprobs(model, sample["prompt_ids"], sample["completion_ids"])
        gaps += (torch.tensor(sample["logprobs"]) - theirs).tolist()
    assert run.steps[0]["teacher_kl"] == pytest.approx(sum(gaps) / len(gaps), rel=1e-3)


def test_the_file_that_the_config_names_holds_the_weights_and_the_export_has_its_own(train, copy, edit_json):
    named = {name: 2 * tensor for name, tensor in load_file(copy / "model.safetensors").items()}
    (copy / "inner").mkdir()
    save_file(named, copy / "inner/named.safetensors", {"format": "pt"})
    edit_json(copy / "config.json", transformers_weights="inner/named.safetensors")
    export = train("--model.path", copy, "--run.steps", 0).path / "model"
    torch.testing.assert_close(tiny.load_reference(export).state_dict(), tiny.load_reference(copy).state_dict())
    assert torch.equal(load_file(export / "model.safetensors")[EMBEDDING], named[EMBEDDING])


@pytest.mark.parametrize("given", ["actor", "actor/huggingface"])
def test_the_shards_of_verl_are_refused_with_its_merger(folder, tmp_path, given):
    shutil.copytree(folder, tmp_path / "actor/huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "actor/model_world_size_8_rank_0.pt").touch()
    with pytest.raises(UserError, match=rf"verl\.model_merger merge --backend fsdp --local_dir {tmp_path}/actor "):
        read_source("model.path", str(tmp_path / given))
    merged = shutil.copytree(tmp_path / "actor/huggingface", tmp_path / "actor/merged")  # as the merger writes it
    tiny.load_reference(folder).save_pretrained(merged)
    assert_predicts_as(merged, folder)


@pytest.mark.parametrize("change", ["config", "tensors"])
def test_a_tensor_that_the_config_lacks_is_refused_until_either_is_changed(copy, edit_json, change):
    edit_json(copy / "config.json", num_hidden_layers=1, layer_types=...)
    with pytest.raises(UserError, match=r"Give the config\.json of these weights, or save them again without"):
        minirl.Model(copy)
    if change == "config":
        edit_json(copy / "config.json", num_hidden_layers=2)
    else:
        rewrite(copy, lambda tensors: {name: x for name, x in tensors.items() if ".layers.1." not in name})
    assert_predicts_as(copy, copy)
