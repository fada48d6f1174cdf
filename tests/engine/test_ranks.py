"""1 rank = 2 ranks = 3 ranks, in real processes over gloo."""

import functools
import itertools
import json
import shutil

import pytest
import torch

from minirl.cli import main
from tests import plain, tiny
from tests.engine import audit
from tests.jobs import torchrun, two_nodes

pytestmark = pytest.mark.xdist_group("ranks")  # these share their launches

SHORT = "--rollout.max-new-tokens 8 --run.steps 2"  # each run's own flags follow these
LONG = "--rollout.max-new-tokens 20"
COMMON = "--loss.kl-coef 0.1 --reward.functions {here}/reward.py:by_row"


def schedule_flags(gather, reduce, tokens, blocks):
    flags = f"--system.gather {gather} --system.reduce {reduce} --system.micro-batch-tokens {tokens}"
    return f"{COMMON} {flags} --system.activation-checkpointing {blocks}"


AUDITED = {
    f"{gather}-{reduce}": (f"{schedule_flags(gather, reduce, 35, 'all')} --run.save-every 1", "record")
    for gather, reduce in itertools.product(["update", "block"], ["update", "micro_batch"])
}
SCHEDULES = AUDITED | {
    f"{gather}-{reduce}-{tokens}": (schedule_flags(gather, reduce, tokens, blocks), None)
    for gather, reduce, tokens, blocks in [
        ("block", "update", 1, 0),
        ("update", "micro_batch", 1, 0),
        ("update", "update", 4096, 1),
        ("block", "micro_batch", 4096, 1),
    ]
}
FEW = {"few": ("--rollout.prompts-per-step 1 --rollout.group-size 2 --system.gather block", None)}
OWN_LOSS = "--system.micro-batch-tokens 30 --loss.surrogate {here}/own.py:"
OTHERS = {
    "skewed": (
        f"{LONG} --system.gather block --system.reduce micro_batch --system.micro-batch-tokens 30",
        "skewed_lengths",
    ),
    "nan": ("--run.steps 1", "nan_on_the_last_rank_once"),
    "bf16": (f"{tiny.supervised('sft', '{here}')} --system.dtype bfloat16 --run.steps 1 --optim.lr 1e-5", None),
    "8bit": ("--optim.state 8bit", None),
    "fp16": ("--system.dtype float16 --run.export-dtype float32", "overflow_on_the_last_rank_twice"),
    "uneven": (
        "--run.steps 1 --rollout.prompts-per-step 200 --rollout.max-new-tokens 2",
        "least_memory_on_the_last_rank",
    ),
    "tokenised": (
        f"{tiny.supervised('sft', '{here}')} --data.eval --data.max-tokens 99 --run.steps 2",
        "count_tokenised_rows",
    ),
    "reads": ("--run.steps 0", "count_reads"),
    "unshared": ("", "no_shared_folder"),
    "unlike": ("--run.seed {rank}", None),
    "wrong-loss": (f"{OWN_LOSS}fails_in_step_2_on_the_last_rank --system.gather block", None),
    "wrong": ("--reward.functions {here}/wrong.py:f", None),
}
LEAN = "--system.gather block --system.reduce micro_batch --system.micro-batch-tokens 30 --run.save-every 2"
FAMILY = {  # with the phases that each adds
    "ppo": (
        f"{LEAN} --algorithm ppo --reward.model {{here}}/judge --critic.lr 1e-3 --optim.mini-batches 2 "
        "--optim.ppo-epochs 2 --loss.kl-target 0.01 --loss.kl-horizon 12",
        "rollout exchange reward_model reference critic policy critic_update refresh",
    ),
    "levers": (
        f"{LEAN} {COMMON} --system.optimizer-state host --system.frozen-models host --system.sampler-memory release",
        "rollout exchange reference refresh",
    ),
    "dapo": (f"--algorithm dapo {COMMON} --optim.mini-batches 1", "rollout exchange reference refresh"),
    "distill": ("--algorithm distill --model.teacher {here}/teacher", "rollout exchange teacher refresh"),
    "own": (
        f"{LEAN} --loss.advantage {{here}}/own.py:top_fifth_by_entropy --loss.surrogate {{here}}/own.py:reporting",
        "rollout exchange advantages refresh",
    ),
    "lora-ppo": (  # on one whole base, with only adapters in the collectives
        f"{LEAN} --algorithm ppo --critic.lr 1e-3 --optim.mini-batches 2 --lora.rank 2",
        "rollout exchange reference critic policy critic_update refresh",
    ),
    "lora-int8": (  # on a sharded base
        "--algorithm reinforce_pp --lora.rank 4 --rollout.weights int8 --system.sampler-memory release",
        "rollout exchange reference policy refresh",
    ),
    "lora-dpo": (f"{LEAN} {tiny.supervised('dpo', '{here}')} --lora.rank 4", "data policy reference"),
    "dpo": (f"{LEAN} {tiny.supervised('dpo', '{here}')} --data.tokens-per-step 1", "data policy reference"),
    "sft": (f"{LEAN} {tiny.supervised('sft', '{here}')}", "data policy"),
    "reward_model": (f"{LEAN} {tiny.supervised('reward_model', '{here}')} --data.tokens-per-step 1", "data policy"),
}
RECORDED = {name: (flags, "record") for name, (flags, _) in FAMILY.items()}
CARRIED = {
    "carried": (f"{LONG} {LEAN} {COMMON} --rollout.extra-groups 5 --rollout.max-staleness 2 --run.steps 5", "record"),
    "carried-few": (f"{LONG} --rollout.prompts-per-step 1 --rollout.extra-groups 4 --run.steps 6", None),
}
AUTO = {
    "auto": ("--rollout.prompts-per-step 2 --rollout.extra-groups auto --rollout.max-staleness 2 --run.steps 4", None)
}
HYBRID = {name: (f"{flags} --system.sharding hybrid", patch) for name, (flags, patch) in AUDITED.items()}
RUNS = {
    1: SCHEDULES | FEW | RECORDED | AUTO,
    2: {name: (flags, None) for name, (flags, _) in AUDITED.items()} | FEW,
    3: SCHEDULES | FEW | RECORDED | OTHERS | CARRIED | AUTO,
    "2 nodes": HYBRID
    | FEW
    | {"ppo": (f"{FAMILY['ppo'][0]} --system.sharding hybrid", "record")}
    | {"bf16": (f"{OTHERS['bf16'][0]} --system.sharding hybrid", None)},
}
WRONG_ON_RANK_1 = """
import os
def f(completions):
    return [] if os.environ["ROLE_RANK"] == "1" else [0] * len(completions)
"""


@pytest.fixture(scope="module")
def launch(tmp_path_factory, folder):
    """Gives the folder that holds the runs on so many ranks."""

    @functools.cache
    def launch(ranks):
        here = tmp_path_factory.mktemp("ranks")
        recipe = tiny.write_recipe(here, folder)
        tiny.write_reward_model(here / "judge")
        tiny.write_model(here / "teacher", "qwen3", head_dim=16)
        (here / "wrong.py").write_text(WRONG_ON_RANK_1)
        runs = [
            (f"{recipe} --run.dir {here / name} {SHORT} {flags}".replace("{here}", str(here)).split(), patch)
            for name, (flags, patch) in RUNS[ranks].items()
        ]
        (here / "runs.json").write_text(json.dumps(runs))
        program = "-m", "tests.engine.runs", here / "runs.json"
        for job in two_nodes(2, *program) if ranks == "2 nodes" else [torchrun(ranks, *program)]:
            assert job.code == 0, job.output
        return here

    return launch


@pytest.mark.parametrize(("ranks", "schedule"), [(n, name) for n in (1, 2, 3) for name in SCHEDULES if name in RUNS[n]])
def test_samples_and_weights_do_not_depend_on_ranks_or_schedule(launch, folder, ranks, schedule):
    other = "update-update-4096" if (ranks, schedule) != (1, "update-update-4096") else "block-update-1"
    tiny.Run(launch(ranks) / schedule).assert_same(tiny.Run(launch(1) / other), folder)


@pytest.mark.parametrize(("ranks", "count"), [(2, 2), (3, 3), ("2 nodes", 4)])
def test_no_thread_of_gloo_is_left_to_abort_the_exit(launch, ranks, count):
    for rank in range(count):
        assert "gloo" not in (launch(ranks) / f"threads-{rank}").read_text()


def test_more_ranks_than_episodes_or_held_out_rows(launch, folder):
    tiny.Run(launch(3) / "few").assert_same(tiny.Run(launch(1) / "few"), folder)


def test_automatic_extra_groups_do_not_depend_on_the_ranks(launch, folder):
    run = tiny.Run(launch(3) / "auto")
    assert [line["staleness"] for line in run.steps] == [0, 1, 2, 0]
    run.assert_same(tiny.Run(launch(1) / "auto"), folder)


def test_a_prompt_on_two_ranks_has_different_completions(launch):
    first, second = tiny.Run(launch(2) / "few").samples[:2]
    assert first["prompt_ids"] == second["prompt_ids"]
    assert first["completion_ids"] != second["completion_ids"]


def test_very_different_lengths_give_the_gradient_of_one_batch(launch, folder):
    run = tiny.Run(launch(3) / "skewed")
    assert {len(sample["completion_ids"]) for sample in run.samples} == {1, 20}
    assert tiny.error(run.change_from(folder), plain.replay(run, folder).change) < 1e-3


def test_all_ranks_skip_an_update_that_is_not_finite_on_one(launch, folder):
    run = tiny.Run(launch(3) / "nan")
    assert (run.steps[0]["skipped_updates"], run.steps[0]["grad_norm"]) == (1, None)
    assert not run.change_from(folder).any()


def test_a_loss_that_fails_on_one_rank_stops_all_after_a_save(launch):
    [error] = {(launch(3) / f"wrong-loss-error-{rank}").read_text() for rank in range(3)}
    assert error.startswith("On rank 2: loss.surrogate = ") and error.endswith("ValueError: step 2")
    assert [path.name for path in (launch(3) / "wrong-loss/checkpoints").iterdir()] == ["step-000001"]


def test_all_ranks_lower_the_loss_scale_when_one_overflows(launch, folder):
    run = tiny.Run(launch(3) / "fp16")
    assert [(line["loss_scale"], line["skipped_updates"]) for line in run.steps] == [(2**8, 0)] * 2
    run.assert_follows(plain.replay(run, folder), folder, "cuda")  # to 16 bits


@pytest.mark.parametrize("ranks", [3, "2 nodes"])
def test_shards_are_rounded_as_the_whole_weights_are(launch, train, recipe, tmp_path, ranks):
    run = tiny.Run(launch(ranks) / "bf16")
    main(["export", str(run.path), "--output", str(tmp_path / "masters"), "--dtype", "float32"])
    for name, master in tiny.weights_of(tmp_path / "masters").items():
        assert torch.equal(tiny.weights_of(run.path / "model")[name], tiny.dithered(master, name, torch.bfloat16))
    recipe.write_text((run.path / "config.toml").read_text())
    [start] = train("--model.path", run.path / "model", "--run.steps", 0).metrics
    assert run.steps[-1]["eval_loss"] == pytest.approx(start["eval_loss"], abs=1e-5)  # it gathered those very weights


def test_ranks_with_different_memory_take_the_plan_of_the_least(launch):
    [plan] = {(launch(3) / f"plan-{rank}").read_text() for rank in range(3)}
    assert plan != (launch(3) / "plan-with-plenty").read_text()
    assert len(tiny.Run(launch(3) / "uneven").steps) == 1


def test_8_bit_state_from_three_ranks_resumes_on_one(launch, folder, train, recipe):
    recipe.write_text((launch(3) / "8bit/config.toml").read_text())
    shutil.copytree(launch(3) / "8bit", recipe.parent / "run")
    flags = "--run.steps", 3, "--run.eval-every", 2
    train(*flags).assert_same(train(*flags, name="unbroken"), folder)


def test_each_row_of_a_large_data_set_is_tokenised_on_one_rank(launch):
    by_rank = [json.loads((launch(3) / f"tokenised-{rank}").read_text())[1:] for rank in range(3)]
    places = [place for own in by_rank for place in own]
    assert all(by_rank) and len(places) == len(set(places))


def test_each_rank_reads_only_its_shard(launch, folder):
    counts = [int((launch(3) / f"read-{rank}").read_text()) for rank in range(3)]
    assert sum(counts) == sum(weight.numel() for weight in tiny.weights_of(folder).values())
    assert max(counts) < 0.36 * sum(counts)


@pytest.mark.parametrize(
    ("name", "message"),
    [("unlike", "run.seed: 0 and 1"), ("wrong", "On rank 1: The reward function"), ("unshared", "does not see")],
)
def test_a_mistake_on_one_rank_stops_all_with_one_message(launch, name, message):
    [said] = {(launch(3) / f"{name}-error-{rank}").read_text() for rank in range(3)}
    assert message in said


@pytest.mark.parametrize("name", AUDITED)
@pytest.mark.parametrize(("ranks", "count"), [(1, 1), (3, 3), ("2 nodes", 4)])
def test_every_rank_issues_what_the_schedule_says(launch, ranks, count, name):
    audit.assert_as_scheduled(tiny.Run(launch(ranks) / name), count, FAMILY["dapo"][1].split())


@pytest.mark.parametrize(("ranks", "count", "name"), [*((3, 3, name) for name in FAMILY), ("2 nodes", 4, "ppo")])
def test_the_other_algorithms_equal_one_rank_and_keep_to_the_schedule(launch, folder, ranks, count, name):
    several, one = (tiny.Run(launch(each) / name) for each in (ranks, 1))
    several.assert_same(one, folder)
    if name == "ppo":
        assert tiny.error(several.critic_change_from(folder), one.critic_change_from(folder)) < 1e-3
    audit.assert_as_scheduled(several, count, FAMILY[name][1].split())
    audit.assert_as_scheduled(one, 1, FAMILY[name][1].split())


def test_with_lora_on_the_samplers_base_only_adapters_cross_between_ranks(launch, folder):
    visits = json.loads((launch(3) / "lora-ppo/issued-0.json").read_text())
    sizes = [size for _, _, issued, *_ in visits for _, size in issued if size]
    smallest_layer = sum(x.nbytes for name, x in tiny.weights_of(folder).items() if name.startswith("model.layers.0."))
    assert sizes and max(sizes) < smallest_layer / 10


@pytest.mark.parametrize("name", ["ppo", "sft", "reward_model", "levers", "lora-int8"])
def test_a_checkpoint_of_three_ranks_resumes_on_one(launch, folder, train, recipe, name):
    recipe.write_text((launch(3) / name / "config.toml").read_text())
    shutil.copytree(launch(3) / name, recipe.parent / "run")
    flags = "--run.steps", 3, "--run.eval-every", 2
    train(*flags).assert_same(train(*flags, name="unbroken"), folder)


@pytest.mark.parametrize("name", [*HYBRID, "few"])
def test_two_nodes_of_two_ranks_equal_one_rank(launch, folder, name):
    run = tiny.Run(launch("2 nodes") / name)
    run.assert_same(tiny.Run(launch(1) / name), folder)
    assert ("all-reduce" in (run.path / "schedule.txt").read_text()) == (name in HYBRID)


def test_a_hybrid_checkpoint_resumes_on_one_rank(launch, folder, train, recipe):
    run = tiny.Run(launch("2 nodes") / "block-update")
    recipe.write_text((run.path / "config.toml").read_text())
    shutil.copytree(run.path, recipe.parent / "run")
    flags = "--run.steps", 3, "--run.eval-every", 2
    train(*flags).assert_same(train(*flags, name="unbroken"), folder)


@pytest.mark.parametrize(("name", "groups", "staleness"), [("carried", 20, 2), ("carried-few", 6, 4)])
def test_carried_rollouts_on_three_ranks_train_on_every_prompt_once(launch, folder, name, groups, staleness):
    run = tiny.Run(launch(3) / name)
    assert sorted(sample["group"] for sample in run.samples) == sorted([*range(groups)] * 3)
    assert {line["max_staleness"] for line in run.steps} <= set(range(staleness + 1))
    run.assert_follows(plain.replay(run, folder), folder)
    if name == "carried":
        assert any(line["staleness"] for line in run.steps)
        audit.assert_as_scheduled(run, 3, FAMILY["dapo"][1].split())


def test_work_that_three_ranks_carried_is_finished_by_one(launch, train, recipe):
    recipe.write_text((launch(3) / "carried/config.toml").read_text())
    path = shutil.copytree(launch(3) / "carried", recipe.parent / "run")
    for later in ("model", "checkpoints/step-000005"):
        shutil.rmtree(path / later)
    carried = tiny.partial_rollouts(path / "checkpoints/step-000004")
    last = [sample for sample in train().samples if sample["step"] == 5]
    assert any(episode["logprobs"] for episode in carried)
    for episode, sample in zip(carried, last, strict=True):
        assert sample["logprobs"][: len(episode["logprobs"])] == episode["logprobs"]
