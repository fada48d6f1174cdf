"""DeltaNet in chunks, in packs and in the cache = one sequence at a time, token by token."""

import itertools
import random
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import minirl
from minirl.engine.packing import pack
from minirl.engine.sharded import forward
from minirl.episode import Episode, Episodes
from minirl.model import delta_rule, fla_scan
from minirl.model.compiling import compile_layers
from minirl.model.mixing import for_training
from minirl.model.recurrence import DecodeRecurrence, PackedRecurrence
from minirl.planner import search
from minirl.planner.footprint import footprint
from minirl.planner.plan import Machine, Setup
from minirl.sampler.kv_cache import KVCache
from minirl.sampler.scheduler import Capacity, Scheduler
from minirl.utils.private_torch import avoid_recompiling
from tests import tiny
from tests.model.test_attention import GROUPS, make_episodes
from tests.sampler import test_scheduler as sampling

CPU = torch.device("cpu")
TOLERANCE = {"cpu": 1e-5, "cuda": 1e-2}
GRADIENT_TOLERANCE = {"cpu": 1e-5, "cuda": 2e-2}
AROUND_THE_EDGES = [(63, [1, 64, 65]), (0, [2, 127]), (64, [128, 0]), (129, [3]), (1, [63])]
TURNS = "def reply(completion, turns):\n    return 'w9 w10' if len(turns) < 5 else None\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), "qwen3_5", **tiny.QWEN3_5)


def random_inputs(tokens, device):
    """q, k, v, the log decay and beta. A state lasts for about 100 tokens."""
    generator, size = torch.Generator().manual_seed(0), 128 if device.type == "cuda" else 12
    q, k, v = (torch.randn(tokens, heads, size, generator=generator) for heads in (2, 2, 4))
    q, k, v = (x.to(tiny.dtype_on(device)) for x in (q / size, k / k.norm(dim=-1, keepdim=True), v))
    log_decay, beta = torch.rand(2, tokens, 4, generator=generator)
    return [x.to(device).requires_grad_() for x in (q, k, v, -0.02 * log_decay, beta)]


def token_by_token(inputs, groups):
    tokens = iter(zip(*(x.float().split(1) for x in inputs), strict=True))
    outputs = []

    def run(length, state):
        for _ in range(length):
            output, state = delta_rule.step(*next(tokens), state)
            outputs.append(output)
        return state

    _, k, v, log_decay, _ = inputs
    for prefix, suffixes in groups:
        state = run(prefix, log_decay.new_zeros(1, v.shape[1], k.shape[2], v.shape[2]))
        for length in suffixes:
            run(length, state)
    return torch.cat(outputs)


def assert_chunks_equal_steps(groups, device):
    inputs = random_inputs(sum(prefix + sum(suffixes) for prefix, suffixes in groups), device)
    ours, expected = PackedRecurrence(groups, 4, device).delta_rule(*inputs), token_by_token(inputs, groups)
    assert tiny.error(ours, expected) < TOLERANCE[device.type]
    upstream = torch.randn(ours.shape, generator=torch.Generator().manual_seed(1)).to(ours)
    gradients = (torch.autograd.grad(output, inputs, upstream.to(output)) for output in (ours, expected))
    assert max(map(tiny.error, *gradients)) < GRADIENT_TOLERANCE[device.type]


def test_chunks_equal_steps_in_value_and_gradient(device):
    assert_chunks_equal_steps(AROUND_THE_EDGES, device)


@pytest.mark.gpu
def test_also_at_8192_tokens():
    assert_chunks_equal_steps([(1000, [7192])], torch.device("cuda"))


def test_a_state_that_fades_at_once_gives_finite_gradients():
    q, k, v, log_decay, beta = inputs = random_inputs(70, CPU)
    output = PackedRecurrence([(0, [70])], 4, CPU).delta_rule(q, k, v, 1e4 * log_decay, beta)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(output.sum(), inputs))


@torch.no_grad()
def test_a_decode_step_advances_its_own_seats_alone(device):
    inputs, seats = random_inputs(3, device), torch.tensor([4, 0, 2], device=device)
    states = torch.randn(5, 4, *[inputs[0].shape[-1]] * 2, device=device)
    expected_states = states.clone()
    expected, expected_states[seats] = delta_rule.step(*inputs, states[seats])
    assert tiny.error(DecodeRecurrence(None, states, seats).delta_rule(*inputs), expected) < TOLERANCE[device.type]
    assert tiny.error(states, expected_states) < 1e-6


@torch.no_grad()
def test_a_changed_token_moves_only_what_follows_it_in_its_own_sequences(folder):
    model, layout = tiny.load(folder, CPU).model, [(5, [70, 2, 30]), (0, [9]), (2, [1, 4])]
    positions = torch.cat([torch.arange(*x) for p, own in layout for x in [(0, p), *((p, p + n) for n in own)]])
    tokens = torch.randint(len(tiny.WORDS), positions.shape, generator=torch.Generator().manual_seed(0))

    def moved_by(index):
        changed = tokens.index_fill(0, torch.tensor(index), len(tiny.WORDS))
        before, after = (model(x, positions, for_training(model.model_config, layout, CPU)) for x in (tokens, changed))
        return (before != after).any(dim=1).nonzero().flatten().tolist()

    for index, end in [(3, 107), (74, 75), (75, 77), (106, 107), (107, 116), (117, 123), (118, 119)]:
        assert moved_by(index) == list(range(index, end))


def test_in_bf16_a_model_errs_at_most_twice_as_much_as_transformers_does(folder, device):
    episodes = make_episodes(GROUPS)
    upstream = torch.randn(sum(episode.length for episode in episodes), generator=torch.Generator().manual_seed(0))

    def with_gradient(model, logprobs):
        logprobs.backward(upstream.to(logprobs))
        gradients = sorted((tiny.our_name(name), weight.grad) for name, weight in model.named_parameters())
        return logprobs, torch.cat([gradient.flatten() for _, gradient in gradients])

    def in_transformers(dtype):
        model = tiny.load_reference(folder)
        model.get_input_embeddings().padding_idx = None
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.float())
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
        each = [tiny.reference_logprobs(model, e.prompt_ids, e.completion_ids)[e.sampled] for e in episodes]
        return with_gradient(model, torch.cat(each))

    model, batch = tiny.load(folder, device).bfloat16(), pack(Episodes.of(episodes), range(len(episodes)), device)
    compile_layers(model.model.layers, device)
    ours = with_gradient(model, forward(model, batch, sampling.softmax_for(device, 1.0))[0][0])
    for found, theirs, exact in zip(ours, *map(in_transformers, (torch.bfloat16, torch.float32)), strict=True):
        assert tiny.error(found, exact) < 2 * tiny.error(theirs, exact)


def test_preempted_and_carried_sequences_equal_unbroken_ones(folder, monkeypatch):
    def sampler(capacity):
        return sampling.make_sampler(folder, CPU, capacity, end_ids=[])

    unbroken = sampling.generate(sampler(sampling.ROOMY))
    preempt, preempted = Scheduler._preempt, []
    monkeypatch.setattr(Scheduler, "_preempt", lambda self: preempted.append(self) or preempt(self))
    monkeypatch.setattr("minirl.sampler.scheduler._HEADROOM_TO_ADMIT", 4)
    monkeypatch.setattr("minirl.sampler.kv_cache.MIN_HEADROOM", 2)
    tight, episodes, generator = (
        sampler(replace(sampling.TIGHT, cache_tokens=300)),
        sampling.new_episodes(),
        random.Random(0),
    )
    while not all(episode.finish for episode in episodes):
        list(tight.generate(episodes, enough=lambda: generator.random() < 0.02))
    assert preempted and sampling.completions(episodes) == sampling.completions(unbroken)
    assert tiny.error(sampling.recorded(episodes), sampling.recorded(unbroken)) < 1e-5


def test_a_prompt_in_chunks_goes_on_from_its_state_and_its_tail(folder, device):
    sampler = sampling.make_sampler(folder, device, replace(sampling.ROOMY, prefill_tokens=2), limit=4)
    episodes = sampling.generate(sampler, sampling.new_episodes([12, 2, 5]))
    assert sampling.error_against_transformers(folder, episodes) < sampling.TOLERANCE[device.type]


def test_a_prompt_of_one_token_does_not_inherit_its_seats_state(folder, device):
    episodes = [Episode(0, 0, [8, 9, 10]), Episode(1, 1, [11])]
    sampling.generate(sampling.make_sampler(folder, device, Capacity(1, 200, 200), end_ids=[], limit=6), episodes)
    assert sampling.error_against_transformers(folder, episodes) < sampling.TOLERANCE[device.type]


@pytest.mark.parametrize(("batch", "cache_tokens"), [(8, 3000), (2, 3000), (8, 500)], ids=["roomy", "seats", "slots"])
def test_a_state_stays_between_turns_though_its_row_decodes_on(folder, device, monkeypatch, batch, cache_tokens):
    prefills, end_ids = sampling.spy_on(monkeypatch, "prefill"), range(8, 24)
    sampler = sampling.make_sampler(folder, device, Capacity(batch, cache_tokens, 50), end_ids, limit=130)
    sampler._steps_per_decode, sampler._decodes_ahead = 4, 1
    episodes = sampling.converse(sampler, sampling.new_episodes([30, 1]))
    assert sampling.error_against_transformers(folder, episodes) < sampling.TOLERANCE[device.type]
    needed = 29 + sum(map(tokens_to_prefill, episodes))
    assert (sum(map(sampling.tokens_in, prefills)) <= needed) == ((batch, cache_tokens) == (8, 3000))


def tokens_to_prefill(episode):
    """Each reply, or all so far if the turn before it ran to its limit of 11 tokens."""
    lengths = [len(list(run)) for _, run in itertools.groupby(episode.sampled)]
    turns = zip(lengths[::2], lengths[1::2], list(itertools.accumulate(lengths))[1::2], strict=False)
    return sum(reply if turn < 11 else len(episode.prompt_ids) - 1 + so_far for turn, reply, so_far in turns)


def test_turns_and_partial_rollouts_give_the_trainers_logprobs(train, tmp_path, device):
    (tmp_path / "turns.py").write_text(TURNS)
    flags = f"--environment.function {tmp_path}/turns.py:reply --environment.workers 1 --rollout.max-new-tokens 60"
    flags += " --rollout.extra-groups 4 --optim.lr 0 --data.eval --run.steps 2 --system.sampler-memory release"
    run = train(*flags.split(), "--optim.state", "8bit", device=device)
    assert max(line["logprob_gap"] for line in run.steps) < sampling.TOLERANCE[device.type]
    assert any(len(sample["logprobs"]) < len(sample["completion_ids"]) for sample in run.samples)


def test_short_sequences_count_as_a_chunk_each_so_that_their_states_fit(train):
    flags = "--rollout.max-new-tokens 1 --rollout.group-size 32 --system.micro-batch-tokens 700 --run.steps 1"
    assert train(*flags.split(), "--data.eval").steps[0]["micro_batches"] >= 4 * 32 * 64 / 700


def test_an_export_keeps_the_vision_and_mtp_weights_and_the_processor(folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "source")
    for name in (processors := ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]):
        (source / name).write_text("{}")
    minirl.Model(source, device="cpu").save(tmp_path / "saved")
    saved = {name: x for file in tmp_path.glob("saved/*.safetensors") for name, x in load_file(file).items()}
    assert all((tmp_path / "saved" / name).exists() for name in processors)
    source = load_file(folder / "model.safetensors")
    assert {"mtp.norm.weight", "model.visual.pos_embed.weight"} <= source.keys() == saved.keys()
    assert all(torch.equal(saved[name], source[name]) for name in source)


def test_the_plan_counts_the_caches_states(folder):
    config = minirl.configure(settings={"model.path": folder, "system.decode_batch": 5, "rollout.max_new_tokens": 9})
    model_config = tiny.model_config_of(folder)
    plan = search.make_plan(setup := Setup(config, {"policy": model_config}, Machine.described(1, 1, 80, 99), 20))
    cache = KVCache(model_config, plan.kv_pool_tokens - 1, 5, plan.torch_dtype, torch.device("meta"))
    planned = footprint(setup, plan).phases["rollout"]
    assert 0 < planned["states"] == sum(tensor.nbytes for tensor in cache.tensors) - planned["kv_pool"]


def test_a_run_that_has_flas_kernels_plans_fewer_activations(folder):
    config = minirl.configure(settings={"model.path": folder, "rollout.max_new_tokens": 9})
    setup = Setup(config, {"policy": tiny.model_config_of(folder)}, Machine.described(1, 1, 80, 99), 20)
    with_fla, plan = replace(setup, machine=replace(setup.machine, has_fla=True)), search.make_plan(setup)
    assert footprint(with_fla, plan).peak < footprint(setup, plan).peak
    portable = replace(plan, attention="portable")
    assert footprint(with_fla, portable) == footprint(setup, portable)


def test_with_fla_a_layer_is_one_graph_for_any_number_of_sequences(folder, monkeypatch):
    def forward(q, k, v, log_decay, beta, initial_state, **_):
        return log_decay.clone(), v.clone(), k.new_zeros(*log_decay.shape, 64), initial_state.clone()

    stand_in, graphs = SimpleNamespace(chunk_gated_delta_rule_fwd=forward), []
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule.chunk_fwd", stand_in)
    monkeypatch.setattr(delta_rule, "uses_flash", lambda _: True)
    monkeypatch.setattr(delta_rule, "slow_scan_warnings", list)
    torch.compiler.reset()
    avoid_recompiling()
    layer = tiny.load(folder, CPU).model.layers[0]
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    for groups in [(5, [70, 2]), (9, [4])], [(3, [8])], AROUND_THE_EDGES:
        x = torch.ones(sum(prefix + sum(suffixes) for prefix, suffixes in groups), len(layer.input_layernorm.weight))
        compiled(x, None, PackedRecurrence(groups, layer.self_attn.conv1d.weight.shape[-1], CPU))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("fla", "triton", "generation", "advice"),
    [
        (None, "3.7.1", 9, "pip install fla-core==0.6.2"),
        ("0.7.0", "3.7.1", 9, "pip install fla-core==0.6.2"),
        ("0.6.2", "3.6.0+git1", 9, "pip install 'triton>=3.7.1'"),
        ("0.6.2", "3.7.1", 9, None),
        ("0.6.2", "3.6.0", 8, None),
    ],
)
def test_the_start_says_what_flas_kernels_lack(monkeypatch, tmp_path, fla, triton, generation, advice):
    if fla:
        (tmp_path / f"fla_core-{fla}.dist-info").mkdir()
        (tmp_path / f"fla_core-{fla}.dist-info" / "METADATA").write_text(f"Name: fla-core\nVersion: {fla}\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])  # with no fla that could be imported
    monkeypatch.setattr(fla_scan, "_installed_release", fla_scan._installed_release.__wrapped__)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=triton))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (generation, 0))
    assert [advice in warning for warning in fla_scan.slow_scan_warnings()] == [True] * bool(advice)
