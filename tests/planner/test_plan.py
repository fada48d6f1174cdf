"""`minirl plan` on real shapes. `bench/memory.py` holds its figures against a GPU."""

import dataclasses
import json
import random
import re
import weakref

import pytest
import torch
import transformers

from minirl import recipe as recipes
from minirl.cli import main
from minirl.engine import sharded
from minirl.engine.packing import pack
from minirl.model.sources import find_model_configs
from minirl.planner import search, timing
from minirl.planner.plan import Machine, Setup
from minirl.planner.remedies import remedies
from minirl.utils.errors import UserError

NAMES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SIZES = {
    "1.5b": (151936, 1536, 8960, 28, 12, 2),
    "7b": (152064, 3584, 18944, 28, 28, 4),
    "32b": (152064, 5120, 27648, 64, 40, 8),
    "72b": (152064, 8192, 29568, 80, 64, 8),
}
GIB = 2**30


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen")
    for name, sizes in SIZES.items():
        config = transformers.Qwen2Config(
            **dict(zip(NAMES.split(), sizes, strict=True)), tie_word_embeddings=name == "1.5b"
        )
        config.save_pretrained(path / name)
    return path


@pytest.fixture
def plan(qwen, capsys):
    def plan(model, flags):
        try:
            main(["plan", *flags.split(), "--model.path", str(qwen / model), "--json"])
            code = 0
        except SystemExit as stop:
            code = stop.code
        found = json.loads(capsys.readouterr().out)
        assert code == (0 if found["fits"] else 1)
        return found

    return plan


def setup_of(qwen, model, flags, machine):
    config = recipes.parse([*flags.split(), "--model.path", str(qwen / model)], "plan")
    return Setup.at_the_limits(config, find_model_configs(config), machine)


LONG_EVALUATION = "--data.eval held.jsonl --eval.max-new-tokens 30000 --eval.samples 64 --eval.top-p 0.9"


def test_a_long_evaluation_gets_a_larger_cache_and_changes_nothing_else(plan):
    flags = "--system.micro-batch-tokens 2048 --data.eval held.jsonl"
    usual, long = plan("1.5b", flags)["system"], plan("1.5b", f"{flags} {LONG_EVALUATION}")["system"]
    assert long.pop("kv_pool_tokens") > max(usual.pop("kv_pool_tokens"), 31024) and long == usual
    assert plan("1.5b", f"{LONG_EVALUATION} --data.eval") == plan("1.5b", "--data.eval")  # then nothing is evaluated


def test_where_memory_is_short_the_cache_still_holds_one_sequence_of_an_evaluation(plan):
    flags = "--gpus 8 --data.eval held.jsonl --eval.max-new-tokens"
    found = plan("7b", f"{flags} 200000")
    assert found["fits"] and found["system"]["kv_pool_tokens"] >= 201024
    assert found["warnings"][-1].startswith("episodes can reach 201024 tokens with eval.max_new_tokens, and the policy")
    too_long = f"{flags} 1600000"  # whose keys alone take 85 GiB
    [remedy] = [text for text in plan("7b", too_long)["remedies"] if text.startswith("--eval.")]
    assert plan("7b", f"{too_long} {remedy}")["fits"]


def test_partial_rollouts_get_a_wide_batch_without_a_cache_so_large_that_it_has_to_be_released(plan):
    system = plan("1.5b", "--gpus 1 --data.max-prompt-tokens 320 --rollout.extra-groups auto")["system"]
    assert (system["decode_batch"], system["sampler_memory"]) == (934, "keep")


def test_where_memory_is_plenty_the_cache_holds_all_partial_rollouts_at_full_length(plan):
    flags = "--gpus 1 --data.max-prompt-tokens 100 --rollout.prompts-per-step 2 --rollout.extra-groups auto"
    assert plan("1.5b", flags)["system"]["kv_pool_tokens"] == 5 * 2 * 8 * (100 + 1024)


def test_the_teacher_is_planned_for_an_evaluations_length_and_the_reference_is_not(plan, qwen):
    flags = f"--algorithm distill --model.teacher {qwen}/1.5b --loss.kl-coef 0.1 --system.micro-batch-tokens 2048"
    usual, long = (plan("1.5b", f"{flags} {more}")["phases"] for more in ("--data.eval held.jsonl", LONG_EVALUATION))
    assert long["reference"]["activations"] == usual["reference"]["activations"]
    assert long["teacher"]["activations"] > max(usual["teacher"]["activations"], 31024 * 2 * 8960 * 2 / GIB)


def test_an_evaluation_that_cannot_work_is_refused_with_its_setting(qwen):
    machine = Machine.described(1, 8, 80, 200)
    setup = setup_of(qwen, "1.5b", LONG_EVALUATION, machine)
    with pytest.raises(UserError, match=r"eval\.max_new_tokens need 31024"):
        search.make_plan(setup_of(qwen, "1.5b", f"{LONG_EVALUATION} --system.kv-pool-tokens 9000", machine))
    with pytest.raises(UserError, match=r"Lower eval\.samples to 50\."):
        search.make_plan(dataclasses.replace(setup, eval_prompts=10_000))
    large = dataclasses.replace(setup, eval_prompts=5000)  # its tokens alone are 125 GB
    assert not search.fits(large, search.make_plan(large)) and "--eval.samples 32" in remedies(large)
    fewer = dataclasses.replace(
        setup_of(qwen, "1.5b", f"{LONG_EVALUATION} --eval.samples 32", machine), eval_prompts=5000
    )
    assert search.fits(fewer, search.make_plan(fewer))


def test_the_table_counts_the_parameters_that_transformers_does(plan, qwen):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(qwen / "7b"))
    gib = model.num_parameters() / GIB
    given = (
        "--system.sampler-memory keep --system.frozen-models card --system.kv-pool-tokens 10000 --system.gather update"
    )
    for reduce, gradients in [("micro_batch", 4 / 8), ("update", 4 / 8 + 4)]:
        found = plan("7b", f"--gpus 8 --gpu-memory-gib 200 --loss.kl-coef 0.1 {given} --system.reduce {reduce}")
        expected = dict(weights=4 / 8, gradients=gradients, optimizer=8 / 8, reference=2 / 8, sampler=2)
        assert {name: found["phases"]["update"][name] / gib for name in expected} == pytest.approx(expected)
    assert found["phases"]["rollout"]["kv_pool"] * GIB == 10000 * 28 * 2 * 4 * 128 * 2
    assert "gradients" not in found["phases"]["rollout"]
    assert found["peak_gib"] == pytest.approx(max(sum(phase.values()) for phase in found["phases"].values()))
    assert [(row["phase"], row["count"], row["bytes"] / model.num_parameters()) for row in found["traffic"]] == [
        ("reference", 29, 2),
        ("update", 29, 2),
        ("update", 29, 4),
        ("refresh", 29, 2),
    ]


def test_levers_are_pulled_only_when_they_are_needed(plan):
    roomy, tight, tighter = (plan("1.5b", f"sft-32gb --system.memory-limit-gib {gib}") for gib in (70, 28, 16))
    assert (roomy["system"]["activation_checkpointing"], roomy["system"]["optimizer_state"]) == (0, "card")
    assert tight["system"]["activation_checkpointing"] > 0
    assert (tight["system"]["optimizer_state"], tighter["system"]["optimizer_state"]) == ("card", "host")
    assert tighter["fits"]


def test_a_7b_model_fits_one_gpu_only_with_enough_host_memory(plan):
    flags = "grpo-7b --gpus 1 --rollout.prompts-per-step 16 --host-memory-gib"
    assert plan("7b", f"{flags} 128")["system"]["optimizer_state"] == "host"
    assert "--optim.state 8bit" in plan("7b", f"{flags} 80")["remedies"]


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ("--gpus 2 --gpu-memory-gib 40 --host-memory-gib 500", "4 such GPUs"),
        ("--algorithm sft --gpus 1 --gpu-memory-gib 40 --host-memory-gib 64", "32 such GPUs"),
        ("--gpus 1 --gpu-memory-gib 40 --system.sharding hybrid", "4 such GPUs"),
        ("--gpus 8 --system.memory-limit-gib 10", "--system.memory-limit-gib 0"),
        ("--gpus 8 --host-memory-gib 64 --run.keep-best 1 --data.eval-fraction 0.1", "32 such GPUs"),
        ("--gpus 8 --gpu-memory-gib 40 --rollout.max-new-tokens 100000", "--rollout.max-new-tokens"),
        ("--gpus 8 --gpu-memory-gib 40 --system.reduce update", "--system.reduce auto"),
        ("--gpus 2 --gpu-memory-gib 60 --system.optimizer-state card", "--optim.state 8bit"),
        ("--gpus 8 --host-memory-gib 64 --run.keep-best 0", "--run.keep-checkpoints 0"),
        (
            "--gpus 16 --gpus-per-node 2 --gpu-memory-gib 40 --host-memory-gib 40 --system.sharding hybrid",
            "--system.sh",
        ),
        ("--gpus 8 --gpu-memory-gib 40 --system.reduce update --system.kv-pool-tokens 2000000", "system.reduce, "),
        ("--algorithm sft --gpus 8 --data.max-tokens 400000", "--data.max-tokens"),
    ],
)
def test_every_remedy_works(plan, flags, kind):
    remedies = plan("7b", flags)["remedies"]
    assert any(remedy.startswith(kind) for remedy in remedies)
    for remedy in remedies:
        change = remedy
        if remedy.endswith("such GPUs"):
            change = re.sub(r"(, on )?(\d+) such GPUs", r" --gpus \2", remedy)
        elif remedy.endswith("all at auto"):
            change = " ".join(f"--{name} auto" for name in remedy.removesuffix(" all at auto").split(", "))
        assert plan("7b", f"{flags} {change}")["fits"]


def test_the_samplers_limit_is_named(qwen, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["plan", "--model.path", str(qwen / "72b"), "--gpus", "512"])
    assert "The sampler needs the whole model, 135.4 GiB, on each GPU" in capsys.readouterr().out


def test_no_plan_that_fits_is_faster_than_the_chosen_one(qwen):
    generator = random.Random(0)
    for gib in (24, 40, 80):
        setup = setup_of(qwen, "1.5b", "--algorithm ppo", Machine.described(2, 8, gib, 500))
        chosen = search.make_plan(setup)
        others = [
            dataclasses.replace(other, activation_checkpointing=generator.randint(0, 28))
            for other in generator.sample(list(search._candidates(setup)), 500)
        ]
        seconds = [sum(timing.step_seconds(setup, each).values()) for each in others if search.fits(setup, each)]
        assert search.fits(setup, chosen)
        assert sum(timing.step_seconds(setup, chosen).values()) <= min(seconds)


def test_older_gpus_get_fp16_and_the_portable_path(qwen):
    v100 = Machine("cuda", 8, 8, 31 * GIB, 60 * GIB, has_bf16=False, has_flash=False)
    chosen = search.make_plan(setup_of(qwen, "7b", "--algorithm sft", v100))
    assert (chosen.dtype, chosen.attention) == ("float16", "portable")
    for flag in ("dtype bfloat16", "attention flash"):
        with pytest.raises(search.UserError, match="A100 or a newer"):
            search.make_plan(setup_of(qwen, "7b", f"--system.{flag}", v100))


def test_settings_that_are_given_stand(plan):
    given = dict(sharding="hybrid", dtype="float16", attention="portable", gather="update", reduce="update")
    given |= dict(micro_batch_tokens=77, activation_checkpointing=3, decode_batch=5, kv_pool_tokens=6000)
    given |= dict(sampler_memory="release", optimizer_state="host", frozen_models="host", head_logits="keep")
    flags = " ".join(f"--system.{name.replace('_', '-')} {value}" for name, value in given.items())
    assert plan("1.5b", f"--gpus 16 --loss.kl-coef 0.1 {flags}")["system"] == given


def test_the_head_keeps_its_logits_only_where_that_saves_a_product_and_fits(plan):
    def chosen(flags):
        return plan("1.5b", f"--rollout.max-new-tokens 1024 {flags}")["system"]["head_logits"]

    assert chosen("") == "keep"
    assert chosen("--loss.entropy-coef 0.01") == chosen("--system.attention portable") == "recompute"
    assert chosen("--system.micro-batch-tokens 32768 --system.memory-limit-gib 24") == "recompute"


def test_a_large_step_needs_no_more_on_the_gpu_since_it_is_packed_piece_by_piece(train, monkeypatch):
    batches, alive = [], []

    def watched(*arguments):
        alive.append(sum(batch() is not None for batch in batches))
        batches.append(weakref.ref(batch := pack(*arguments)))
        return batch

    monkeypatch.setattr(sharded, "pack", watched)
    [line] = train("--run.steps", 1, "--system.micro-batch-tokens", 1, "--loss.kl-coef", 0.1).steps
    assert (line["micro_batches"], max(alive)) == (12, 1)


def test_under_a_high_limit_the_batch_is_wider_than_the_cache_holds_at_full_length(plan):
    system = plan("1.5b", "--rollout.max-new-tokens 16384 --system.memory-limit-gib 40")["system"]
    assert system["decode_batch"] > 4 * system["kv_pool_tokens"] / 16384


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--gpu-memory 40", "Did you mean --gpu-memory-gib?"),
        ("--system.kv-pool-tokens 100", "Raise it to 2048"),
    ],
)
def test_a_mistake_is_named(tmp_path, capsys, flags, said):
    transformers.MistralConfig().save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["plan", "--model.path", str(tmp_path), *flags.split()])
    assert said in capsys.readouterr().err


def test_a_plan_warns_of_episodes_beyond_the_context_as_a_run_does(folder, capsys):
    for new_tokens, warns in [(8, False), (600, True)]:
        main(f"plan --model.path {folder} --data.max-prompt-tokens 8 --rollout.max-new-tokens {new_tokens}".split())
        assert ("the policy was made for 512" in capsys.readouterr().out) == warns


def test_lora_holds_one_base_for_the_policy_the_critic_the_reference_and_the_sampler(plan):
    found = plan("7b", "--algorithm ppo --lora.rank 32 --gpus 8")
    rollout = found["phases"]["rollout"]
    assert rollout["base"] == pytest.approx(7_615_616_512 * 2 / GIB)
    assert rollout["critic"] + rollout["reference"] + rollout["sampler"] < 1
    adapter_bytes = 80_740_352 * 2  # as PEFT counts them
    assert [row["bytes"] for row in found["traffic"] if row["phase"] == "refresh"] == [adapter_bytes]


@pytest.mark.parametrize("flags", ["--algorithm sft", "--rollout.weights int8"])
def test_a_base_that_the_sampler_cannot_use_is_sharded(plan, flags):
    base = plan("7b", f"{flags} --lora.rank 32 --gpus 8")["phases"]["update"]["base"]
    assert base == pytest.approx(7_615_616_512 * 2 / 8 / GIB)


def test_the_recipes_for_larger_models_fit_and_a_refusal_leads_to_them(plan):
    assert plan("7b", "lora-7b --gpu-memory-gib 24")["decoding_at_once"] == 32
    assert plan("32b", "lora-7b")["fits"]
    assert plan("32b", "grpo-32b --gpus 16")["decoding_at_once"] == 16
    exact = plan("32b", "grpo-32b --gpus 16 --rollout.weights exact")
    assert exact["cause"].startswith("The most goes to the sampler's whole copy of the model, 61.0 GiB")
    assert exact["remedies"] == ["--rollout.weights int8", "--lora.rank 32"]
    assert plan("32b", "grpo-32b --gpus 16 --rollout.weights exact --lora.rank 32")["fits"]
    assert "--rollout.weights int8, on 8 such GPUs" in plan("32b", "lora-7b --gpu-memory-gib 64 --gpus 2")["remedies"]
    assert plan("32b", "lora-7b --gpu-memory-gib 64 --gpus 8 --rollout.weights int8")["fits"]
    [both] = [text for text in plan("32b", "--gpus 8 --gpu-memory-gib 64")["remedies"] if "lora" in text]
    assert (
        both == "--lora.rank 32 --rollout.weights int8" and plan("32b", f"--gpus 8 --gpu-memory-gib 64 {both}")["fits"]
    )


def test_a_plan_warns_if_few_of_a_steps_sequences_decode_at_once(plan):
    flags = "--rollout.max-new-tokens 1000 --data.max-prompt-tokens 100 --system.kv-pool-tokens"
    few, enough = (plan("1.5b", f"{flags} {tokens}") for tokens in (8100 + 3100, 8 * 8100))
    assert (few["decoding_at_once"], enough["decoding_at_once"]) == (11, 64)
    [warning] = few["warnings"]
    assert warning.startswith("only 11 of a rank's 256 sequences") and warning.endswith("Raise system.kv_pool_tokens.")
    assert not enough["warnings"]


@pytest.mark.parametrize(
    ("flags", "advice", "changes"),
    [
        ("--system.decode-batch 4", "Raise system.decode_batch", ["--system.decode-batch 64"]),
        ("--gpus 4 --gpu-memory-gib 40", "LoRA or an 8-bit sampler", ["--lora.rank 32", "--rollout.weights int8"]),
        (
            "--lora.rank 32 --gpu-memory-gib 24",
            "more GPU memory, or a lower rollout.max_new_tokens",
            ["--gpu-memory-gib 40", "--rollout.max-new-tokens 512"],
        ),
    ],
)
def test_the_advice_on_a_thin_batch_widens_it(plan, flags, advice, changes):
    flags += " --rollout.max-new-tokens 8192"
    thin = plan("7b", flags)
    assert advice in thin["warnings"][-1]
    assert all(plan("7b", f"{flags} {change}")["decoding_at_once"] > thin["decoding_at_once"] for change in changes)
