"""Carried rollouts change when a group is trained on, and nothing else about it."""

import random
import shutil
from collections import Counter

import pytest

from minirl.config import RolloutConfig
from minirl.episode import Episode, Episodes
from minirl.rollout.partial import InFlight
from minirl.sampler.scheduler import Scheduler
from minirl.watchdog.progress import progress
from tests import plain, tiny

CARRY = "--rollout.extra-groups 6 --rollout.max-staleness 2 --run.steps 6 --rollout.max-new-tokens 40"
BOTH_FORMS = """
def each(completion, completion_ids): return len(completion_ids) / 64
def whole(completion_ids): return [sum(map(len, completion_ids)) + ids[0] for ids in completion_ids]
"""


def test_with_unchanged_weights_the_episodes_are_those_of_a_plain_run(train, tmp_path):
    (tmp_path / "both.py").write_text(BOTH_FORMS)
    judge = tiny.write_reward_model(tmp_path / "judge")
    flags = [*CARRY.split(), "--optim.lr", 0, "--reward.model", judge, "--reward.functions"]
    flags += [f"{tmp_path}/both.py:{name}" for name in ("each", "whole")]
    carried, usual = train(*flags), train(*flags, "--rollout.extra-groups", 0, name="usual")

    assert [sample["group"] for sample in carried.samples] != [sample["group"] for sample in usual.samples]
    assert Counter(sample["step"] for sample in carried.samples) == Counter(sample["step"] for sample in usual.samples)
    for ours, expected in zip(sorted(carried.samples, key=lambda sample: sample["group"]), usual.samples, strict=True):
        for name in ("prompt_ids", "completion_ids", "logprobs", "reward", "advantage"):
            assert ours[name] == pytest.approx(expected[name], abs=1e-4)
    assert {line["max_staleness"] for line in usual.steps} == {0}


@pytest.mark.parametrize("flags", ["--loss.kl-coef 0.1", "--algorithm ppo --optim.mini-batches 2"])
def test_updates_equal_the_plain_loop_with_its_correction(train, folder, flags):
    run = train(*CARRY.split(), *flags.split())
    run.assert_follows(plain.replay(run, folder), folder)
    assert max(line["logprob_gap"] for line in run.steps) > 0.01  # so the correction had work to do


def test_on_either_device_the_logged_staleness_is_the_true_one(train, device, monkeypatch):
    sampled_in, extend = {}, Scheduler._extend

    def noting(self, episode, *results):
        extend(self, episode, *results)
        steps = sampled_in.setdefault(episode.group, {}).setdefault(episode.seed, [])
        steps += [progress.step] * (episode.length - len(steps))

    monkeypatch.setattr(Scheduler, "_extend", noting)
    run = train(*CARRY.split(), "--data.eval", device=device)
    for line in run.steps:
        groups = {sample["group"] for sample in run.samples if sample["step"] == line["step"]}
        ages = [line["step"] - step for group in groups for steps in sampled_in[group].values() for step in steps]
        assert (line["staleness"], line["max_staleness"]) == (pytest.approx(sum(ages) / len(ages)), max(ages))
    assert max(line["max_staleness"] for line in run.steps) == 2


@pytest.mark.parametrize("seed", range(40))
def test_however_groups_finish_no_group_waits_for_longer_than_the_bound(seed):
    generator = random.Random(seed)
    ranks, wanted, bound = generator.randint(1, 5), generator.randint(1, 7), generator.randint(1, 4)
    extra = generator.randint(1, wanted * bound)
    config = RolloutConfig(prompts_per_step=wanted, extra_groups=extra, max_staleness=bound)
    carried, drawn_in = Episodes.of(), []
    for step in range(20):
        flight = InFlight.of(carried, len(drawn_in), config, steps_left=99)
        drawn_in += [step] * len(flight.new_groups)
        episodes = [*carried, *(Episode(group, 0, []) for group in flight.new_groups for _ in range(2))]
        assert len(episodes) == 2 * (wanted + extra)
        for quota in (flight.quota(rank, ranks) for rank in range(ranks)):
            order = [episode for episode in episodes if episode.group in quota.groups]
            is_met = quota.watch(order)
            order.sort(key=lambda episode: episode.group + 20 * generator.random())
            while not is_met():
                order.pop().finish = "stop"  # the oldest tend to finish last
        finished, carried = flight.split(Episodes.of(episodes), carried, ranks)
        assert len(set(finished.groups)) == wanted and all(info.finish for info in finished.infos)
        assert all(step - drawn_in[group] < bound for group in carried.groups)


AUTO = f"{CARRY} --rollout.extra-groups auto --run.steps 5 --data.eval"


def test_auto_samples_the_groups_of_several_steps_to_their_end_however_narrow_the_batch(train, folder):
    run = train(*AUTO.split(), "--system.decode-batch", 6)
    assert [line["prompts_drawn"] for line in run.steps] == [12, 12, 12, 20, 20]
    assert [line["staleness"] for line in run.steps] == [line["max_staleness"] for line in run.steps] == [0, 1, 2, 0, 1]
    assert [sample["group"] for sample in run.samples[::3]] == list(range(20))  # none is chosen by its length
    run.assert_follows(plain.replay(run, folder), folder)
    run.assert_same(train(*AUTO.split(), "--system.decode-batch", 36, name="wide"), folder)


def test_with_auto_a_group_goes_to_the_sampler_only_when_it_is_drawn_and_when_it_is_trained_on(train, monkeypatch):
    queues, generate = [], Scheduler.generate

    def noting(self, episodes, *arguments):
        queues.append(sorted({episode.group for episode in episodes}))
        return generate(self, episodes, *arguments)

    monkeypatch.setattr(Scheduler, "generate", noting)
    train(*AUTO.split(), "--rollout.max-new-tokens", 4)
    assert queues == [list(range(*ends)) for ends in [(0, 12), (4, 8), (8, 12), (12, 20), (16, 20)]]


def test_more_extra_groups_than_the_bound_allows_are_refused(train, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        train(*CARRY.split(), "--rollout.extra-groups", 9)
    assert "rollout.extra_groups is 9, but must be at most" in capsys.readouterr().err


JUDGE = """
import os
def each(completion): return 1 / (not os.path.exists(__file__ + ".down"))
def whole(completions): return [10 * each("")] * len(completions)
"""


def test_a_run_goes_on_whole_once_a_reward_is_back_from_an_outage(train, tmp_path, monkeypatch):
    (tmp_path / "judge.py").write_text(JUDGE)
    down, generate = tmp_path / "judge.py.down", Scheduler.generate
    flags = f"{CARRY} --run.steps 10 --rollout.extra-groups 8 --rollout.max-new-tokens 200".split()
    flags += ["--data.eval", "--reward.functions", *(f"{tmp_path}/judge.py:{name}" for name in ("each", "whole"))]

    def failing_from_step_5(self, *arguments):
        if progress.step == 5:
            down.touch()
        return generate(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"^1$"):
        patch.setattr(Scheduler, "generate", failing_from_step_5)
        train(*flags)
    done = len(tiny.Run(tmp_path / "run").steps)
    assert "ZeroDivisionError" in str(tiny.partial_rollouts(max(tmp_path.glob("run/checkpoints/*"))))
    down.unlink()
    assert {sample["reward"] for sample in train(*flags).samples if sample["step"] > done} == {11}


SANDBOX = """
import os
class Sandbox:
    resets = 0
    def reset(self, seed):
        Sandbox.resets += 1
        if os.path.exists(__file__ + ".down") and Sandbox.resets > {healthy}: raise ConnectionError
    def step(self, completion): return None
    def get_reward(self): return 1
"""


@pytest.mark.parametrize(
    ("extra", "healthy", "failures", "staleness"),
    [
        ("auto", 12, [0, 0, 0], [0, 0, 0]),  # each step starts its own groups again
        (8, 12, [0, 0, 0], [0, 0, 1]),  # step 2 starts those of both
        ("auto", 27, [0, 0, 9], [0, 1, 2]),
        (8, 27, [0, 0, 9], [0, 1, 2]),
    ],
)
def test_groups_start_again_if_the_environment_failed_on_a_whole_steps(
    train, tmp_path, extra, healthy, failures, staleness
):
    (tmp_path / "sandbox.py").write_text(SANDBOX.format(healthy=healthy))
    (down := tmp_path / "sandbox.py.down").touch()
    flags = f"{AUTO} --run.steps 3 --rollout.max-new-tokens 4 --environment.workers 1".split()
    flags += ["--environment.factory", f"{tmp_path}/sandbox.py:Sandbox", "--rollout.extra-groups", extra]
    if not any(failures):
        with pytest.raises(SystemExit, match=r"^1$"):
            train(*flags)
        assert len(tiny.Run(tmp_path / "run").steps) == 1
        down.unlink()
    run = train(*flags)
    assert [line["reward_failures"] for line in run.steps] == failures
    assert [line["max_staleness"] for line in run.steps] == staleness
    assert [sample["group"] for sample in run.samples[::3]] == list(range(12))


def test_groups_that_fewer_steps_leave_over_are_named(train, tmp_path, capsys):
    run = train(*CARRY.split(), "--run.save-every", 1, "--run.keep-checkpoints", 9)
    assert "untrained" not in capsys.readouterr().out
    for later in [run.path / "model", *sorted(run.path.glob("checkpoints/*"))[2:]]:
        shutil.rmtree(later)
    train(*CARRY.split(), "--run.steps", 3)
    assert "left 2 groups untrained" in capsys.readouterr().out


def test_groups_are_sampled_oldest_first(train, monkeypatch):
    queues, generate = [], Scheduler.generate

    def noting(self, episodes, *arguments):
        queues.append([episode.group for episode in episodes])
        return generate(self, episodes, *arguments)

    monkeypatch.setattr(Scheduler, "generate", noting)
    train("--rollout.extra-groups", 3, "--rollout.max-new-tokens", 4, "--run.steps", 10, "--data.eval")
    assert len(queues) == 10 and all(queue == sorted(queue) for queue in queues)
