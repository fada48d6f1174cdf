"""Several ranks over real NCCL. They take a GPU each where there are enough, and share otherwise: see `on_gpus.py`.

In fp32 a run on several ranks has to equal the run on one, sample for sample. In bf16, on the fast path, rounding
can change a sample, so there SFT is held against one rank, and RL against the plain loop on transformers.
"""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from tests import jobs, plain, tiny
from tests.engine import audit
from tests.engine.faults import FLAGS, Fault, verdicts

pytestmark = pytest.mark.gpu
shares_launches = pytest.mark.xdist_group("nccl")

ON_GPUS = "-m", "tests.engine.on_gpus"
STALL_SECONDS = 20
SCHEDULES = {
    f"{gather}-{reduce}": f"--system.gather {gather} --system.reduce {reduce} --system.micro-batch-tokens 40"
    for gather, reduce in itertools.product(["update", "block"], ["update", "micro_batch"])
}
LEAN = SCHEDULES["block-micro_batch"]
FP32, BF16 = (f"--system.dtype {dtype} --run.export-dtype float32" for dtype in ("float32", "bfloat16"))
GRPO = "--loss.kl-coef 0.1 --run.save-every 1"
SFT = tiny.supervised("sft", "{here}")
PPO = (
    f"{LEAN} --algorithm ppo --critic.lr 1e-3 --optim.mini-batches 2 --run.steps 2 --run.save-every 1 "
    "--system.activation-checkpointing all --system.optimizer-state host --system.frozen-models host "
    "--system.sampler-memory release"
)
EVERYWHERE = {  # each with the patch from runs.py that it runs under
    **{f"fp32-{name}": (f"{FP32} {GRPO} {flags}", "record") for name, flags in SCHEDULES.items()},
    **{f"sft-{name}": (f"{BF16} {SFT} {flags}", None) for name, flags in SCHEDULES.items()},
    "fp32-ppo": (f"{FP32} {PPO}", "record"),
}
SMALLER = {
    "lora": "--lora.rank 4",
    "int8": f"{LEAN} --rollout.weights int8 --system.sampler-memory release",
    "lora-int8": f"{LEAN} --lora.rank 4 --rollout.weights int8",
}
RUNS = {
    1: EVERYWHERE,
    2: EVERYWHERE | {f"bf16-{name}": (f"{BF16} {GRPO} {flags}", None) for name, flags in SCHEDULES.items()},
    "2 smaller": {name: (f"{BF16} {GRPO} {flags}", "record") for name, flags in SMALLER.items()},
    3: EVERYWHERE
    | {
        "bf16-ppo": (f"{BF16} {PPO}", None),
        "partial": (f"{BF16} {GRPO} {LEAN} --rollout.extra-groups 5 --rollout.max-staleness 2 --run.steps 5", "record"),
        "fp16": (f"{SFT} {LEAN} --system.dtype float16 --system.attention portable --run.export-dtype float32", None),
    },
    "hybrid": {name: (f"{flags} --system.sharding hybrid", patch) for name, (flags, patch) in EVERYWHERE.items()},
}
WORLD_SIZES = {2: 2, 3: 3, "hybrid": 4}
GRPO_PHASES = ["rollout", "exchange", "reference", "refresh"]


@pytest.fixture(scope="module")
def launches(tmp_path_factory, folder):
    """The folder that holds the runs, for each key of `RUNS`. The launches run side by side."""
    folders, started = {key: tmp_path_factory.mktemp("nccl") for key in RUNS}, []
    with contextlib.ExitStack() as stack:
        for key, here in folders.items():
            recipe = tiny.write_recipe(here, folder)
            runs = [
                ([str(recipe), "--run.dir", str(here / name), *flags.replace("{here}", str(here)).split()], patch)
                for name, (flags, patch) in RUNS[key].items()
            ]
            (here / "runs.json").write_text(json.dumps(runs))
            program = *ON_GPUS, "tests.engine.runs", here / "runs.json"
            if key == "hybrid":
                started += stack.enter_context(jobs.start_two_nodes(2, *program, gpu=True))
            else:
                started.append(stack.enter_context(jobs.start(2 if key == "2 smaller" else key, *program, gpu=True)))
        for job in started:
            assert job.wait(900).code == 0
    assert sum(job.output.count(" on cuda, ") for job in started) == sum(map(len, RUNS.values()))
    return folders


def assert_close_in_16_bits(several, one, folder):
    for line, expected in zip(several.steps, one.steps, strict=True):
        assert line["loss"] == pytest.approx(expected["loss"], abs=1e-2)
        assert line["grad_norm"] == pytest.approx(expected["grad_norm"], rel=3e-2)
    assert tiny.error(several.change_from(folder), one.change_from(folder)) < tiny.CHANGE_TOLERANCE["cuda"]


def assert_follows_the_plain_loop(run, folder):
    run.assert_follows(plain.replay(run, folder), folder, "cuda")


@shares_launches
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("key", WORLD_SIZES)
def test_several_ranks_equal_one_and_issue_what_the_schedule_says(launches, folder, key, schedule):
    several, one = (tiny.Run(launches[launch] / f"fp32-{schedule}") for launch in (key, 1))
    several.assert_same(one, folder)
    audit.assert_as_scheduled(several, WORLD_SIZES[key], GRPO_PHASES)
    assert_close_in_16_bits(*(tiny.Run(launches[launch] / f"sft-{schedule}") for launch in (key, 1)), folder)


@shares_launches
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_grpo_on_the_fast_path_equals_the_plain_loop(launches, folder, schedule):
    run = tiny.Run(launches[2] / f"bf16-{schedule}")
    assert_follows_the_plain_loop(run, folder)
    assert max(line["logprob_gap"] for line in run.steps) < 5e-2


@shares_launches
@pytest.mark.parametrize("key", WORLD_SIZES)
def test_ppo_with_every_memory_lever_equals_one_rank(launches, folder, key):
    several, one = (tiny.Run(launches[launch] / "fp32-ppo") for launch in (key, 1))
    several.assert_same(one, folder)
    assert tiny.error(several.critic_change_from(folder), one.critic_change_from(folder)) < 1e-3
    audit.assert_as_scheduled(several, WORLD_SIZES[key], [*GRPO_PHASES, "critic", "policy", "critic_update"])


@shares_launches
def test_ppo_with_every_memory_lever_on_the_fast_path(launches, folder):
    assert_follows_the_plain_loop(tiny.Run(launches[3] / "bf16-ppo"), folder)


@shares_launches
@pytest.mark.parametrize("name", SMALLER)
def test_lora_and_the_8_bit_sampler_equal_the_plain_loop(launches, folder, name):
    run = tiny.Run(launches["2 smaller"] / name)
    assert_follows_the_plain_loop(run, folder)
    assert max(line["logprob_gap"] for line in run.steps) < 5e-2
    audit.assert_as_scheduled(run, 2, GRPO_PHASES)


@shares_launches
def test_fp16_on_the_portable_path(launches, folder):
    assert_close_in_16_bits(tiny.Run(launches[3] / "fp16"), tiny.Run(launches[1] / "sft-block-micro_batch"), folder)


@shares_launches
def test_partial_rollouts_train_on_every_prompt_once(launches, folder):
    run = tiny.Run(launches[3] / "partial")
    assert sorted(sample["group"] for sample in run.samples) == sorted([*range(20)] * 3)
    assert any(line["staleness"] for line in run.steps)
    assert_follows_the_plain_loop(run, folder)
    audit.assert_as_scheduled(run, 3, GRPO_PHASES)


@pytest.fixture(scope="module")
def resumed_on_two(launches, tmp_path_factory):
    """One launch of two ranks redoes the last step of two runs of three ranks. Gives their folder, and the job."""
    here, runs = tmp_path_factory.mktemp("resumed"), []
    for name, last_checkpoint in [("fp32-block-update", "step-000003"), ("bf16-ppo", "step-000002")]:
        path = shutil.copytree(launches[3] / name, here / name)
        shutil.rmtree(path / "model")
        shutil.rmtree(path / "checkpoints" / last_checkpoint)
        runs.append(([str(path / "config.toml"), "--run.dir", str(path)], None))
    (here / "runs.json").write_text(json.dumps(runs))
    return here, jobs.torchrun(2, *ON_GPUS, "tests.engine.runs", here / "runs.json", gpu=True)


@shares_launches
def test_a_checkpoint_of_three_ranks_resumes_on_two(launches, resumed_on_two, folder):
    here, job = resumed_on_two
    assert "resuming from step 2" in job.output and (here / "fp32-block-update/model").exists(), job.output
    tiny.Run(here / "fp32-block-update").assert_same(tiny.Run(launches[1] / "fp32-block-update"), folder)


@shares_launches
def test_a_bf16_checkpoint_of_three_ranks_resumes_on_two(resumed_on_two, folder):
    here, job = resumed_on_two
    assert job.code == 0 and "resuming from step 1" in job.output, job.output
    assert_follows_the_plain_loop(tiny.Run(here / "bf16-ppo"), folder)


def planted(recipe, rank, kind, place, *flags):
    """A fault, and the arguments with which torchrun runs it over NCCL."""
    fault = Fault(recipe, rank, kind, place, "--system.stall-seconds", STALL_SECONDS, *BF16.split(), *flags)
    return fault, (*ON_GPUS, *fault.program[1:])


@pytest.mark.parametrize(("place", "phase"), [("sampling", "rollout"), ("backward", "update"), ("save", "save")])
@pytest.mark.parametrize(
    ("kind", "verb", "rank"), [("raise", "failed", 1), ("kill", "died", 0), ("stop", "stalled", 1)]
)
def test_a_faulty_rank_is_named_and_a_restart_finishes_the_run(recipe, folder, place, phase, kind, verb, rank):
    fault, program = planted(recipe, rank, kind, place, "--run.steps", 4)
    with jobs.start(2, "--max-restarts=1", *program, gpu=True) as job:
        assert job.wait(600).code == 0
        [verdict] = verdicts(job)
        hits_the_whole_process = place == "save" and kind != "raise"  # wherever training has got to by then
        assert verdict.startswith(f"rank {rank} {verb} in " + ("" if hits_the_whole_process else f"{phase} at step 3"))
    assert (fault.folder / "watchdog.txt").stat().st_mtime - fault.struck()[0] < STALL_SECONDS + 45
    run = tiny.Run(fault.folder)
    assert [line["step"] for line in run.metrics] == list(range(5))
    assert_follows_the_plain_loop(run, folder)


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """One pass launches more kernels than CUDA will queue, so a rank that waits for another blocks in a launch."""
    return tiny.write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=32)


def endless_sft(here, model):
    flags = f"{tiny.supervised('sft', here)} --model.path {model} --run.steps 100000 --run.keep-checkpoints 0"
    return [*flags.split(), "--data.eval"]


def steps_logged(run_folder):
    return (run_folder / "metrics.jsonl").read_text().count("\n") if (run_folder / "metrics.jsonl").exists() else 0


@pytest.mark.parametrize("trial", range(10))
def test_a_rank_that_is_stopped_at_any_moment_is_named(recipe, tmp_path, deep_model, trial):
    world_size, rank = [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2)][trial % 5]
    flags = *FLAGS, *LEAN.split(), *endless_sft(tmp_path, deep_model), "--system.stall-seconds", STALL_SECONDS
    program = *ON_GPUS, "minirl", "train", recipe, *flags, "--run.dir", tmp_path / "run"
    with jobs.start(world_size, *program, gpu=True) as job:
        jobs.wait_until(lambda: steps_logged(tmp_path / "run") or job.code is not None, 600)
        time.sleep(random.Random(trial).uniform(0, 2))
        environments = {int(pid): Path(f"/proc/{pid}/environ").read_bytes().split(b"\0") for pid in job.children()}
        [pid] = (pid for pid, variables in environments.items() if f"RANK={rank}".encode() in variables)
        os.kill(pid, signal.SIGSTOP)
        [verdict] = verdicts(job.wait(STALL_SECONDS + 45))
        assert verdict.startswith(f"rank {rank} stalled in ")


@pytest.mark.parametrize(("kind", "rank"), [("sleep", 1), ("spin", 0)])
def test_a_rank_that_hangs_is_named_while_the_other_blocks_in_cuda(recipe, tmp_path, deep_model, kind, rank):
    _, program = planted(recipe, rank, kind, "forward", *endless_sft(tmp_path, deep_model))
    with jobs.start(2, *program, gpu=True) as job:
        assert verdicts(job.wait(600)) == [f"rank {rank} stalled in update at step 3"]
        assert f"planted_{kind}" in job.output


def test_after_an_nccl_error_a_restart_outlives_torchs_abort_timer(recipe, tmp_path, folder, monkeypatch):
    timer_seconds, port = 10, jobs.free_port()
    monkeypatch.setenv("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", str(timer_seconds))
    fault, program = planted(recipe, 1, "kill", "forward", *endless_sft(tmp_path, folder))
    flags = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}", "--max-restarts=1"
    with (
        jobs.Job(*flags, "--node-rank=0", *program, gpu=True) as first,
        jobs.Job(*flags, "--node-rank=1", *program, gpu=True) as second,
    ):
        jobs.wait_until(fault.marker.exists, 600)
        store = dist.TCPStore("127.0.0.1", port)
        jobs.wait_until(lambda: store.check(["exception_dump"]), 30)  # so NCCL has had its error
        jobs.wait_until(lambda: first.output.count(" on cuda, ") == 2, 300)
        time.sleep(4 * timer_seconds)
        steps = steps_logged(fault.folder)
        jobs.wait_until(lambda: steps_logged(fault.folder) > steps, 120)
        assert verdicts(first, second) == ["rank 1 died in update at step 3"]


def test_a_wrong_interface_ends_the_start_and_the_advice_on_it_works(recipe, tmp_path, monkeypatch):
    flags = *FP32.split(), "--run.steps", 1, "--run.dir", tmp_path / "run"
    program = *ON_GPUS, "minirl", "train", recipe, *flags
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "no-such-interface")
    with jobs.start(2, *program, gpu=True) as job:
        assert job.wait().code != 0
        assert len(verdicts(job)) == 1
        assert "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME" in job.output

    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    with jobs.start(2, *program, gpu=True) as job:
        assert job.wait(600).code == 0
        assert " on cuda, " in job.output
    assert tiny.Run(tmp_path / "run").steps[0]["grad_norm"] > 0
