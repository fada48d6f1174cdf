"""Our model = transformers."""

import pytest
import torch

from minirl.model.compiling import compile_layers
from minirl.model.fusing import fuse_layers
from minirl.model.mixing import for_training
from minirl.utils.errors import UserError
from tests import tiny

TOLERANCE = {"cpu": 1e-5, "cuda": 3e-2}
CPU = torch.device("cpu")


@torch.no_grad()
def logit_error(folder, device, fuse=False, shift_from=None):
    tokens = torch.randint(len(tiny.WORDS), (150,), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(len(tokens))
    if shift_from is not None:
        positions[shift_from:] += 1
    model = tiny.load(folder, device)
    if fuse:
        fuse_layers(model.model)
    compile_layers(model.model.layers, device)
    hidden = model.model(
        tokens.to(device),
        positions.to(device),
        for_training(model.model.model_config, [(0, [len(tokens)])], device),
    )
    return tiny.error(
        model.head_input(hidden) @ model.head_weight.T, tiny.load_reference(folder)(tokens[None]).logits[0]
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
        ("mistral", {"head_dim": 32}),
        ("qwen2", {"num_key_value_heads": 1}),
        ("qwen3", {"head_dim": 24, "rms_norm_eps": 0.1}),
    ],
)
def test_logits_equal_transformers(tmp_path, device, family, settings):
    folder = tiny.write_model(tmp_path, family, **settings)
    assert logit_error(folder, device) < TOLERANCE[device.type]
    assert logit_error(folder, device, fuse=True) < TOLERANCE[device.type]


def test_an_off_by_one_in_positions_is_noticed(folder, device):
    assert logit_error(folder, device, shift_from=20) > 2 * TOLERANCE[device.type]


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize("old_style", [False, True])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 3.0},
        YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        YARN,
        YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 0.9},
        YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    ],
)
def test_rope_scaling_equals_transformers(tmp_path, edit_json, scaling, old_style):
    folder = tiny.write_model(tmp_path, "llama", rope_parameters=scaling | {"rope_theta": 500.0})
    if old_style:
        older = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
        edit_json(folder / "config.json", rope_parameters=..., rope_theta=500.0, rope_scaling=older)
    assert logit_error(folder, CPU) < TOLERANCE["cpu"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": ...}, "hidden_size"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers"),
    ],
)
def test_what_is_not_built_is_refused_by_name(tmp_path, folder, edit_json, change, named):
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(UserError, match=named):
        tiny.model_config_of(tmp_path)
