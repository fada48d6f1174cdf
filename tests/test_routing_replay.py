"""The trainer's experts = the sampler's, however much the two would have disagreed."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from minirl.routes import RouteFormat
from minirl.sampler.scheduler import Scheduler
from tests import jobs, plain, routing, tiny
from tests.engine import audit
from tests.model.test_families import SETTINGS

pytestmark = pytest.mark.xdist_group("replay")  # these share a model and a launch

PARTIAL = "--rollout.extra-groups 6 --rollout.max-staleness 2 --rollout.max-new-tokens 40 --run.steps 4"
SAVING = f"{PARTIAL} --optim.lr 1e-2 --run.save-every 1 --run.keep-checkpoints 9 --data.eval"
UNCHANGING = "--optim.lr 0 --data.eval --run.steps 2"  # then any gap in log-probabilities comes from the routes
TURNS = "def reply(completion, turns):\n    return 'w9 w10' if len(turns) < 5 else None\n"
ON_THREE_RANKS = {
    "split": (f"{UNCHANGING} --rollout.prompts-per-step 4 --rollout.group-size 5", "erratic_sampler"),
    "erratic": (f"{UNCHANGING} {PARTIAL} --optim.mini-batches 2 --run.save-every 2", "erratic_sampler"),
    "auto": (f"{UNCHANGING} {PARTIAL} --rollout.extra-groups auto --run.steps 3", "erratic_sampler"),
    "audited": (f"{PARTIAL} --optim.mini-batches 2 --loss.kl-coef 0.1 --lora.rank 2 --run.steps 2", "record"),
    "few": ("--rollout.prompts-per-step 1 --rollout.group-size 2 --rollout.max-new-tokens 4 --run.steps 1", None),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), "qwen3_moe", **tiny.QWEN3_MOE)


@pytest.fixture(scope="module")
def three_ranks(folder, tmp_path_factory):
    here = tmp_path_factory.mktemp("ranks")
    recipe = tiny.write_recipe(here, folder)
    runs = [([str(recipe), "--run.dir", str(here / x), *flags.split()], y) for x, (flags, y) in ON_THREE_RANKS.items()]
    (here / "runs.json").write_text(json.dumps(runs))
    job = jobs.torchrun(3, "-m", "tests.engine.runs", here / "runs.json")
    assert job.code == 0, job.output
    return here


def assert_replayed(run):
    for line in run.steps:
        assert line["logprob_gap"] < 1e-5 and line["routing_mismatch"] > 0.1


def go_back(path, step):
    for later in [path / "model", *(x for x in path.glob("checkpoints/*") if x.name > f"step-{step:06}")]:
        shutil.rmtree(later)


def test_updates_equal_transformers_on_the_samplers_routes_and_the_router_learns(train, folder):
    with routing.erratic_sampler(), routing.sampled_routes() as routes:
        run = train("--loss.kl-coef", 0.1, "--optim.mini-batches", 2, "--run.steps", 2, "--data.eval")
    assert_replayed(run)
    run.assert_follows(plain.replay(run, folder, routes), folder)
    before, after = (tiny.weights_of(path)["model.layers.0.mlp.gate.weight"] for path in (folder, run.path / "model"))
    assert (after - before).abs().min() > 0


def test_without_replay_that_sampler_is_far_from_the_trainer(train):
    with routing.erratic_sampler():
        [line, _] = train(*UNCHANGING.split(), "--rollout.routing-replay=false").steps
    assert line["logprob_gap"] > 0.01 and "routing_mismatch" not in line


def test_the_metric_is_the_share_of_given_experts_that_the_router_would_not_choose():
    route_format = RouteFormat(layers=1, top_k=2, num_experts=300)
    known = route_format.encode(np.array([[[299, 1]], [[2, 3]]]))
    replay = route_format.replaying([(known, 3)], torch.device("cpu"))
    replay.run(lambda given: (None, torch.tensor([[1, 299], [2, 4], [5, 6]])))
    assert replay.taken[:, 0].tolist() == [[299, 1], [2, 3], [5, 6]]
    assert replay.counts() == {"experts_given": 4, "experts_not_chosen": 1}


def test_through_preemptions_turns_and_partial_rollouts(train, tmp_path, monkeypatch):
    preempt, preempted = Scheduler._preempt, []
    monkeypatch.setattr(Scheduler, "_preempt", lambda self: preempted.append(self) or preempt(self))
    monkeypatch.setattr("minirl.sampler.scheduler._HEADROOM_TO_ADMIT", 4)
    monkeypatch.setattr("minirl.sampler.kv_cache.MIN_HEADROOM", 2)
    (tmp_path / "turns.py").write_text(TURNS)
    flags = f"{UNCHANGING} {PARTIAL} --environment.function {tmp_path}/turns.py:reply --environment.workers 1"
    with routing.erratic_sampler():
        run = train(*flags.split(), "--rollout.max-new-tokens", 60, "--system.kv-pool-tokens", 300)
    assert_replayed(run)
    assert preempted and max(line["max_staleness"] for line in run.steps) > 0
    assert any(len(sample["logprobs"]) < len(sample["completion_ids"]) for sample in run.samples)


def test_a_resume_and_a_branch_equal_the_unbroken_run(train, folder, tmp_path):
    whole = train(*SAVING.split())
    assert whole.steps[2]["routing_mismatch"] > 0  # the routers have moved since the older tokens were sampled
    go_back(shutil.copytree(whole.path, tmp_path / "resumed"), 2)
    train(*SAVING.split(), name="resumed").assert_same(whole, folder, exactly=True)
    branch = train(*SAVING.split(), "--run.resume-from", whole.path / "checkpoints/step-000002", name="branch")
    assert torch.equal(branch.change_from(folder), whole.change_from(folder))


def test_replay_can_be_turned_on_in_a_resume(train):
    go_back(train(*SAVING.split(), "--rollout.routing-replay=false").path, 2)
    resumed = train(*SAVING.split(), "--rollout.routing-replay=true")
    assert ["routing_mismatch" in line for line in resumed.steps] == [False, False, True, True]


@pytest.mark.parametrize("name", ["split", "erratic", "auto"])
def test_routes_reach_the_rank_that_needs_them(three_ranks, name):
    assert_replayed(tiny.Run(three_ranks / name))


def test_each_rank_saves_its_own_routes_and_one_rank_resumes_from_them(three_ranks, train):
    path = three_ranks / "erratic"
    checkpoint = path / "checkpoints/step-000002"
    held = [sum("suffix" in key for key in load_file(file)) for file in checkpoint.glob("routes-*")]
    assert len(held) > 1 and sum(held) == sum(bool(x["completion_ids"]) for x in tiny.partial_rollouts(checkpoint))
    go_back(path, 2)
    with routing.erratic_sampler():
        assert_replayed(train(*ON_THREE_RANKS["erratic"][0].split(), name=path))


def test_the_collectives_are_as_scheduled(three_ranks):
    phases = ["routes", "rollout", "exchange", "reference", "policy", "refresh"]
    audit.assert_as_scheduled(tiny.Run(three_ranks / "audited"), 3, phases)


def test_ranks_whose_experts_get_no_token_equal_one_rank(three_ranks, train, folder):
    tiny.Run(three_ranks / "few").assert_same(train(*ON_THREE_RANKS["few"][0].split()), folder)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_on_two_ranks_over_nccl(train, recipe, tmp_path, family):
    tiny.write_recipe(tmp_path, tiny.write_model(tmp_path / "model", family, **SETTINGS[family]))
    common = f"{PARTIAL} --run.steps 3 --optim.lr 0 --data.eval --system.gather block --system.micro-batch-tokens 90"
    flags = {"exact": "--system.activation-checkpointing 2", "int8": "--rollout.weights int8 --lora.rank 2"}
    runs = [([str(recipe), "--run.dir", str(tmp_path / x), *f"{common} {flags[x]}".split()], None) for x in flags]
    (tmp_path / "runs.json").write_text(json.dumps(runs))
    with jobs.start(2, "-m", "tests.engine.on_gpus", "tests.engine.runs", tmp_path / "runs.json", gpu=True) as job:
        assert job.wait(600).code == 0 and job.output.count(" on cuda, ") == 2
    for line in (line for name in flags for line in tiny.Run(tmp_path / name).steps):
        assert line["routing_mismatch"] < 0.03 and line["grad_norm"] > 0
    for name in flags if family == "qwen3_moe" else ["exact"]:
        assert all(line["logprob_gap"] < 0.02 for line in tiny.Run(tmp_path / name).steps)
    # On this Qwen3.5, 8 bits alone cause more. So their gap is also held against one rank's on the portable path.
    alone = train(*f"{common} {flags['int8']} --system.dtype bfloat16".split(), name="alone")
    gaps = [np.mean([line["logprob_gap"] for line in run.steps]) for run in (tiny.Run(tmp_path / "int8"), alone)]
    assert gaps[0] < 1.25 * gaps[1]
