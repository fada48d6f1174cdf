"""A branch goes on from another run's checkpoint as that run would have, but for the settings that it changes."""

import json
import math
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import minirl
from minirl import recipe as recipes
from minirl.checkpoint.checkpoints import Checkpoints
from minirl.checkpoint.files import CheckpointFolder, Manifest
from minirl.checkpoint.lease import lease
from minirl.checkpoint.stored_settings import with_stored
from minirl.checkpoint.tensor_files import names_in, read_into
from minirl.cli import main
from minirl.engine import adam
from minirl.engine.optimizer import Optimizer
from minirl.model.checkpoint_tensors import saved_tensors
from tests import jobs, tiny

KEY = "sk-made-up-7361"
COMMON = "--run.steps 4 --run.save-every 2 --run.eval-every 2 --rollout.max-new-tokens 8 --run.keep-checkpoints 9"
FIRST_RUNS = {
    "grpo": f"--optim.schedule linear --reward.arguments key={KEY} --run.hub-private false",
    "ppo": "--algorithm ppo --loss.kl-coef 0.05 --loss.kl-target 0.01 --loss.kl-horizon 12 --optim.state 8bit "
    "--optim.mini-batches 2",
    "partial": "--rollout.extra-groups 3 --rollout.max-new-tokens 20 --system.kv-pool-tokens 4000 --loss.kl-coef 0.1",
    "sft": tiny.supervised("sft", "."),
}


def contents(folder):
    return {path: (path.stat().st_mode, path.stat().st_mtime_ns) for path in [folder, *folder.rglob("*")]}


@pytest.fixture(scope="module")
def home(tmp_path_factory, folder):
    path = tmp_path_factory.mktemp("first").resolve()
    tiny.write_recipe(path, folder)
    return path


@pytest.fixture
def first(home, monkeypatch):
    """Gives the checkpoint of step 2 of a finished run. No test may change that run's folder."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    seen = {}

    def first(name):
        if not (home / name).exists():
            with monkeypatch.context() as patch:
                patch.chdir(home)
                main(shlex.split(f"train tiny.toml --run.dir {name} {COMMON} {FIRST_RUNS[name]}"))
        seen.setdefault(name, contents(home / name))
        return home / name / "checkpoints/step-000002"

    yield first
    assert {name: contents(home / name) for name in seen} == seen


@pytest.fixture
def branch(tmp_path, monkeypatch, capsys):
    """Trains from a checkpoint with no recipe. The run's `said` is what it printed."""
    monkeypatch.chdir(tmp_path)

    def branch(checkpoint, flags="", name="branch"):
        capsys.readouterr()
        main(shlex.split(f"train --run.resume-from {checkpoint} --run.dir {name} {flags}"))
        run = tiny.Run(tmp_path / name)
        run.said, run.steps = capsys.readouterr().out, [line for line in run.metrics if "seconds" in line]
        return run

    return branch


@pytest.fixture
def refusal(branch, capsys):
    def refusal(*arguments, **options):
        with pytest.raises(SystemExit, match=r"^1$"):
            branch(*arguments, **options)
        return capsys.readouterr().err

    return refusal


def assert_equals_unbroken(run, checkpoint, folder, exactly=True):
    """The branch's log opens with its own evaluation of step 2, which has to equal the first run's too."""
    unbroken = tiny.Run(checkpoint.parent.parent)
    at_branch = {name: x for name, x in unbroken.metrics[2].items() if name.startswith(("eval_", "step"))}
    unbroken.metrics = [at_branch, *unbroken.metrics[3:]]
    unbroken.samples = [sample for sample in unbroken.samples if sample["step"] > 2]
    run.assert_same(unbroken, folder, exactly)


def tensors(checkpoint, prefix):
    """As torch reads them."""
    saved = saved_tensors(checkpoint, prefix)
    found = {x.name: torch.empty(x.get_shape(), dtype=getattr(torch, x.get_dtype()[6:])) for x in saved.values()}
    read_into(found, checkpoint)
    return {name.removeprefix(prefix): tensor for name, tensor in found.items()}


@pytest.mark.parametrize("name", FIRST_RUNS)
def test_with_no_setting_changed_it_equals_the_unbroken_run_to_the_bit(first, branch, folder, name):
    checkpoint = first(name)
    assert bool(name == "partial" and tiny.partial_rollouts(checkpoint)) == (name == "partial")
    # Repeating the first run's weight does not undo its adaptation.
    run = branch(checkpoint, "--loss.kl-coef 0.05 --loss.kl-target 0.01" * (name == "ppo"))
    assert_equals_unbroken(run, checkpoint, folder)
    assert f"branching at step 2 from {checkpoint}" in run.said and "\nchanged" not in run.said


def test_with_longer_completions_and_a_lower_rate_it_draws_the_next_prompts(first, branch):
    checkpoint = first("grpo")
    run = branch(checkpoint, "--rollout.max-new-tokens 16 --optim.lr 1e-4 --run.steps 5")
    unbroken = tiny.Run(checkpoint.parent.parent)
    expected = [(x["step"], x["group"], x["prompt"]) for x in unbroken.samples if x["step"] > 2]
    assert [(x["step"], x["group"], x["prompt"]) for x in run.samples if x["step"] < 5] == expected
    assert run.steps[0]["completion_length"] > 8
    assert [line["lr"] for line in run.steps] == pytest.approx([1e-4 * (1 - done / 5) for done in (2, 3, 4)])
    assert "changed rollout.max_new_tokens: 8 -> 16\n" in run.said and 'kept    optim.schedule = "linear"' in run.said
    assert KEY not in run.said


def test_the_three_lengths_in_the_docs_follow_one_another(first, home, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (tiny.ROOT / "docs/checkpoints.md").read_text()
    stages = re.findall(r"```toml\n# (\d+k\.toml)\n(.*?)```", page, re.DOTALL)
    shrunk = f"--model.path {folder} --data.train {home}/train.jsonl --reward.functions {home}/reward.py:even"
    shrunk += " --rollout.prompts-per-step 2 --rollout.group-size 2 --reward.workers 1"
    for step, (name, text) in enumerate(stages, 1):
        steps = {"1000": "1", "1500": "2", "1750": "3", "001000": "000001", "001500": "000002"}
        text = re.sub(r"\d{4,}", lambda x, steps=steps: steps.get(x[0]) or str(int(x[0]) // 4096), text)
        Path(name).write_text(text)
        main(["train", name, *shrunk.split() * (step == 1)])
        [line] = tiny.Run(Path("runs", name).with_suffix("")).steps
        assert (line["step"], line["prompts_drawn"]) == (step, 2 * step)
        assert 2 * (step - 1) < line["completion_length"] <= 2 * step
    assert len(stages) == 3


def test_three_ranks_go_on_from_one_and_their_checkpoint_is_a_model(first, branch, folder, tmp_path):
    checkpoint = first("ppo")
    flags = f"-m minirl train --run.resume-from {checkpoint} --optim.state float32 --run.dir {tmp_path}/three"
    job = jobs.torchrun(3, *flags.split())
    assert job.code == 0, job.output
    tiny.Run(tmp_path / "three").assert_same(branch(checkpoint, "--optim.state float32"), folder)

    # The moments have left their 8 bits, each in its own rows.
    start = tmp_path / "three/checkpoints/step-000002"
    for role in ("policy", "critic"):
        codes = [tensors(checkpoint, f"{role}/{kind}/") for kind in adam.EIGHT_BIT_KINDS]
        moments = [tensors(start, f"{role}/{kind}/") for kind in adam.FLOAT_KINDS]
        for name in codes[0]:
            expected = adam.dequantize(*(part[name] for part in codes))
            torch.testing.assert_close([part[name] for part in moments], expected, rtol=1e-6, atol=0)

    last = tmp_path / "three/checkpoints/step-000004"
    exported = tiny.weights_of(tmp_path / "three/model")
    torch.testing.assert_close(dict(minirl.Model(last, device="cpu").module.state_dict()), exported, rtol=0, atol=0)
    saved = saved_tensors(last)["policy/weight/model.embed_tokens.weight"]
    for rows in (slice(0, 1), slice(15, 17), slice(10, 40), slice(47, 99), slice(16, 16)):  # a shard has 16
        assert torch.equal(saved[rows], exported["model.embed_tokens.weight"][rows])


def test_moments_go_into_8_bits_a_chunk_at_a_time(first, branch, monkeypatch):
    monkeypatch.setattr(adam, "CHUNK_ELEMENTS", 1000)
    checkpoint = first("sft")
    start = branch(checkpoint, "--optim.state 8bit").path / "checkpoints/step-000002"
    codes = [tensors(start, f"policy/{kind}/") for kind in adam.EIGHT_BIT_KINDS]
    moments = [tensors(checkpoint, f"policy/{kind}/") for kind in adam.FLOAT_KINDS]
    assert len(codes[0]) == 16
    for name in codes[0]:
        for ours, theirs in zip(adam.dequantize(*(part[name] for part in codes)), moments, strict=True):
            assert tiny.error(ours, theirs[name]) < 0.02


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("--loss.kl-coef 0.2", 0.2), ("--loss.kl-coef 0.05 --loss.kl-target 0", 0.05), ("--loss.kl-target 0", None)],
)
def test_a_kl_coef_that_it_sets_wins_over_the_adapted_one(first, branch, flags, expected):
    checkpoint = first("ppo")
    adapted = tiny.Run(checkpoint.parent.parent).steps[2]["kl_coef"]
    assert adapted != 0.05
    assert branch(checkpoint, f"{flags} --run.steps 3").steps[0]["kl_coef"] == (expected or adapted)


def test_the_reference_stays_unless_another_is_given(first, branch, refusal, tmp_path):
    checkpoint = first("grpo")
    other = tiny.write_model(tmp_path / "other", spread=0.2)
    added = branch(checkpoint, "--loss.kl-coef 0.1 --run.steps 3", "added")
    assert added.steps[0]["kl"] > 1e-3 and "the reference is the starting model" in added.said
    flags = f"--loss.kl-coef 0.1 --run.steps 3 --model.path {other}"
    assert "give that as --model.reference" in refusal(checkpoint, flags)
    assert "give that as --model.reference" in refusal(first("partial"), f"{flags} --model.reference ''")
    reset = branch(checkpoint, f"{flags} --model.reference {checkpoint}")
    assert abs(reset.steps[0]["kl"]) < 1e-6 and "changed the weights at model.path" in reset.said


def test_another_algorithm_brings_its_settings_and_its_critic(first, branch):
    checkpoint = first("grpo")
    run = branch(checkpoint, "--algorithm ppo --rollout.prompts-per-step 2 --critic.solo-steps 3")
    config = recipes.read(run.path / "config.toml")
    assert (config.loss.kl_in, config.optim.mini_batches, config.optim.schedule) == ("reward", 2, "linear")
    start = run.path / "checkpoints/step-000002"
    critic, policy = tensors(start, "critic/weight/model."), tensors(checkpoint, "policy/weight/model.")
    torch.testing.assert_close(critic, policy, rtol=0, atol=0)
    counters = Manifest.read(run.path / "checkpoints/step-000004").counters
    assert (counters["updates"], counters["critic_updates"]) == (2 + 2, 2 + 2)  # the policy waits in step 3


def test_dpo_after_sft_starts_level_with_the_checkpoint_as_its_reference(first, branch, home):
    checkpoint = first("sft")
    flags = f"{tiny.supervised('reward_model', home)} --algorithm dpo --model.reference {checkpoint} --run.steps 3"
    assert branch(checkpoint, flags).steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_a_critic_is_left_behind_or_replaced(first, branch, tmp_path):
    checkpoint = first("ppo")
    run = branch(checkpoint, "--algorithm grpo --run.steps 3")
    assert "critic is left behind" in run.said and "value_loss" not in run.steps[0]
    assert not any(name.startswith("critic") for name in names_in(run.path / "checkpoints/step-000003"))
    other = tiny.write_reward_model(tmp_path / "other")
    start = branch(checkpoint, f"--critic.path {other} --run.steps 3", "second").path / "checkpoints/step-000002"
    torch.testing.assert_close(tensors(start, "critic/weight/"), tiny.weights_of(other), rtol=0, atol=0)


def test_rl_and_sft_go_on_from_each_other(first, branch, home):
    rows = f"--data.train {home}/train.jsonl --data.eval {home}/eval.jsonl"
    run = branch(first("sft"), f"--algorithm grpo {rows} --run.steps 3", "rl")
    assert [(line["step"], line["prompts_drawn"]) for line in run.steps] == [(3, 4)]
    run = branch(first("partial"), f"{tiny.supervised('sft', home)} --run.steps 3")
    assert "partial rollouts are dropped" in run.said and run.steps[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rollout.max-new-tokens 3", "rollout.max_new_tokens"),
        ("--rollout.extra-groups 0", "rollout.extra_groups"),
        ("--data.instruction w9", "the prompts"),
    ],
)
def test_partial_rollouts_that_no_longer_fit_are_dropped(first, branch, flags, cause):
    checkpoint = first("partial")
    run = branch(checkpoint, flags)
    assert f"3 groups of partial rollouts are dropped, for the change to {cause}\n" in run.said
    drawn = Manifest.read(checkpoint).metrics["prompts_drawn"]
    assert sorted({sample["group"] for sample in run.samples}) == list(range(drawn, drawn + 8))
    assert not tiny.partial_rollouts(run.path / "checkpoints/step-000004")


def test_other_rewards_score_the_partial_rollouts_again_and_choose_their_own_best(first, branch, tmp_path):
    checkpoint = first("partial")
    ended = {episode["group"] for episode in tiny.partial_rollouts(checkpoint) if episode["finish"]}
    (tmp_path / "low.py").write_text("def even(completion): return -5")
    run = branch(checkpoint, "--reward.functions low.py:even")
    assert ended and ended <= {sample["group"] for sample in run.samples}
    assert {sample["reward"] for sample in run.samples} == {-5}
    manifests = CheckpointFolder(run.path / "checkpoints").manifests()
    assert [(x.step, x.metrics["eval_reward"], x.reward_version) for x in manifests.values()] == [
        (4, -5, 0),
        (2, -5, 0),
    ]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("has_saved", [False, True])
def test_the_same_command_resumes_it(first, branch, folder, tmp_path, monkeypatch, has_saved):
    original = first("ppo")
    checkpoint = shutil.copytree(original, tmp_path / "copied/elsewhere")

    def killed(self, *_):
        if has_saved:
            self.finish()
        raise Killed

    save = Checkpoints.save
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Checkpoints, "save", lambda *arguments: (has_saved and save(*arguments)) or killed(*arguments))
        branch(checkpoint)
    if has_saved:
        shutil.rmtree(checkpoint.parent)
    run = branch(checkpoint)
    assert ("resuming from step 2" if has_saved else "branching at step 2") in run.said
    assert_equals_unbroken(run, original, folder)
    assert "already finished" in branch(checkpoint).said


def test_the_first_run_may_be_running_and_is_never_the_folder(first, branch, refusal, tmp_path):
    running = shutil.copytree(first("grpo").parent.parent, tmp_path / "running")
    (running / "config.toml").chmod(0o644)  # which a resume would make private
    (running / "checkpoints").rename(tmp_path / "disk")
    (running / "checkpoints").symlink_to(tmp_path / "disk")
    checkpoint = "running/checkpoints/step-000002"
    with lease(running):
        modes = {path: mode for path, (mode, _) in contents(running).items()}
        for name in ("running", "running/branch", "disk/step-000002/branch"):
            assert "Give another --run.dir, outside that folder" in refusal(checkpoint, name=name)
        assert len(branch(checkpoint, "--run.steps 3").steps) == 1
        assert {path: mode for path, (mode, _) in contents(running).items()} == modes
    assert "run.resume_from: " in refusal("running/checkpoints/step-000004", "--run.steps 5")  # the folder is taken


def test_a_copied_checkpoint_asks_for_the_keys_and_no_branch_takes_the_hub_repo(first, branch, refusal, tmp_path):
    checkpoint = shutil.copytree(first("grpo"), tmp_path / "copy")
    assert "Give them again: --reward.arguments key=VALUE" in refusal(checkpoint)
    settings = checkpoint / "settings.toml"
    settings.write_text(settings.read_text().replace('hub_repo = ""', 'hub_repo = "me/first"'))
    flags = ["--run.resume-from", "copy", "--reward.arguments", "key=1"]
    assert recipes.read(settings).run.hub_repo and not recipes.parse(flags, "train", with_stored).run.hub_repo
    assert "settings.toml does not match its checksum" in refusal(checkpoint, "--reward.arguments key=1")


def test_what_the_weights_do_not_allow_is_refused(first, branch, refusal, home, tmp_path):
    checkpoint = first("sft")
    wider = tiny.write_model(tmp_path / "wider", intermediate_size=112)
    assert "is [112, 64] there, and [104, 64] in the checkpoint" in refusal(checkpoint, f"--model.path {wider}")
    foreign = tiny.write_model(tmp_path / "foreign", words=tiny.WORDS[::-1])
    assert "another vocabulary than run.resume_from" in refusal(checkpoint, f"--model.path {foreign}")
    assert "raise --run.steps" in refusal(checkpoint, "--run.steps 2")
    run_dir = checkpoint.parent.parent
    for wrong in (run_dir, checkpoint.with_name("step-000003")):
        assert f"Give one of those in {run_dir}/checkpoints: step-000002, step-000004." in refusal(wrong)
    assert "give it as --model.path in place of" in refusal(run_dir / "model")

    pairs = tiny.supervised("reward_model", home)
    assert "give it as --model.path in place of" in refusal(checkpoint, pairs)
    main(shlex.split(f"train --model.path {checkpoint} {pairs} --run.steps 1 --run.dir scorer"))
    scorer = "scorer/checkpoints/step-000001"
    assert "give it as --reward.model in place of" in refusal(scorer, f"{tiny.supervised('sft', home)} --run.steps 2")
    by_checkpoint, by_export = (
        branch(first("grpo"), f"--reward.model {path} --run.steps 3", f"by-{Path(path).name}").samples
        for path in (scorer, "scorer/model")
    )
    assert by_checkpoint == by_export and all("reward.model" in sample["rewards"] for sample in by_export)


def test_the_advice_after_divergence_works_and_a_diverged_checkpoint_serves(first, branch, capsys, monkeypatch):
    def diverge(checkpoint, name, finite_updates):
        norm = Optimizer.gradient_norm
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(
                Optimizer, "gradient_norm", lambda x: norm(x) if x.updates_attempted < 2 + finite_updates else torch.nan
            )
            branch(checkpoint, "--run.steps 9 --run.save-every 1", name)
        return capsys.readouterr().out

    said = diverge(first("sft"), "a", finite_updates=1)
    assert "give another --run.dir, and: --run.resume-from " in said
    sound = said.rpartition("--run.resume-from ")[2].strip()
    assert Path(sound).name == "step-000002"
    assert len(branch(sound, "--optim.max-grad-norm 0.1 --run.steps 3").steps) == 1
    assert "Give an earlier --run.resume-from" in diverge(sound, "b", finite_updates=0)
    assert [x["step"] for x in branch("a/checkpoints/step-000003.diverged", "--run.steps 4", "c").steps] == [4]


def test_a_plan_and_a_trial_take_the_first_runs_settings(first, branch, home, capsys):
    checkpoint = first("ppo")
    capsys.readouterr()
    main(["plan", f"{home}/tiny.toml", "--run.resume-from", str(checkpoint), "--json"])
    assert "critic_update" in json.loads(capsys.readouterr().out)["phases"]
    main(["train", "--run.resume-from", str(checkpoint), "--run.trial-steps", "1"])
    assert "random weights as the critic" in capsys.readouterr().out


def test_it_has_the_rate_and_the_length_that_the_first_run_had_at_the_checkpoint(train, folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    unbroken = train("--run.save-every", 1, "--run.keep-checkpoints", 9, "--optim.schedule", "linear")
    expected = unbroken.change_from(folder)
    train("--run.steps", 4, "--optim.lr", 1e-5)
    checkpoint = unbroken.path / "checkpoints/step-000001"
    main(["train", "--run.resume-from", str(checkpoint), "--run.dir", str(path := unbroken.path.with_name("branch"))])
    assert torch.equal(tiny.Run(path).change_from(folder), expected)


def test_the_best_checkpoint_is_chosen_anew_under_other_eval_settings(train, capsys):
    train("--run.steps", 1)
    run = train("--run.steps", 2, "--eval.max-new-tokens", 1)
    assert "the best checkpoint is chosen anew" in capsys.readouterr().out
    assert CheckpointFolder(run.path / "checkpoints").best_first()[0] == 2
