"""Whole runs of every RL algorithm, on one rank."""

import shutil
import statistics

import pytest
import torch

import minirl
from minirl import recipe as recipes
from tests import plain, tiny

ONE = "--optim.mini-batches 1"
SEVERAL = "--optim.mini-batches 2 --optim.ppo-epochs 2"
PPO = "--algorithm ppo --critic.lr 1e-3"
# In bf16, rounding decides whether a ratio near the clip has a gradient, and that makes an update err up to eight times
# as much as all other rounding does. The tests in fp32 hold the clip itself.
NO_CLIP = "--loss.clip-low 0.99 --loss.clip-high 100"
TOY = """--reward.functions {here}/reward.py:even_words --run.steps 20 --rollout.group-size 8 --rollout.max-new-tokens 8
    --optim.lr 3e-3 --critic.lr 3e-3 --run.keep-checkpoints 0"""


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """Models of other families and shapes. The stranger has its own token ids and template, and no padding id."""
    path = tmp_path_factory.mktemp("others")
    tiny.write_model(path / "teacher", "qwen3", spread=0.2, head_dim=16, vocab_size=44, num_hidden_layers=1)
    tiny.write_reward_model(path / "judge")
    words = tiny.SPECIALS + tiny.WORDS[:7:-1]
    tiny.write_reward_model(path / "stranger", words=words, pad_token_id=None)
    (path / "stranger" / "chat_template.jinja").write_text(
        "{% for m in messages %}w9 {{ m.content }} <end> {% endfor %}"
    )
    return path


@pytest.mark.parametrize(
    "flags",
    [
        f"--algorithm dr_grpo {SEVERAL} --loss.dual-clip 1.1 --optim.schedule linear",
        f"--algorithm dapo {SEVERAL} --reward.functions {{here}}/reward.py:by_row",
        f"--algorithm gspo {SEVERAL} --loss.clip-low 0.02 --loss.clip-high 0.03 --optim.warmup-steps 2",
        f"--algorithm cispo {SEVERAL} --loss.weight-cap 1.1 --loss.entropy-coef 0.1 --rollout.temperature 0.8",
        "--algorithm rloo --loss.kl-coef 0.1 --loss.kl-in reward --optim.schedule cosine --optim.warmup-steps 0.1",
        "--algorithm reinforce_pp --rollout.group-size 1 --loss.gamma 0.9",
        "--algorithm distill --model.teacher {others}/teacher --reward.functions --rollout.temperature 0.8",
        "--algorithm distill --model.teacher {others}/teacher --rollout.weights int8",
        f"--algorithm rloo {SEVERAL} --loss.kl-coef 0.5 --loss.kl-in reward --rollout.weights int8",
        f"{PPO} {ONE} --critic.warmup-steps 2 --critic.solo-steps 1 --reward.functions {{here}}/reward.py:by_row",
        f"{PPO} {ONE} --critic.path {{others}}/teacher --loss.truncated drop --loss.kl-in loss",
        f"""{PPO} {SEVERAL} --reward.model {{others}}/judge --critic.path reward_model --critic.value-clip 0.05
            --reward.whiten true --reward.truncation-penalty 0.5 --loss.gae-lambda 0.9 --loss.gamma 0.95
            --loss.kl-coef 0.2 --loss.kl-target 0.005 --loss.kl-horizon 24 --system.micro-batch-tokens 40""",
    ],
    ids=lambda flags: flags.split()[1],
)
def test_a_run_equals_the_plain_loop_on_transformers(train, folder, others, tmp_path, flags):
    run = train(*flags.format(here=tmp_path, others=others).split())
    replayed = plain.replay(run, folder)
    run.assert_follows(replayed, folder)
    assert any(line.get("clip_fraction") for line in run.steps) == (SEVERAL in flags)
    if PPO in flags:
        config = recipes.read(run.path / "config.toml")
        start = {"policy": folder, "reward_model": others / "judge"}.get(config.critic.path, others / "teacher")
        assert tiny.error(run.critic_change_from(start), replayed.critic_change) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        f"{PPO} {NO_CLIP} --optim.ppo-epochs 2 --optim.lr 2e-4 --reward.model {{others}}/judge --system.gather block",
        f"--algorithm gspo {ONE} --loss.entropy-coef 0.1",  # with more updates, bf16's rounding decides its narrow clip
        "--algorithm distill --model.teacher {others}/teacher",
    ],
    ids=lambda flags: flags.split()[1],
)
def test_a_run_on_the_gpu_equals_the_plain_loop_on_transformers(train, folder, others, flags):
    torch.compiler.reset()
    run = train(*flags.format(others=others).split(), "--run.export-dtype", "float32", device="cuda")
    replayed = plain.replay(run, folder)
    run.assert_follows(replayed, folder, "cuda")
    if PPO in flags:
        assert tiny.error(run.critic_change_from(folder), replayed.critic_change) < tiny.CHANGE_TOLERANCE["cuda"]


@pytest.mark.parametrize("algorithm", ["dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp", "ppo"])
def test_a_toy_reward_is_learned(train, tmp_path, algorithm):
    steps = 40 if algorithm == "dapo" else 20  # its overlong penalty first teaches it to stop too soon
    run = train("--algorithm", algorithm, *TOY.format(here=tmp_path).split(), "--run.steps", steps)
    assert run.steps[0]["reward"] < 0.5
    assert statistics.mean(line["reward"] for line in run.steps[-3:]) > 0.85


def test_an_8_bit_sampler_whose_gap_grows_large_is_warned_of_and_a_resume_can_drop_it(
    train, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("minirl.model.int8._LARGEST", 3)  # as if the weights had outliers
    flags = "--algorithm", "distill", "--model.teacher", tiny.write_model(tmp_path / "same"), "--optim.lr", 0
    run = train(*flags, "--rollout.weights", "int8", "--run.steps", 5)
    assert 'A resume can set rollout.weights = "exact"' in capsys.readouterr().out
    # The teacher is the policy, so only the sampler's own log-probabilities would show a KL.
    assert (
        max(abs(run.steps[-1][name]) for name in ("teacher_kl", "eval_teacher_kl"))
        < 1e-6
        < run.steps[-1]["logprob_gap"]
    )
    assert train("--rollout.weights", "exact", "--run.steps", 6).steps[-1]["logprob_gap"] < 1e-5


def test_a_critic_learns_what_to_expect(train, tmp_path):
    (tmp_path / "reward.py").write_text("def even(completion, kind): return float(kind == 'varied')")
    run = train(*f"{PPO} --critic.lr 3e-3 --critic.solo-steps 99 --run.steps 20 --rollout.prompts-per-step 10".split())
    assert run.steps[0]["explained_variance"] < 0.1
    assert run.steps[-1]["explained_variance"] > 0.8
    assert {line["loss"] for line in run.steps} == {None}


def test_a_student_learns_the_toy_task_from_a_teacher_that_has(train, tmp_path):
    flags = TOY.format(here=tmp_path).split()
    teacher = train(*flags, name="teacher").path / "model"
    run = train("--algorithm", "distill", "--model.teacher", teacher, *flags, "--reward.weights", -1)
    assert run.steps[-1]["reward"] < -0.85 < -0.5 < run.steps[0]["reward"]  # the reward is only logged
    assert run.steps[-1]["teacher_kl"] < run.steps[0]["teacher_kl"] / 2
    assert run.steps[-1]["eval_teacher_kl"] < run.metrics[0]["eval_teacher_kl"] / 2


@pytest.mark.parametrize(("name", "functions"), [("judge", []), ("stranger", ["reward.py:even"])])
def test_a_reward_model_scores_as_in_transformers(train, others, tmp_path, monkeypatch, device, name, functions):
    monkeypatch.chdir(tmp_path)
    flags = "--reward.model", others / name, "--reward.model-weight", -2, "--reward.functions", *functions
    run, model = train(*flags, "--system.micro-batch-tokens", 50, device=device), plain.load_scalar_model(others / name)
    expected = []
    for sample in run.samples:
        prompt, ids = " ".join(sample["prompt"].split()[2:-2]), sample["completion_ids"]
        even = sum(token % 2 == 0 for token in ids) / len(ids)
        answer = sample["completion"].replace("<s>", "< s>")  # a turn marker stays text, which is two unknown words
        expected.append(-2 * plain.score(model, others / name, prompt, answer).item() + even * len(functions))
    assert tiny.error([sample["reward"] for sample in run.samples], expected) < {"cpu": 1e-5, "cuda": 3e-2}[device.type]


def test_what_a_reward_model_cannot_read_fails_or_is_refused(train, others, tmp_path, capsys):
    judge = tiny.write_reward_model(tmp_path / "judge", vocab_size=39)
    run = train("--reward.model", judge)
    first = [sample for sample in run.samples if sample["step"] == 1]
    lowest = min([0, *(sample["reward"] for sample in first if "failures" not in sample)])
    assert {sample["reward"] for sample in first if "failures" in sample} == {lowest}
    assert "It has the token id 39, but vocab_size is 39" in capsys.readouterr().out

    judge = shutil.copytree(others / "judge", tmp_path / "fussy")
    (judge / "chat_template.jinja").write_text("{{ raise_exception('No system message') }}")
    with pytest.raises(SystemExit, match=r"^1$"):
        train("--reward.model", judge, name="fussy")
    assert f"reward.model: {tmp_path}/train.jsonl, line 1: " in capsys.readouterr().err


def test_dynamic_sampling_replaces_flat_groups_with_the_next_prompts(train, tmp_path):
    flags = "--reward.functions", f"{tmp_path}/reward.py:by_row"
    run, plain_run = train("--algorithm", "dapo", *flags), train(*flags, "--run.steps", 1, name="plain")
    assert plain_run.steps[0]["flat_fraction"] > 0
    for line in run.steps:
        groups = {}
        for sample in (sample for sample in run.samples if sample["step"] == line["step"]):
            groups.setdefault(sample["group"], set()).add(sample["reward"])
        assert [len(rewards) > 1 for rewards in groups.values()] == [True] * 4
    first = [sample["completion_ids"] for sample in run.samples if sample["step"] == 1 and sample["group"] < 4]
    assert first == [sample["completion_ids"] for sample in plain_run.samples if sample["advantage"]]
    assert run.steps[-1]["prompts_drawn"] > 3 * 4


def test_dynamic_sampling_is_bounded(train, tmp_path):
    (tmp_path / "reward.py").write_text("def even(completion): return 1")
    run = train("--algorithm", "dapo", "--rollout.extra-rounds", 2)
    assert [line["prompts_drawn"] for line in run.steps] == [12, 24, 36]
    assert len(run.samples) == 3 * 4 * 3


def test_a_resume_is_refused_if_a_frozen_model_has_changed(train, tmp_path, capsys):
    flags = "--model.path", tiny.write_model(tmp_path / "start"), "--loss.kl-coef", 0.1
    train(*flags, "--run.steps", 1)
    tiny.write_model(tmp_path / "start", spread=0.13)
    with pytest.raises(SystemExit, match=r"^1$"):
        train(*flags)
    assert "The weights at model.path have changed" in capsys.readouterr().err
    tiny.write_model(tmp_path / "start")
    assert len(train(*flags).steps) == 3


def test_a_system_column_reaches_the_policy_and_the_reward_model(train, others, tmp_path):
    messages = [{"role": "system", "content": "w30"}, {"role": "user", "content": "w8"}]
    rows = {"column": {"system": "w30", "prompt": "w8"}, "message": {"prompt": messages}}
    flags = "--reward.model", others / "judge", "--reward.functions", "--data.eval", "--run.steps", 1, "--data.train"
    column, message = (train(*flags, tiny.write_rows(tmp_path / f"{n}.jsonl", [rows[n]]), name=n) for n in rows)
    assert [x | {"source": "message"} for x in column.samples] == message.samples


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--rollout.top-k 1", "warning: sampling is greedy"),
        (f"{PPO} --critic.solo-steps 1", "warning: critic.solo_steps covers"),
        ("--algorithm ppo --loss.advantage minirl:z_score", "so this run has no critic"),
        ("--optim.warmup-steps 100", "warning: optim.warmup_steps covers"),
        (f"{PPO} --reward.weights 0", "Every episode has the same reward"),
    ],
)
def test_a_run_that_cannot_learn_says_so(train, capsys, flags, said):
    train(*flags.split(), "--run.steps", 1)
    assert said in capsys.readouterr().out


@pytest.mark.parametrize("algorithm", ["dapo", "gspo", "cispo", "ppo"])
def test_methods_that_are_defined_by_their_ratios_see_ratios_other_than_1(train, algorithm):
    [line] = train("--algorithm", algorithm, "--run.steps", 1, "--data.eval").steps
    assert line["approx_kl"] > 1e-6
    for prompts, mini_batches in [(32, 4), (3, 3)]:
        config = minirl.configure(settings={"algorithm": algorithm, "rollout.prompts_per_step": prompts})
        assert config.optim.mini_batches == mini_batches
