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
from minirl import run as run_module
from minirl.checkpoint.tensor_files import names_in
from minirl.cli import main
from minirl.data.examples import Examples
from minirl.utils.files import read_json
from tests import plain, tiny
from tests.test_algorithms import TOY

pytestmark = pytest.mark.usefixtures("short_completions")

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
    drawn, read = [], Examples.read
    monkeypatch.setattr(Examples, "read", lambda *x: drawn.append(read(*x)) or drawn[-1])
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
    kept = shutil.copytree(base, base.with_name("moved"))
    tiny.write_model(base, spread=0.2)
    assert "its adapters were trained on them" in refusal(capsys, train, "--model.path", base)
    assert same_weights(train("--model.path", kept).path / "model", unbroken(*LORA, *KL).path / "model")
    tiny.write_model(kept, spread=0.2)
    assert "Put them back, or give another --run.dir" in refusal(capsys, train, "--model.path", kept, "--run.steps", 4)
    assert len(train(*LORA, "--model.path", kept, "--run.steps", 1, name="another").steps) == 1
    tiny.write_model(kept)
    assert len(train("--model.path", kept, "--run.steps", 4).steps) == 4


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
    if not checkpoints:
        said = refusal(capsys, train, *LORA, *KL, *flags, checkpoints, "--model.path", moved)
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
        assert read_json(path / f"{name}-step-3" / config) == read_json(path / name / config)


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


def test_an_adapter_on_an_adapter_is_whole_or_refused_when_those_under_it_are_gone(
    train, base, tmp_path, capsys, monkeypatch
):
    tiny.write_adapter(under := tmp_path / "under", base)
    expected = train("--model.path", under, *LORA, name="expected").path
    gather = run_module.gather_to_rank0
    monkeypatch.setattr(
        run_module, "gather_to_rank0", lambda *x: (shutil.rmtree(base), under.rename(tmp_path / "moved"), gather(*x))[2]
    )
    assert "could not be merged" in refusal(capsys, train, "--model.path", under, *LORA)
    assert same_weights(tmp_path / "run/adapter", expected / "adapter")
    command = ["export", str(expected), "--adapter"]
    assert f"Give a copy of {under} as --base" in refusal(capsys, main, command)
    assert "are not the ones" in refusal(capsys, main, [*command, "--base", str(expected / "model")])
    tiny.write_model(base)
    main([*command, "--base", str(tmp_path / "moved")])
    assert same_weights(expected / "adapter-step-3", expected / "adapter")


def test_an_adapter_brings_its_template_and_end_tokens(train, recipe, tmp_path, capsys):
    (tmp_path / "own.jinja").write_text(tiny.TEMPLATE.replace("{{ eos_token }}", "</think>"))
    sft = train(*LORA, *tiny.supervised("sft", tmp_path).split(), "--data.template", tmp_path / "own.jinja", name="sft")
    run = train("--lora.path", sft.path / "adapter", "--run.steps", 1)
    assert all(sample["prompt"].endswith("</think> assistant") for sample in run.samples)
    assert read_json(run.path / "model/generation_config.json")["eos_token_id"] == [tiny.END, 4]
    capsys.readouterr()
    main(["preview", str(recipe), "--lora.path", str(sft.path / "adapter")])
    assert "</think>" in capsys.readouterr().out


def test_a_classifiers_adapter_is_no_policy(train, folder, tmp_path, capsys):
    tiny.write_adapter(tmp_path / "judge", folder, head="SequenceClassification")
    for setting in ("--model.path", "--lora.path"):
        assert "is a classifier's" in refusal(capsys, train, setting, tmp_path / "judge")


def test_a_branch_equals_the_unbroken_run_and_keeps_to_its_base_and_adapters(train, folder, tmp_path, unbroken, capsys):
    checkpoint = train(*LORA, *KL, "--run.steps", 2, name="first").path / "checkpoints/step-000002"
    branch = "--run.resume-from", checkpoint
    other = tiny.write_model(tmp_path / "other", spread=0.2)
    assert "Give the first run's as --model.path" in refusal(capsys, train, *branch, "--model.path", other, name="x")
    assert "Leave it out" in refusal(capsys, train, *branch, "--lora.path", checkpoint, name="x")
    assert same_weights(train(*branch, "--model.path", folder).path / "adapter", unbroken(*LORA, *KL).path / "adapter")
    for change in (["--lora.rank", 0], ["--lora.alpha", 7]):
        assert "give it as --model.path" in refusal(capsys, train, *branch, *change, name="x")
    assert train("--model.path", checkpoint, "--lora.rank", 0, "--run.steps", 1, name="x").steps[0]["loss"] is not None
    assert train(*branch, *PPO.split(), name="with-a-critic").steps[-1]["critic_grad_norm"] > 0


def test_a_branch_keeps_the_adapter_that_its_reference_has(train, adapter, capsys):
    checkpoint = train("--lora.path", adapter, *KL, "--run.steps", 1, name="first").path / "checkpoints/step-000001"
    branch = "--run.resume-from", checkpoint, "--run.steps", 2
    assert "Give the first run's as --lora.path" in refusal(capsys, train, *branch, "--lora.path", checkpoint)
    assert train(*branch, "--lora.path", adapter).steps[-1]["kl"] > 0


def test_an_unset_rate_is_ten_times_the_algorithms():
    def rates(**settings):
        config = minirl.configure(settings={name.replace("_", ".", 1): x for name, x in settings.items()})
        return config.optim.lr, config.critic.lr

    assert rates(lora_rank=8) == rates(lora_path="owner/adapter") == (1e-5, 1e-4)
    assert rates(lora_rank=8, algorithm="sft")[0] == 2e-4
    assert rates(lora_rank=8, optim_lr=1e-6)[0] == rates()[0] == 1e-6


def test_an_adapter_to_start_from_decides_the_shape(train, adapter, capsys):
    flags = ["--lora.path", adapter, "--lora.rank", 2, "--lora.alpha", 32, "--lora.targets", "k_proj", "--run.steps", 0]
    for _ in range(3):
        flags += refusal(capsys, train, *flags).rpartition("Give ")[2].strip().removesuffix(".").split()
    train(*flags, name="as-advised")
    stored = recipes.read(train("--lora.path", adapter, "--run.steps", 0).path / "config.toml").lora
    assert (stored.rank, stored.alpha, stored.targets) == (4, 6, ("q_proj", "v_proj", "down_proj"))


def test_an_adapter_in_only_some_layers_can_be_trained_upon_but_not_further(train, folder, tmp_path, capsys):
    tiny.write_adapter(tmp_path / "some", folder, layers_to_transform=[1])
    flags = "--lora.path", tmp_path / "some", "--run.steps", 1
    assert "give it as --model.path, with --lora.path '' and a --lora.rank" in refusal(capsys, train, *flags)
    assert train(*flags, "--model.path", tmp_path / "some", "--lora.path", "", *LORA).steps[0]["grad_norm"] > 0


def test_an_adapter_is_never_added_twice(train, recipe, adapter, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    def logprobs(*flags):
        output = tmp_path / f"{len(flags)}.jsonl"
        main(["eval", str(recipe), "--output", str(output), *map(str, flags)])
        return [value for line in output.read_text().splitlines() for value in json.loads(line)["logprobs"]]

    recipe.write_text(f'lora.path = "{adapter}"\n{recipe.read_text()}')
    run = train("--run.steps", 0)  # so its model is the base with the adapter
    copy = shutil.copytree(run.path / "model", tmp_path / "copy")
    assert logprobs("--model.path", copy) == pytest.approx(logprobs(), abs=1e-5)
    for model, start in [
        (copy, adapter),
        (run.path / "adapter", adapter),
        (copy, run.path / "adapter"),
        (adapter, adapter),
    ]:
        said = refusal(capsys, train, "--model.path", model, "--lora.path", start, name="again")
        assert "Give --lora.path '', and to train new adapters on it, --lora.rank 4." in said
    again = train("--model.path", copy, "--lora.path", "", "--lora.rank", 4, "--run.steps", 0, name="again")
    assert same_weights(again.path / "model", copy)


def test_the_advice_for_a_wrong_lora_path_works(train, folder, unbroken, tmp_path, capsys):
    own, other = unbroken(*LORA, *KL).path, tiny.write_model(tmp_path / "other", spread=0.2)
    assert f"Its adapter is in {own}/adapter" in refusal(capsys, train, "--lora.path", own)
    assert "Use a copy of those" in refusal(capsys, train, "--lora.path", own / "adapter", "--model.path", other)
    assert "lora.targets is not set, but must be at least one" in refusal(capsys, train, *LORA, "--lora.targets")
    assert "give it as --model.path, with --lora.path ''" in refusal(capsys, train, "--lora.path", own / "model")
    for name, flags in enumerate(
        [
            ("--lora.path", own / "adapter"),
            ("--model.path", own / "model", "--lora.path", "", *LORA, "--lora.targets", "q_proj"),
        ]
    ):
        assert same_weights(train(*flags, "--run.steps", 0, name=str(name)).path / "model", own / "model")


def test_the_advice_to_start_from_a_trained_model_works_with_lora_path(train, adapter, unbroken, capsys):
    start, also = ("--lora.path", adapter), "Give --lora.path '' too, and a --lora.rank"
    model = train(*start, "--run.steps", 1, "--run.keep-checkpoints", 0).path / "model"
    assert also in refusal(capsys, train, *start, "--run.steps", 2)
    assert also in refusal(capsys, train, *start, "--run.resume-from", model, name="x")
    assert train(*start, "--model.path", model, "--lora.path", "", *LORA, "--run.steps", 1, name="x").steps

    whole = unbroken().path / "checkpoints/step-000003"
    said = refusal(capsys, train, *start, "--run.resume-from", whole, "--run.steps", 4, name="y")
    assert "holds a whole model. To start from its weights alone, give it as --model.path" in said
    assert train(*start, "--model.path", whole, "--run.steps", 1, name="y").steps


def test_an_adapter_whose_base_was_replaced_can_be_pointed_at_a_copy(train, base, folder, capsys, edit_json):
    path = train(*LORA, "--model.path", base, "--run.steps", 1).path
    tiny.write_model(base, spread=0.2)
    flags = "--run.steps", 0, "--model.path"
    assert "as base_model_name_or_path" in refusal(capsys, train, *flags, path / "adapter", name="x")
    edit_json(path / "adapter/adapter_config.json", base_model_name_or_path=str(folder))
    assert same_weights(train(*flags, path / "adapter", name="x").path / "model", path / "model")
    assert "minirl export RUN_DIR --base" in refusal(capsys, train, *flags, path / "checkpoints/step-000001", name="y")
    main(["export", str(path), "--base", str(folder)])
    assert same_weights(path / "model-step-1", path / "model")
