"""1 rank = 2 ranks = 3 ranks, in real processes over gloo."""

import functools
import itertools
import json

import pytest

from tests import plain_grpo, tiny

pytestmark = pytest.mark.xdist_group("ranks")  # these share their launches

COMMON = "--loss.kl-coef 0.1 --reward.functions {here}/reward.py:by_row"
SCHEDULES = {
    f"{gather}-{reduce}-{tokens}": f"{COMMON} --system.gather {gather} --system.reduce {reduce} "
    f"--system.micro-batch-tokens {tokens} --system.activation-checkpointing {blocks}"
    for gather, reduce, (tokens, blocks) in itertools.product(
        ["update", "block"], ["update", "micro_batch"], [(1, 0), (50, "all"), (4096, 1)]
    )
}
OTHERS = {
    "few": ("--rollout.prompts-per-step 1 --rollout.group-size 2 --system.gather block", None),
    "skewed": ("--system.gather block --system.reduce micro_batch --system.micro-batch-tokens 30", "skewed_lengths"),
    "nan": ("--run.steps 1", "nan_on_the_last_rank_once"),
    "reads": ("--run.steps 0", "count_reads"),
    "unlike": ("--run.seed {rank}", None),
    "wrong": ("--reward.functions {here}/wrong.py:f", None),
}
WRONG_ON_RANK_1 = """
import os
def f(completions):
    return [] if os.environ["ROLE_RANK"] == "1" else [0] * len(completions)
"""


@pytest.fixture(scope="module")
def launch(tmp_path_factory, folder):
    """Gives the folder that holds every run above, on so many ranks."""

    @functools.cache
    def launch(ranks):
        here = tmp_path_factory.mktemp(f"ranks-{ranks}")
        recipe = tiny.write_recipe(here, folder)
        (here / "wrong.py").write_text(WRONG_ON_RANK_1)
        runs = [
            ([str(recipe), "--run.dir", str(here / name), *flags.replace("{here}", str(here)).split()], patch)
            for name, (flags, patch) in ({name: (flags, None) for name, flags in SCHEDULES.items()} | OTHERS).items()
        ]
        (here / "runs.json").write_text(json.dumps(runs))
        result = tiny.torchrun(ranks, "-m", "tests.engine.runs", here / "runs.json")
        assert result.returncode == 0, result.stderr
        return here

    return launch


def assert_same(run, expected, folder):
    exact = "step", "prompt_ids", "completion_ids", "reward", "advantage", "finish"
    assert [[sample[key] for key in exact] for sample in run.samples] == [
        [sample[key] for key in exact] for sample in expected.samples
    ]
    for line, other in zip(run.metrics, expected.metrics, strict=True):
        names = [name for name in other if not name.endswith("seconds")]
        assert [line[name] for name in names] == pytest.approx([other[name] for name in names], rel=1e-4, abs=1e-5)
    assert tiny.error(run.change_from(folder), expected.change_from(folder)) < 1e-3


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_samples_and_weights_do_not_depend_on_ranks_or_schedule(launch, folder, ranks, schedule):
    other = "update-update-4096" if (ranks, schedule) != (1, "update-update-4096") else "block-update-1"
    assert_same(tiny.Run(launch(ranks) / schedule), tiny.Run(launch(1) / other), folder)


def test_more_ranks_than_episodes_or_held_out_rows(launch, folder):
    assert_same(tiny.Run(launch(3) / "few"), tiny.Run(launch(1) / "few"), folder)


def test_a_prompt_on_two_ranks_has_different_completions(launch):
    first, second = tiny.Run(launch(2) / "few").samples[:2]
    assert first["prompt_ids"] == second["prompt_ids"]
    assert first["completion_ids"] != second["completion_ids"]


def test_very_different_lengths_give_the_gradient_of_one_batch(launch, folder):
    run = tiny.Run(launch(3) / "skewed")
    assert {len(sample["completion_ids"]) for sample in run.samples} == {1, 20}
    assert tiny.error(run.change_from(folder), plain_grpo.replay(run, folder)[2]) < 1e-3


def test_all_ranks_skip_an_update_that_is_not_finite_on_one(launch, folder):
    run = tiny.Run(launch(3) / "nan")
    assert (run.steps[0]["skipped_updates"], run.steps[0]["grad_norm"]) == (1, None)
    assert not run.change_from(folder).any()


def test_each_rank_reads_only_its_shard(launch, folder):
    counts = [int((launch(3) / f"read-{rank}").read_text()) for rank in range(3)]
    assert sum(counts) == sum(weight.numel() for weight in tiny.weights_of(folder).values())
    assert max(counts) < 0.36 * sum(counts)


@pytest.mark.parametrize(
    ("name", "message"), [("unlike", "run.seed: 0 and 1"), ("wrong", "On rank 1: The reward function")]
)
def test_a_mistake_on_one_rank_stops_all_with_one_message(launch, name, message):
    [said] = {(launch(3) / f"{name}-error-{rank}").read_text() for rank in range(3)}
    assert message in said
