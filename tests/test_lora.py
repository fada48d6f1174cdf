"""Whole runs with LoRA, on one rank. PEFT is the reference."""

import json
import shlex
import shutil
import statistics

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import minirl
from minirl import recipe as recipes
from minirl.checkpoint.tensor_files import names_in
from minirl.cli import main
from minirl.data.examples import Examples
from tests import plain, tiny
from tests.test_algorithms import TOY

LORA = "--lora.rank", 4, "--lora.alpha", 6
KL = "--loss.kl-coef", 0.1
PPO = "--algorithm ppo --critic.lr 1e-3 --optim.mini-batches 2"


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, folder):
    path = tmp_path_factory.mktemp("adapter")
    tiny.write_adapter(path, folder)
    return path


@pytest.fixture
def base(folder, tmp_path):
    """A copy of the model, which a test may move."""
    return shutil.copytree(folder, tmp_path / "base")


def refusal(capsys, command, *arguments, **options):
    with pytest.raises(SystemExit):
        command(*arguments, **options)
    return capsys.readouterr().err


def logprobs_of(model, samples):
    return torch.cat([tiny.reference_logprobs(model, x["prompt_ids"], x["completion_ids"]) for x in samples])


def same_weights(first, second):
    first, second = (load_file(next(path.glob("*.safetensors"))) for path in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    "flags",
    [
        "--loss.kl-coef 0.1 --optim.weight-decay 0.1 --loss.entropy-coef 0.1",
        f"{PPO} --lora.targets q_proj v_proj up_proj --system.activation-checkpointing 1 --system.gather block",
        f"{PPO} --lora.path {{adapter}} --system.sampler-memory release",
        f"{PPO} --critic.path {{other}} --rollout.weights int8 --system.sampler-memory release",
        "--algorithm distill --model.teacher {other} --reward.functions",
    ],
    ids=["grpo", "ppo", "from-an-adapter", "int8", "distill"],
)
def test_rl_equals_the_plain_loop_on_peft(train, folder, adapter, tmp_path, flags):
    other = tiny.write_model(tmp_path / "other", "qwen3", head_dim=16)
    run = train(*LORA, *flags.format(adapter=adapter, other=other).split())
    run.assert_follows(plain.replay(run, folder), folder)
    assert (max(line["logprob_gap"] for line in run.steps) < 1e-5) == ("int8" not in flags)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["--loss.kl-coef 0.1", f"{PPO} --optim.mini-batches 1 --lora.path {{adapter}}"])
def test_rl_on_the_gpu_equals_the_plain_loop_on_peft(train, folder, adapter, flags):
    torch.compiler.reset()
    run = train(*LORA, *flags.format(adapter=adapter).split(), "--run.export-dtype", "float32", device="cuda")
    run.assert_follows(plain.replay(run, folder), folder, "cuda")
    assert max(line["logprob_gap"] for line in run.steps) < 5e-2


@pytest.mark.parametrize("algorithm", ["sft", "reward_model"])
def test_supervised_runs_equal_the_plain_loop_on_peft(train, folder, tmp_path, monkeypatch, algorithm):
    drawn, for_step = [], Examples.for_step
    monkeypatch.setattr(Examples, "for_step", lambda *x: drawn.append(for_step(*x)) or drawn[-1])
    run = train(*LORA, *tiny.supervised(algorithm, tmp_path).split())
    held_out = [json.loads(line) for line in (tmp_path / f"{algorithm}-eval.jsonl").read_text().splitlines()]
    rows = [[example.row.columns for example in step] for step in drawn]
    run.assert_follows(plain.replay_supervised(run, folder, rows, held_out), folder)
    if algorithm == "reward_model":
        with_adapter = peft.AutoPeftModelForSequenceClassification.from_pretrained(run.path / "adapter", num_labels=1)
        for model in (with_adapter, plain.load_scalar_model(run.path / "model")):
            loss = plain.preference(model, folder, held_out)["loss"].item()
            assert loss == pytest.approx(run.steps[-1]["eval_loss"], abs=1e-5)
        scores = [
            train("--reward.model", run.path / name, "--run.steps", 1, name=f"by-{name}").steps[0]["reward"]
            for name in ("adapter", "model")
        ]
        assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def test_dpo_starts_at_its_reference_and_learns(train, adapter, tmp_path):
    flags = "--lora.path", adapter, "--system.dtype", "bfloat16", "--run.steps", 20, "--optim.lr", 3e-3
    run = train(*tiny.supervised("dpo", tmp_path).split(), *flags)
    assert run.steps[0]["loss"] == pytest.approx(0.693147, abs=1e-6)
    assert run.steps[-1]["eval_loss"] < 0.6


def test_a_toy_reward_is_learned(train, tmp_path):
    run = train(*TOY.format(here=tmp_path).split(), "--lora.rank", 4)
    assert run.steps[0]["reward"] < 0.5
    assert statistics.mean(line["reward"] for line in run.steps[-3:]) > 0.85


def test_both_exports_give_the_trainers_logprobs(train, unbroken):
    run = train(*LORA, *KL, "--run.steps", 2)
    third_step = [sample for sample in unbroken(*LORA, *KL).samples if sample["step"] == 3]
    expected = [value for sample in third_step for value in sample["logprobs"]]
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter"),
        transformers.AutoModelForCausalLM.from_pretrained(run.path / "adapter"),
        tiny.load_reference(run.path / "model"),
    ):
        assert logprobs_of(model, third_step).tolist() == pytest.approx(expected, abs=2e-5)
    assert transformers.AutoTokenizer.from_pretrained(run.path / "adapter").chat_template == tiny.TEMPLATE


def test_a_small_adapter_survives_the_merge_into_bf16(train, folder):
    flags = *LORA, "--optim.lr", 3e-5
    exact, rounded = (
        train(*flags, "--run.export-dtype", x, name=x).change_from(folder) for x in ("float32", "bfloat16")
    )
    start = torch.cat([weight.flatten() for _, weight in sorted(tiny.weights_of(folder).items())])
    nearest = (start + exact).bfloat16().float() - start
    kept, kept_by_nearest = (change @ exact / (exact @ exact) for change in (rounded, nearest))
    assert kept == pytest.approx(1, abs=0.1) and kept_by_nearest < 0.3


def test_a_checkpoint_has_only_what_learns_and_a_resume_equals_the_unbroken_run(train, folder, adapter):
    flags = *PPO.split(), "--lora.path", adapter, "--run.eval-every", 2, "--optim.state", "8bit"
    first = train(*flags, "--run.steps", 2)
    assert all(".lora_" in name or "/score." in name for name in names_in(first.path / "checkpoints/step-000002"))
    train(*flags).assert_same(train(*flags, name="unbroken"), folder, exactly=True)
    assert not same_weights(first.path / "adapter-step-2", first.path / "adapter")


def test_a_resume_follows_a_base_that_has_moved_and_refuses_another(train, base, folder, unbroken, capsys):
    train(*LORA, *KL, "--model.path", base, "--run.steps", 2)
    kept = base.rename(base.with_name("moved"))
    tiny.write_model(base, spread=0.2)
    assert "its adapters were trained on them" in refusal(capsys, train, "--model.path", base)
    assert same_weights(train("--model.path", kept).path / "model", unbroken(*LORA, *KL).path / "model")


@pytest.mark.parametrize("checkpoints", [0, 2])
def test_a_base_that_is_gone_costs_only_the_merge(train, base, tmp_path, unbroken, capsys, checkpoints):
    moved = tmp_path / "moved"
    (tmp_path / "moving.py").write_text(
        f"import os\nfrom reward import even as score\ndef even(completion, completion_ids):\n"
        f"    os.path.exists({str(base)!r}) and os.rename({str(base)!r}, {str(moved)!r})\n"
        "    return score(completion, completion_ids)"
    )
    flags = "--model.path", base, "--reward.functions", tmp_path / "moving.py:even", "--run.keep-checkpoints"
    said = refusal(capsys, train, *LORA, *KL, *flags, checkpoints)
    expected = unbroken(*LORA, *KL).path
    assert same_weights(tmp_path / "run/adapter", expected / "adapter") and not (tmp_path / "run/model").exists()
    command = shlex.split(said.rpartition(": minirl ")[2])
    other = tiny.write_model(tmp_path / "other", spread=0.2)
    assert "are not the ones" in refusal(capsys, main, [*command[:-1], str(other)])
    assert "as --base" in refusal(capsys, main, command[:-2])
    main([*command[:-1], str(moved)])
    assert same_weights(tmp_path / "run/model", expected / "model")
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        assert (tmp_path / "run/model" / name).read_text() == (expected / "model" / name).read_text()


@pytest.mark.parametrize("algorithm", ["grpo", "reward_model"])
def test_a_checkpoint_exports_as_the_run_did(train, base, tmp_path, capsys, algorithm):
    flags = tiny.supervised(algorithm, tmp_path).split() if algorithm != "grpo" else []
    path = train(*LORA, *flags, "--model.path", base, "--run.export-dtype", "bfloat16").path
    moved = base.rename(tmp_path / "moved")
    assert "minirl export RUN_DIR --base" in refusal(
        capsys, train, "--model.path", path / "checkpoints/step-000003", name="x"
    )
    main(["export", str(path), "--adapter"])
    main(["export", str(path), "--base", str(moved)])
    for name, config in [("adapter", "adapter_config.json"), ("model", "config.json")]:
        assert same_weights(path / f"{name}-step-3", path / name)
        assert (path / f"{name}-step-3" / config).read_text() == (path / name / config).read_text()


def test_a_run_without_lora_has_no_adapter_to_export(unbroken, tmp_path, capsys):
    command = ["export", str(unbroken().path), "--output", str(tmp_path / "out")]
    assert "Leave out --base and --adapter" in refusal(capsys, main, [*command, "--adapter"])
    main(command)
    assert same_weights(tmp_path / "out", unbroken().path / "model")


@pytest.mark.parametrize("start", ["adapter", "checkpoints/step-000003"])
def test_lora_on_top_of_an_adapter_gives_one_that_peft_can_put_on_the_plain_base(train, unbroken, folder, start):
    first = unbroken(*LORA, *KL).path
    flags = "--lora.rank", 2, "--lora.targets", "k_proj", *KL
    run = train("--model.path", first / start, *flags)
    run.assert_same(train("--model.path", first / "model", *flags, name="on-merged"), folder)
    with_adapter = peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter")
    assert with_adapter.peft_config["default"].base_model_name_or_path == str(folder)
    merged = tiny.load_reference(run.path / "model")
    assert tiny.error(logprobs_of(with_adapter, run.samples), logprobs_of(merged, run.samples)) < 1e-5
    main(["export", str(run.path), "--adapter"])
    assert same_weights(run.path / "adapter-step-3", run.path / "adapter")


def test_a_branch_equals_the_unbroken_run_and_keeps_to_its_base_and_adapters(train, folder, tmp_path, unbroken, capsys):
    checkpoint = train(*LORA, *KL, "--run.steps", 2, name="first").path / "checkpoints/step-000002"
    branch = "--run.resume-from", checkpoint
    assert same_weights(train(*branch).path / "adapter", unbroken(*LORA, *KL).path / "adapter")
    other = tiny.write_model(tmp_path / "other", spread=0.2)
    assert "Give the first run's as --model.path" in refusal(capsys, train, *branch, "--model.path", other, name="x")
    for change in (["--lora.rank", 0], ["--lora.alpha", 7]):
        assert "give it as --model.path" in refusal(capsys, train, *branch, *change, name="x")
    assert train("--model.path", checkpoint, "--lora.rank", 0, "--run.steps", 1, name="x").steps[0]["loss"] is not None
    assert train(*branch, *PPO.split(), name="with-a-critic").steps[-1]["critic_grad_norm"] > 0


def test_an_unset_rate_is_ten_times_the_algorithms():
    def rates(**settings):
        config = minirl.configure(settings={name.replace("_", ".", 1): x for name, x in settings.items()})
        return config.optim.lr, config.critic.lr

    assert rates(lora_rank=8) == rates(lora_path="owner/adapter") == (1e-5, 1e-4)
    assert rates(lora_rank=8, algorithm="sft")[0] == 2e-4
    assert rates(lora_rank=8, optim_lr=1e-6)[0] == rates()[0] == 1e-6


def test_an_adapter_to_start_from_decides_the_shape(train, adapter, capsys):
    assert "Give --lora.alpha 6.0." in refusal(capsys, train, "--lora.path", adapter, "--lora.alpha", 32)
    stored = recipes.read(
        train("--lora.path", adapter, "--lora.alpha", 6.0, "--run.steps", 0).path / "config.toml"
    ).lora
    assert (stored.rank, stored.alpha, stored.targets) == (4, 6, ("q_proj", "v_proj", "down_proj"))


def test_an_adapter_in_only_some_layers_can_be_trained_upon_but_not_further(train, folder, tmp_path, capsys):
    tiny.write_adapter(tmp_path / "some", folder, layers_to_transform=[1])
    assert "give it as model.path" in refusal(capsys, train, "--lora.path", tmp_path / "some")
    assert train("--model.path", tmp_path / "some", *LORA, "--run.steps", 1).steps[0]["grad_norm"] > 0


def test_an_adapter_is_never_added_twice(train, recipe, adapter, unbroken, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    own = unbroken(*LORA, *KL).path
    assert "are not the ones" in refusal(capsys, train, "--model.path", own / "model", "--lora.path", own / "adapter")

    def reward(*flags):
        main(["eval", str(recipe), "--json", "--output", str(tmp_path / f"{len(flags)}.jsonl"), *map(str, flags)])
        return json.loads(capsys.readouterr().out)["reward"]

    recipe.write_text(f'lora.path = "{adapter}"\n{recipe.read_text()}')
    run = train()
    copy = shutil.copytree(run.path / "model", tmp_path / "copy")
    assert "give --lora.path ''" in refusal(capsys, reward, "--model.path", copy)
    assert reward("--model.path", run.path / "model") == reward("--model.path", copy, "--lora.path", "")
    assert reward() == pytest.approx(run.metrics[0]["eval_reward"])
