"""The experts' products = a matrix for each pair, and the layouts in which files hold experts."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import minirl
from minirl.model import int8
from minirl.model.expert_product import assign, expert_product
from minirl.model.weights import Weights
from minirl.utils.errors import UserError
from minirl.utils.files import read_json
from tests import tiny
from tests.model.test_transformer import CPU, TOLERANCE, logit_error

PRODUCT_TOLERANCE = {"cpu": 1e-6, "cuda": 5e-3}
# Tokens, top-k, experts, inputs and outputs. They reach each tiling, with sizes that no tile divides.
SIZES = [(1, 1, 1, 8, 8), (9, 3, 11, 72, 40), (30, 2, 5, 64, 64), (70, 2, 5, 130, 200), (700, 4, 9, 256, 129)]
ONE_TENSOR = "model.layers.2.mlp.experts.5.up_proj.weight"


def skewed_experts(tokens, top_k, count, generator):
    """The first expert gets every token, and the last gets none."""
    scores = torch.rand(tokens, count, generator=generator)
    scores[:, -1], scores[:, 0] = -1, 2
    return scores.topk(top_k).indices


@pytest.mark.parametrize("sums", [False, True])
@pytest.mark.parametrize(("tokens", "top_k", "count", "inputs", "outputs"), SIZES)
def test_products_and_their_gradients(device, tokens, top_k, count, inputs, outputs, sums):
    generator, dtype = torch.Generator().manual_seed(0), tiny.dtype_on(device)
    experts = skewed_experts(tokens, top_k, count, generator)
    shapes = (tokens, *[top_k] * sums, inputs), (count * outputs, inputs), (tokens, *[top_k] * (not sums), outputs)
    x, weight, upstream = (torch.randn(shape, generator=generator).to(dtype).double() for shape in shapes)

    def by_pairs(x, weight):
        by_expert = torch.einsum("t...i,eoi->t...eo", x, weight.view(count, outputs, inputs))
        is_chosen = torch.nn.functional.one_hot(experts, count).double()
        return torch.einsum("tkeo,tke->to" if sums else "teo,tke->tko", by_expert, is_chosen)

    def with_gradients(product, x, weight):
        y = product(x.requires_grad_(), weight.requires_grad_())
        return y, *torch.autograd.grad(y, (x, weight), upstream.to(y))

    assignment, on_device = assign(experts.to(device), count), (x.to(device, dtype), weight.to(device, dtype))
    ours = with_gradients(lambda *both: expert_product(*both, None, *assignment, False), *on_device)
    for found, expected in zip(ours, with_gradients(by_pairs, x, weight), strict=True):
        assert tiny.error(found, expected) < PRODUCT_TOLERANCE[device.type]

    codes, scales = int8.Int8Matrix([torch.nn.Linear(inputs, count * outputs)], device).tensors
    int8.quantise(weight.detach().float(), codes, scales)
    widened = (codes * scales[..., None].double()).transpose(0, 1).flatten(1)[:, :inputs].cpu()
    in_8_bits = expert_product(on_device[0].detach(), codes, scales, *assignment, False)
    assert tiny.error(in_8_bits, by_pairs(x, widened)) < PRODUCT_TOLERANCE[device.type]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("qwen"), "qwen3_moe", **tiny.QWEN3_MOE)


def test_stacked_and_separate_experts_give_the_same_rows_and_fingerprint(qwen, tmp_path):
    stacked = shutil.copytree(qwen, tmp_path / "stacked")
    save_file(in_memory := dict(tiny.load_reference(qwen).named_parameters()), stacked / "model.safetensors")
    pickled = shutil.copytree(qwen, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(in_memory, pickled / "pytorch_model.bin")
    all_weights = [Weights(folder, tiny.model_config_of(qwen)) for folder in (qwen, stacked, pickled)]
    assert len({weights.fingerprint() for weights in all_weights}) == 1
    for name in ("model.layers.0.mlp.experts.gate_up_proj", "model.layers.2.mlp.experts.down_proj"):
        for rows in (slice(None), slice(5, 6), slice(23, 129), slice(64, 192), slice(300, 9999)):
            expected = in_memory[name].flatten(0, 1)[rows]
            assert all(torch.equal(weights.read(f"{name}.weight", rows), expected) for weights in all_weights)


def test_an_export_in_several_files_has_the_sources_tensors(qwen, tmp_path, monkeypatch):
    monkeypatch.setattr("minirl.model.folder.FILE_BYTES", 100_000)
    minirl.Model(qwen, device="cpu").save(tmp_path / "saved")
    files, source = read_json(tmp_path / "saved/model.safetensors.index.json"), load_file(qwen / "model.safetensors")
    saved = {name: load_file(tmp_path / "saved" / file)[name] for name, file in files["weight_map"].items()}
    assert saved.keys() == source.keys() and all(torch.equal(saved[name], source[name]) for name in source)
    assert logit_error(tmp_path / "saved", CPU) < TOLERANCE["cpu"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop(ONE_TENSOR), f"lack the tensor {ONE_TENSOR}"),
        (lambda tensors: tensors.update({ONE_TENSOR: torch.zeros(23, 64)}), rf"{ONE_TENSOR} has the shape \[23, 64\]"),
        (lambda tensors: tensors.update({ONE_TENSOR: torch.zeros(24, 64).char()}), f"{ONE_TENSOR} is I8"),
        (lambda tensors: tensors.update({ONE_TENSOR.replace("5", "7"): torch.zeros(24, 64)}), "holds .*experts.7.up"),
    ],
)
def test_a_wrong_expert_is_named(qwen, tmp_path, change, named):
    change(tensors := load_file(qwen / "model.safetensors"))
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=named):
        Weights(tmp_path, tiny.model_config_of(qwen))


@pytest.mark.parametrize(
    "settings",
    [
        {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2},
        {"use_sliding_window": True, "sliding_window": 7, "num_experts": 300, "moe_intermediate_size": 8},
    ],
)
def test_qwens_other_settings(tmp_path, edit_json, settings):
    folder = tiny.write_model(tmp_path, "qwen3_moe", **(settings := tiny.QWEN3_MOE | settings))
    edit_json(folder / "config.json", num_local_experts=..., num_experts=settings["num_experts"])  # as on the hub
    assert logit_error(folder, CPU) < TOLERANCE["cpu"]
