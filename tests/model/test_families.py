"""Each family = transformers, on a tiny model in which each of its own features matters."""

import functools
import json
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import minirl
from minirl.cli import main
from minirl.episode import Episode
from minirl.model.families import FAMILIES
from minirl.utils.errors import UserError
from minirl.utils.files import read_json
from tests import plain, routing, tiny
from tests.jobs import torchrun
from tests.model.test_attention import GRADIENT_TOLERANCE, GROUPS, VALUE_TOLERANCE, errors
from tests.model.test_transformer import CPU, TOLERANCE, logit_error
from tests.sampler import test_scheduler as sampling

pytestmark = pytest.mark.xdist_group("families")  # these share their models and a launch

WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 900.0}
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 1.5}
GEMMA = WINDOWS | {
    "head_dim": 24,
    "query_pre_attn_scalar": 50,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    },
}
QWEN3_5_MOE = tiny.QWEN3_5 | {"num_experts": 5, "num_experts_per_tok": 2}
QWEN3_5_MOE |= {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 40}
SETTINGS = {
    "mistral": {"sliding_window": 7},
    "smollm3": WINDOWS | {"use_sliding_window": True, "no_rope_layers": [1, 0], "mlp_bias": True},
    "olmo2": {"rms_norm_eps": 0.01},
    "olmo3": WINDOWS | {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_theta": 900.0}}},
    "granite": GRANITE,
    "granitemoehybrid": GRANITE
    | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 72}
    | {"position_embedding_type": "rope", "mamba_n_heads": 2, "tie_word_embeddings": True},
    "granitemoe": GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40},
    "qwen3_moe": tiny.QWEN3_MOE,
    "qwen3_5_text": tiny.QWEN3_5,
    "qwen3_5": tiny.QWEN3_5 | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_5_moe": QWEN3_5_MOE,
    "gemma3_text": GEMMA,
    "gemma3": GEMMA,
}
GRPO = "--run.steps 2 --loss.kl-coef 0.1 --data.eval --run.export-dtype float32 --system.micro-batch-tokens 60"
each_family = pytest.mark.parametrize("family", SETTINGS)


@pytest.fixture
def beyond_bf16(request, device, family):
    """The tests named `in_bf16`, here and in `test_deltanet.py`, hold Qwen3.5 to transformers' own error instead."""
    if device.type == "cuda" and family.startswith("qwen3_5"):
        reason = "On this model, transformers in bf16 also misses these tolerances."
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda name: tiny.write_model(tmp_path_factory.mktemp(name), name, **SETTINGS[name]))


@pytest.fixture(scope="module")
def on_three_ranks(model_of, tmp_path_factory):
    here = tmp_path_factory.mktemp("ranks")
    recipe = tiny.write_recipe(here, "unset")
    flags = {name: ["--model.path", str(model_of(name)), "--run.dir", str(here / name)] for name in SETTINGS}
    (here / "runs.json").write_text(json.dumps([([str(recipe), *GRPO.split(), *x], None) for x in flags.values()]))
    job = torchrun(3, "-m", "tests.engine.runs", here / "runs.json")
    assert job.code == 0, job.output
    return here


def stored_shapes(folder):
    return {name: x.shape for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def change_in_transformers(folder, source):
    """What training added to each weight, as transformers loads the two."""
    after, before = (dict(tiny.load_reference(path).named_parameters()) for path in (folder, source))
    return torch.cat([(after[name] - before[name]).flatten() for name in sorted(before, key=tiny.our_name)])


def in_bf16(model):
    """The model's forward pass with rounded weights, whose gradients reach the fp32 ones."""

    def forward(*inputs):
        weights = {name: weight.bfloat16() for name, weight in model.named_parameters()}
        return SimpleNamespace(logits=torch.func.functional_call(model, weights, inputs).logits.float())

    return forward


def assert_follows(run, folder, device, routes):
    # In bf16 a router decides close calls otherwise than in fp32, so there transformers has to follow the run.
    replayed = plain.replay(run, folder, routes if device.type == "cuda" else None)
    for line, expected in zip(run.steps, replayed.metrics, strict=True):
        assert line["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4 if device.type == "cpu" else 3e-2)
    assert (
        tiny.error(change_in_transformers(run.path / "model", folder), replayed.change)
        < tiny.CHANGE_TOLERANCE[device.type]
    )
    assert stored_shapes(run.path / "model") == stored_shapes(folder)


def test_every_family_is_tested():
    assert FAMILIES.keys() - SETTINGS.keys() == {"llama", "qwen2", "qwen3"}  # which test_transformer.py has


@each_family
@pytest.mark.usefixtures("beyond_bf16")
def test_logits_and_gradients_with_shared_prompts(model_of, device, family):
    assert logit_error(model_of(family), device, fuse=True) < TOLERANCE[device.type]
    value, gradient = errors(model_of(family), device, GROUPS)
    assert value < VALUE_TOLERANCE[device.type] and gradient < GRADIENT_TOLERANCE[device.type]


@each_family
@pytest.mark.usefixtures("beyond_bf16")
def test_sampling_also_when_sequences_are_preempted(model_of, device, family):
    episodes = sampling.generate(sampling.make_sampler(model_of(family), device, sampling.TIGHT, end_ids=[], limit=20))
    assert sampling.error_against_transformers(model_of(family), episodes) < sampling.TOLERANCE[device.type]


@each_family
@pytest.mark.usefixtures("beyond_bf16")
def test_grpo_and_its_export(train, model_of, device, family, request):
    with routing.sampled_routes() as routes:
        run = train(*GRPO.split(), "--model.path", model_of(family), device=device)
    assert_follows(run, model_of(family), device, routes)
    assert all(line.get("routing_mismatch", 0) < 0.03 for line in run.steps)
    if device.type == "cpu":
        several = tiny.Run(request.getfixturevalue("on_three_ranks") / family)
        several.assert_same(run, model_of(family))
        assert stored_shapes(several.path / "model") == stored_shapes(model_of(family))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_grpo_in_bf16_errs_about_as_much_as_transformers_does(train, model_of, device, family, monkeypatch):
    folder, distributions = model_of(family), tiny.reference_distributions
    with routing.sampled_routes() as routes:
        run = train(*GRPO.split(), "--model.path", folder, "--system.dtype", "bfloat16", device=device)
    exact = plain.replay(run, folder, routes).change
    monkeypatch.setattr(tiny, "reference_distributions", lambda model, *rest: distributions(in_bf16(model), *rest))
    ours, theirs = change_in_transformers(run.path / "model", folder), plain.replay(run, folder, routes).change
    assert tiny.error(ours, exact) < 1.25 * tiny.error(theirs, exact)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(
    "family", ["granitemoehybrid", "gemma3", "olmo3", "qwen3_moe", "granitemoe", "qwen3_5", "qwen3_5_moe"]
)
def test_ppo_by_lora_with_both_8_bit_levers_gives_an_adapter_that_peft_loads(train, model_of, family):
    flags = "--algorithm ppo --lora.rank 2 --rollout.weights int8 --optim.state 8bit --run.steps 1 --optim.lr 1e-2"
    run = train(*flags.split(), "--data.eval", "--model.path", model_of(family))
    assert 0 < run.steps[0]["logprob_gap"] < 0.05
    adapted = {name.split(".")[-3] for name in load_file(run.path / "adapter/adapter_model.safetensors")}
    assert len(adapted) == {"granitemoehybrid": 6, "granitemoe": 4, "qwen3_5": 12, "qwen3_5_moe": 12}.get(family, 7)
    assert stored_shapes(run.path / "model") == stored_shapes(model_of(family))
    load = transformers.AutoModelForImageTextToText.from_pretrained if "qwen3_5" in family else tiny.load_reference
    with_adapter = peft.PeftModel.from_pretrained(load(model_of(family)), run.path / "adapter")
    models = with_adapter, tiny.load_reference(run.path / "model"), tiny.load_reference(model_of(family))
    by_peft, merged, start = (model(torch.arange(30)[None]).logits for model in models)
    assert tiny.error(by_peft, merged) < 1e-5 and tiny.error(start, merged) > 1e-2


def test_a_target_that_a_family_lacks_is_named(train, model_of, capsys):
    flags = "--model.path", model_of("granitemoehybrid"), "--lora.rank", 2, "--run.steps", 0
    with pytest.raises(SystemExit):
        train(*flags, "--lora.targets", "q_proj", "up_proj")
    assert "Give --lora.targets q_proj k_proj v_proj o_proj input_linear output_linear," in capsys.readouterr().err
    assert (train(*flags, "--lora.targets", "input_linear").path / "adapter").exists()


@pytest.mark.parametrize("family", ["gemma3", "gemma3_text", "olmo2", "qwen3_moe", "qwen3_5", "qwen3_5_text"])
def test_a_reward_model_scores_the_same_in_transformers(train, model_of, tmp_path, family):
    run = train(*tiny.supervised("reward_model", tmp_path).split(), "--model.path", model_of(family), "--run.steps", 1)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.path / "model")
    rows = [json.loads(line) for line in (tmp_path / "reward_model-eval.jsonl").read_text().splitlines()]
    assert plain.preference(model, model_of("olmo2"), rows)["loss"].item() == pytest.approx(
        run.steps[-1]["eval_loss"], abs=1e-5
    )


def test_the_vision_tower_reaches_every_export_although_the_source_is_gone(train, model_of, tmp_path):
    source = shutil.copytree(model_of("gemma3"), tmp_path / "source")
    model, flags = minirl.Model(source), ("--run.steps", 1, "--data.eval", "--run.export-dtype", "bfloat16")
    path = train("--model.path", source, *flags).path
    shutil.rmtree(source)
    model.save(tmp_path / "saved")
    main(["export", str(path)])
    further = train("--model.path", path / "checkpoints/step-000001", *flags, name="further").path
    expected = {
        name: x for name, x in load_file(model_of("gemma3") / "model.safetensors").items() if "language" not in name
    }
    for folder in (path / "model", path / "model-step-1", further / "model", tmp_path / "saved"):
        assert stored_shapes(folder) == stored_shapes(model_of("gemma3"))
        kept = load_file(folder / "model-00002-of-00002.safetensors")
        assert kept.keys() == expected.keys() and all(torch.equal(kept[name], expected[name]) for name in kept)


def test_the_wrapper_loads_under_the_names_that_transformers_holds_in_memory(model_of, tmp_path):
    copy = shutil.copytree(model_of("gemma3"), tmp_path / "copy")
    save_file(dict(tiny.load_reference(copy).named_parameters()), copy / "model.safetensors")
    assert logit_error(copy, CPU) < TOLERANCE["cpu"]


def saved_the_other_way(source, copy, family):
    """transformers writes each of these families in two layouts, and the tiny models have only one."""
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.safetensors"))
    loaded = tiny.load_reference(source)  # which would save under the names that it has read
    type(loaded)(loaded.config).save_pretrained(copy, save_original_format="qwen3_5" in family)
    assert stored_shapes(copy).keys() != stored_shapes(source).keys()
    return copy


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "gemma3", "qwen3_5_moe_text"])
def test_every_export_has_the_layout_of_its_source(train, model_of, tmp_path, family):
    source = saved_the_other_way(model_of(family), tmp_path / "source", family)
    expected, flags = stored_shapes(source), ("--run.steps", 1, "--data.eval")
    path = train("--model.path", source, *flags).path
    by_lora = train("--model.path", source, *flags, "--lora.rank", 2, name="lora").path
    minirl.Model(source).save(tmp_path / "saved")
    assert not change_in_transformers(tmp_path / "saved", source).any()
    shutil.rmtree(source)
    main(["export", str(path)])
    minirl.Model(path / "checkpoints/step-000001").save(tmp_path / "further")
    for folder in (path / "model", by_lora / "model", tmp_path / "saved", path / "model-step-1", tmp_path / "further"):
        assert stored_shapes(folder) == expected


def test_an_adapter_of_the_wrapper_may_have_untouched_ones_in_the_vision_tower(model_of, tmp_path):
    reference = tiny.write_adapter(tmp_path, model_of("gemma3"))
    with pytest.raises(UserError, match="vision_tower"):
        minirl.Model(tmp_path)
    for name, weight in reference.named_parameters():
        if "vision_tower" in name and "lora_B" in name:
            weight.data.zero_()
    reference.save_pretrained(tmp_path)
    [ours] = minirl.Model(tmp_path, device="cpu")([Episode(0, 0, [0, 9], [11, 25, 8], [True] * 3)])
    assert tiny.error(ours, tiny.reference_logprobs(reference, [0, 9], [11, 25, 8])) < 1e-5


UNSET = {"layer_types": ..., "rope_parameters": ...}


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("gemma3_text", UNSET | {"sliding_window_pattern": 2, "_sliding_window_pattern": ...}),
        ("gemma3_text", UNSET | {"rope_theta": 700.0, "rope_local_base_freq": 20.0, "sliding_window_pattern": 2}),
        ("gemma3_text", {"rope_parameters": ..., "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("olmo3", {"rope_parameters": ..., "rope_theta": 5e5, "rope_scaling": YARN | {"rope_theta": 5e5}}),
        ("olmo3", UNSET),
        ("smollm3", UNSET | {"no_rope_layers": ..., "no_rope_layer_interval": 2}),
        ("granitemoehybrid", {"position_embedding_type": "nope"}),
        ("qwen3_5_text", {"layer_types": ..., "full_attention_interval": 2, "partial_rotary_factor": ...}),
        ("qwen3_5_text", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}}),
    ],
)
def test_configs_as_the_hub_spells_them(model_of, tmp_path, edit_json, family, older):
    copy = shutil.copytree(model_of(family), tmp_path / "copy")
    edit_json(copy / "config.json", **older)
    assert logit_error(copy, CPU) < TOLERANCE["cpu"]


@pytest.mark.parametrize("family", ["gemma3", "olmo3"])
def test_an_export_also_spells_each_layers_rope_as_transformers_4_reads_it(model_of, tmp_path, family):
    minirl.Model(model_of(family)).save(tmp_path / "saved")
    config = read_json(tmp_path / "saved/config.json")
    del config.get("text_config", config)["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert tiny.model_config_of(tmp_path) == tiny.model_config_of(model_of(family))


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"]}, "layer 1 is a Mamba layer"),
        ("granitemoehybrid", {"num_local_experts": 4}, "num_local_experts = 4"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "relu"}, "hidden_activation"),
        ("olmo3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("olmo3", {"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ("granitemoe", {"num_experts_per_tok": 6}, "num_experts_per_tok is 6, but num_local_experts is only 5"),
        ("granitemoe", {"num_local_experts": 10**9}, "the limit is 4,096 experts"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "linear_num_key_heads must divide"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("granite", {"logits_scaling": 0}, "must be a positive number"),
    ],
)
def test_what_is_not_built_is_refused_by_name(model_of, tmp_path, edit_json, family, change, named):
    shutil.copy(model_of(family) / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(UserError, match=named):
        tiny.model_config_of(tmp_path)


@torch.no_grad()
def test_compiled_layers_with_and_without_a_window_are_told_apart(model_of, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    monkeypatch.setattr("minirl.model.compiling.compiles_on", lambda device: True)
    torch.compiler.reset()
    assert logit_error(model_of("gemma3_text"), CPU) < TOLERANCE["cpu"]


def test_granite_4_in_fp16_takes_a_gated_product_that_only_its_multiplier_brings_in_range(model_of, tmp_path):
    source = shutil.copytree(model_of("granitemoehybrid"), tmp_path / "large")
    weights = load_file(source / "model.safetensors")
    gate, up = weights["model.layers.0.shared_mlp.input_linear.weight"].chunk(2)
    x = torch.zeros(1, gate.shape[1]).index_fill(1, torch.tensor(0), 1)
    gate[0, 0], up[0, 0] = 300, 300
    save_file(weights, source / "model.safetensors")
    expected = SETTINGS["granite"]["residual_multiplier"] * tiny.load_reference(source).model.layers[0].shared_mlp(x)
    assert tiny.error(tiny.load(source, CPU).model.layers[0].mlp.half()(x.half()), expected) < 2e-3
