"""The user's own advantages and losses, in whole runs on one rank. `engine/test_ranks.py` has several."""

import itertools
import statistics
import textwrap

import pytest
import torch

from minirl.objectives.losses import PolicyLoss
from tests import tiny

pytestmark = pytest.mark.usefixtures("short_completions")


@pytest.fixture
def own(tmp_path):
    """Gives the flags for a setting, from a function in own.py or from the source of a function `f`."""

    def flags(setting, name="f", source=None):
        file = tmp_path / ("mine.py" if source else "own.py")
        if source:
            file.write_text("import torch\nfrom minirl.watchdog.progress import progress\n" + textwrap.dedent(source))
        return f"--loss.{setting}", f"{file}:{name}"

    return flags


def test_a_users_copy_of_grpo_equals_the_built_in_one(train, own, folder, device):
    flags = "--optim.ppo-epochs", 2, "--optim.lr", 1e-2, "--loss.kl-coef", 0.1
    theirs = train(*flags, *own("advantage", "grpo_advantage"), *own("surrogate", "grpo_loss"), device=device)
    ours = train(*flags, name="built-in", device=device)
    assert ours.steps[0]["clip_fraction"] > 0
    if device.type == "cpu":
        theirs.assert_same(ours, folder)
    assert theirs.steps[0]["grad_norm"] == pytest.approx(ours.steps[0]["grad_norm"], rel=3e-2)


def test_the_built_in_functions_can_be_named_as_a_users_are(train, folder):
    flags = ["--loss.kl-coef", "0.1", "--loss.kl-in", "reward", "--algorithm", "gspo", "--run.steps", "2"]
    names = ["--loss.advantage", "minirl:z_score", "--loss.surrogate", "minirl.objectives.losses:sequence_clip"]
    train(*flags, *names).assert_same(train(*flags, name="built-in"), folder)


def test_a_pass_at_k_advantage_is_what_is_trained_on(train, own):
    run = train(*own("advantage", "pass_at_2"), "--rollout.group-size", 4, "--run.steps", 1)
    for _, samples in itertools.groupby(run.samples, lambda sample: sample["group"]):
        group = list(samples)
        pairs = list(itertools.combinations(group, 2))
        passes = [max(a["reward"], b["reward"]) > 0.5 for a, b in pairs]
        for sample in group:
            with_it = [passed for pair, passed in zip(pairs, passes, strict=True) if any(x is sample for x in pair)]
            assert sample["advantage"] == pytest.approx(statistics.mean(with_it) - statistics.mean(passes), abs=1e-6)
    assert any(sample["advantage"] for sample in run.samples)


def test_only_the_top_fifth_of_tokens_by_entropy_have_a_gradient(train, own, monkeypatch):
    seen, call = [], PolicyLoss.__call__

    def watching(self, batch, outputs):
        entropies = batch.take(self.sequences.entropies)
        outputs[0].register_hook(lambda gradient: seen.append(torch.stack([entropies, gradient])))
        return call(self, batch, outputs)

    monkeypatch.setattr(PolicyLoss, "__call__", watching)
    flags = *own("advantage", "top_fifth_by_entropy"), *own("surrogate", "reporting")
    run = train(*flags, "--run.steps", 1, "--rollout.max-new-tokens", 20)
    entropies, gradient = torch.cat(seen, dim=1)
    assert len(entropies) == run.steps[0]["completion_tokens"]
    assert entropies[gradient != 0].min() > entropies.quantile(0.8)
    assert (gradient != 0).float().mean() == pytest.approx(0.2, abs=0.02)
    assert (run.steps[0]["loss/entropy"], run.steps[0]["loss/one"]) == pytest.approx((run.steps[0]["entropy"], 1))


def test_groups_with_equal_rewards_reach_a_users_loss(train, own, tmp_path):
    (tmp_path / "flat.py").write_text("def f(completion):\n    return 1\n")
    loss = own("surrogate", source="def f(logprobs):\n    return -logprobs, {'logprob': logprobs}\n")
    run = train(*loss, "--reward.functions", f"{tmp_path}/flat.py:f", "--run.steps", 1)
    expected = statistics.fmean(logprob for sample in run.samples for logprob in sample["logprobs"])
    assert (run.steps[0]["loss"], run.steps[0]["loss/logprob"]) == pytest.approx((-expected, expected), rel=1e-4)


@pytest.mark.parametrize(
    ("setting", "fault", "cause"),
    [
        ("advantage", "1 / 0", 'mine.py", line 5, in f'),
        ("advantage", "exit(0)", "SystemExit"),
        ("advantage", "None", "an entry for each of 3 episodes in a group, not None"),
        ("advantage", "rewards[1:]", "not a tensor of shape [2]"),
        ("advantage", "[torch.ones(99)] * 3", "sampled tokens, not a tensor of shape [99]"),
        ("advantage", "['a', 'b', 'c']", "sampled tokens, not 'a'"),
        ("advantage", "rewards * torch.nan", "NaN or infinity for a group with the rewards ["),
        ("surrogate", "logprobs.wrong", "AttributeError"),
        ("surrogate", "logprobs.mean()", "tokens on cpu, not a tensor of shape []"),
        ("surrogate", "logprobs.log()", "a loss that is NaN"),
        ("surrogate", "(logprobs - logprobs.detach()).sqrt()", "a gradient that is NaN"),
        ("surrogate", "logprobs.exp().mul_(2)", "modified by an inplace operation"),
        ("surrogate", "(logprobs, {'x': 'text'})", "metrics as a dict of numbers"),
    ],
)
def test_a_fault_stops_the_run_with_its_name_after_a_save(train, own, tmp_path, capsys, setting, fault, cause):
    name = {"advantage": "rewards", "surrogate": "logprobs"}[setting]
    flags = own(
        setting, source=f"def f({name}):\n    if progress.step == 2:\n        return {fault}\n    return -{name}"
    )
    with pytest.raises(SystemExit):
        train(*flags, "--data.eval")
    error = capsys.readouterr().err
    assert f"loss.{setting} = {flags[1]}" in error and cause in error and "user_objectives" not in error
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000001"]
    if fault in ("None", "logprobs.wrong"):  # once it is mended, the run goes on in the same process
        assert len(train(*own(setting, source=f"def f({name}):\n    return -{name}"), "--data.eval").steps) == 3
        assert "changed the code of the loss" in capsys.readouterr().out


def test_a_fault_after_the_steps_first_update_saves_nothing(train, own, tmp_path):
    source = "calls = []\ndef f(logprobs):\n    calls.append(1)\n    assert len(calls) < 4\n    return -logprobs"
    with pytest.raises(SystemExit):
        train(*own("surrogate", source=source), "--optim.ppo-epochs", 2, "--data.eval")
    assert len(tiny.Run(tmp_path / "run").steps) == 1 and not list(tmp_path.glob("run/checkpoints/*"))


@pytest.mark.parametrize(
    ("setting", "source", "cause"),
    [
        ("advantage", "def f(reward): ...", "needs `reward`, which it cannot be given. Did you mean rewards?"),
        ("surrogate", "def f(logprobs, /): ...", "by keyword"),
        ("surrogate", "def g(logprobs): ...", "has no function f"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_at_the_start(train, own, tmp_path, capsys, setting, source, cause):
    with pytest.raises(SystemExit):
        train(*own(setting, source=source))
    assert cause in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_loss_that_names_the_reference_is_told_how_to_get_one(train, own, folder, capsys):
    flags = own(
        "surrogate", source="def f(logprobs, ref_logprobs):\n    return -logprobs, {'d': logprobs - ref_logprobs}"
    )
    flags += "--rollout.max-new-tokens", 20
    with pytest.raises(SystemExit):
        train(*flags)
    assert "Give --model.reference" in capsys.readouterr().err
    first, second, _ = (step["loss/d"] for step in train(*flags, "--model.reference", folder).steps)
    assert abs(first) < 1e-5 and second > 1e-3


def test_a_loss_with_no_gradient_is_named(train, own, capsys):
    train(*own("surrogate", source="def f(logprobs):\n    return logprobs.detach()"), "--run.steps", 1)
    assert "mine.py:f have a gradient for `logprobs`?" in capsys.readouterr().out
