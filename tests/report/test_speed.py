"""A step's time goes to the right accounts, and its arithmetic is counted as torch counts it."""

import json
import time

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from minirl.engine.learner import Learner
from minirl.engine.optimizer import Optimizer
from minirl.engine.sharded import ShardedModel
from minirl.model import attention
from minirl.report.speed import ACCOUNTS
from minirl.rollout.rewards import RewardCalls
from minirl.sampler.runner import Runner
from tests import tiny

DELAY = 0.3


def slow_down(monkeypatch, owner, method, seconds=DELAY):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: time.sleep(seconds) or original(*arguments))


def test_each_account_has_its_own_time_and_together_they_have_all(train, monkeypatch, device):
    delays = {"refresh": (Runner, "load"), "prefill": (Runner, "prefill"), "optimizer": (Optimizer, "step")}
    delays |= {"decode": (Runner, "decode"), "reward_wait": (RewardCalls, "wait"), "scoring": (ShardedModel, "run")}
    for owner, method in delays.values():
        slow_down(monkeypatch, owner, method)
    flags = "--run.steps 1 --rollout.max-new-tokens 1 --loss.kl-coef 0.1 --data.eval"
    began = time.perf_counter()
    [line] = train(*flags.split(), device=device).steps
    assert {name for name in [*delays, "backward"] if line[f"{name}_seconds"] < 0.95 * DELAY} == set()
    assert line["rank_wait_seconds"] == 0
    assert sum(line[f"{name}_seconds"] for name in ACCOUNTS) == pytest.approx(line["seconds"])
    assert line["seconds"] < time.perf_counter() - began
    assert (line["decode_batch"], line["tokens_per_second"]) == (12, pytest.approx(12 / line["seconds"]))


def test_flops_equal_torchs_count_for_transformers(folder):
    model_config, length = tiny.model_config_of(folder), 30
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        tiny.load_reference(folder)(torch.zeros(1, length, dtype=torch.long))
    by_module = {name: sum(counts.values()) for name, counts in counter.get_flop_counts().items()}
    rotation = sum(count for name, count in by_module.items() if name.endswith("rotary_emb"))
    keys_seen = length**2  # transformers masks afterwards
    assert model_config.flops(length, length, keys_seen) == by_module["Global"] - rotation
    assert attention.keys_seen([(3, [2, 1])]) == (1 + 2 + 3) + (4 + 5) + 4


def test_a_steps_flops_are_three_times_its_forward_pass(train, folder, tmp_path):
    rows = tiny.write_rows(tmp_path / "one.jsonl", [{"prompt": "w8 w9", "completion": "w10 w11 w12"}])
    [line] = train("--algorithm", "sft", "--data.train", rows, "--data.eval", "--run.steps", 1).steps
    fed = line["tokens"] - 1
    expected = 3 * tiny.model_config_of(folder).flops(fed, 4, fed * (fed + 1) / 2)
    assert line["tflops"] * 1e12 * line["seconds"] == pytest.approx(expected)
    assert 0 < line["mfu"] < 1


@pytest.mark.parametrize(
    ("owner", "method", "flags", "setting"),
    [
        (RewardCalls, "wait", "", "reward.workers"),
        (Runner, "load", "--system.sampler-memory release", "system.sampler_memory"),
        (ShardedModel, "run", "--system.activation-checkpointing all", "system.activation_checkpointing"),
    ],
)
def test_the_run_ends_with_the_setting_that_addresses_its_largest_waste(
    train, monkeypatch, capsys, owner, method, flags, setting
):
    slow_down(monkeypatch, owner, method)
    train(*flags.split(), "--run.steps", 2, "--rollout.max-new-tokens", 1, "--data.eval")
    [said] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("The largest waste")]
    assert setting in said


def test_the_advice_for_an_async_judge_names_its_concurrency(train, monkeypatch, capsys, tmp_path):
    (tmp_path / "judge.py").write_text("async def f(completion): return len(completion)")
    slow_down(monkeypatch, RewardCalls, "wait")
    train(
        "--reward.functions", f"{tmp_path}/judge.py:f", "--run.steps", 2, "--rollout.max-new-tokens", 1, "--data.eval"
    )
    assert "Raise reward.concurrency, or" in capsys.readouterr().out


ONE_STEP_STALE = "--rollout.max-new-tokens 400 --rollout.max-staleness 1"


@pytest.mark.parametrize(
    ("flags", "setting"),
    [
        ("--rollout.max-new-tokens 400", "A higher rollout.prompts_per_step"),
        ("--rollout.max-new-tokens 16384 --system.kv-pool-tokens 20000", "A higher rollout.prompts_per_step"),
        (f"{ONE_STEP_STALE} --rollout.extra-groups 1", "A higher rollout.prompts_per_step"),
        (f"{ONE_STEP_STALE} --rollout.extra-groups auto", "A higher rollout.prompts_per_step"),
        (f"{ONE_STEP_STALE} --rollout.extra-groups auto --system.decode-batch 3 --run.steps 2", "on average, of 24."),
        ("--rollout.max-new-tokens 100 --system.decode-batch 3", "system.decode_batch"),
        ("--rollout.max-new-tokens 100 --system.kv-pool-tokens 120", "system.kv_pool_tokens"),
    ],
)
def test_a_thin_decode_batch_is_put_down_to_its_cause(train, capsys, flags, setting):
    train(*flags.split(), "--data.eval", "--system.micro-batch-tokens", 512)
    assert setting in capsys.readouterr().out.splitlines()[-2]


@pytest.mark.parametrize(("cache_tokens", "evicts"), [(300, True), (5000, False)])
def test_prefill_is_a_waste_only_if_the_cache_had_no_room(train, tmp_path, monkeypatch, capsys, cache_tokens, evicts):
    (tmp_path / "talk.py").write_text("def reply(completion): return ' '.join(['w9'] * 60)")
    slow_down(monkeypatch, Runner, "prefill", seconds=0.1)
    flags = f"--environment.function {tmp_path}/talk.py:reply --environment.max-turns 4 --rollout.stop w"
    flags += " --rollout.max-new-tokens 200 --rollout.prompts-per-step 1 --run.steps 1 --data.eval"
    train(*flags.split(), "--system.kv-pool-tokens", cache_tokens)
    assert ("keys again that the KV cache had no room for" in capsys.readouterr().out) == evicts


def test_a_trace_that_cannot_be_written_is_said_and_stops_nothing(train, tmp_path, capsys):
    (tmp_path / "run" / "trace.json").mkdir(parents=True)
    assert len(train("--run.trace-step", 2).steps) == 3
    assert "trace could not be written" in capsys.readouterr().out


def test_a_trace_holds_one_step_and_changes_nothing(train, unbroken, folder):
    run = train("--run.trace-step", 2)
    names = [event.get("name") for event in json.loads((run.path / "trace.json").read_text())["traceEvents"]]
    assert names.count("step") == 1
    assert names.count("aten::_fused_adamw_") == 2  # for matrices, and for the rest
    run.assert_same(unbroken(), folder, exactly=True)


@pytest.mark.gpu
def test_the_host_never_waits_for_the_card_between_micro_batches_or_decode_steps(train, monkeypatch):
    torch.compiler.reset()
    calls = []

    def forbid_waiting(owner, method):
        original = getattr(owner, method)

        def strict(*arguments):
            torch.cuda.set_sync_debug_mode("error" if method in calls else "default")  # the first call compiles
            calls.append(method)
            try:
                return original(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        monkeypatch.setattr(owner, method, strict)

    for owner, method in [(Learner, "_backward"), (Runner, "decode"), (Runner, "prefill"), (Runner, "feed")]:
        forbid_waiting(owner, method)
    flags = "--algorithm gspo --optim.mini-batches 1 --optim.ppo-epochs 2 --system.micro-batch-tokens 60"
    run = train(*flags.split(), device="cuda")
    assert calls.count("_backward") == 3 * 2  # steps, and updates in each
    assert min(line["micro_batches"] for line in run.steps) > 1
