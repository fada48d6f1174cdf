"""Real processes that fail, freeze or are told to stop. Each job ends soon, names the cause, and resumes."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny
from tests.engine.faults import BUSY, FLAGS, STALL_SECONDS, Fault, verdicts
from tests.jobs import start, start_two_nodes, torchrun, wait_until

# These mostly wait. As a group they start first, and take one worker while the others keep the cores busy.
pytestmark = [pytest.mark.usefixtures("short_completions"), pytest.mark.xdist_group("faults")]


@pytest.fixture
def assert_resumes(train, unbroken, folder, capsys):
    def check(from_steps):
        resumed = train(*FLAGS)
        assert int(re.search(r"resuming from step (\d+)", capsys.readouterr().out)[1]) in from_steps
        resumed.assert_same(unbroken(*FLAGS), folder)
        assert sorted(path.name for path in (resumed.path / "checkpoints").iterdir()) == ["step-000005", "step-000006"]

    return check


# The tests of restarts and of two nodes add a death and a sleep in the backward pass, and a stop while sampling.
@pytest.mark.parametrize(
    ("kind", "verb", "rank", "place", "phase"),
    [
        ("raise", "failed", 1, "backward", "update"),
        ("raise", "failed", 1, "save", "save"),
        ("kill", "died", 0, "sampling", "rollout"),
        ("sleep", "stalled", 1, "sampling", "rollout"),
        ("sleep", "stalled", 1, "save", "save"),
        ("stop", "stalled", 1, "save", "save"),
    ],
)
def test_a_faulty_rank_is_named(recipe, assert_resumes, place, phase, kind, verb, rank):
    fault = Fault(recipe, rank, kind, place)
    job = torchrun(2, *fault.program)
    fault.assert_ended_in_time(job)
    [verdict] = verdicts(job)
    if (kind, place) == ("stop", "save"):  # this hits the whole process, wherever training has got to
        assert verdict.startswith(f"rank {rank} {verb} in ")
    else:
        assert verdict == f"rank {rank} {verb} in {phase} at step 3"
    report = (fault.folder / "watchdog.txt").read_text()
    assert report.partition("\n")[2].strip() in job.output
    assert len(re.findall(r"^[01] .*(alive|failed|died|frozen)$", report, re.MULTILINE)) == 2
    assert (f"planted_{kind}" in report) == (kind in ("raise", "sleep"))
    assert_resumes([2] if place == "save" else [1, 2])


@pytest.mark.parametrize(
    ("kind", "place", "verb"), [("stop", "joining", "stalled"), ("interrupt", "loading", "failed")]
)
def test_a_fault_before_the_first_step_is_named(recipe, kind, place, verb):
    fault = Fault(recipe, 1, kind, place)
    job = torchrun(2, *fault.program)
    fault.assert_ended_in_time(job)
    assert verdicts(job) == [f"rank 1 {verb} in start at step 0"]
    assert verdicts(job)[0] in (fault.folder / "watchdog.txt").read_text()


@pytest.mark.parametrize(("kind", "verb"), [("busy_wait", "stalled"), ("raise", "failed")])
def test_a_start_that_cannot_connect_ends_and_names_the_settings(recipe, kind, verb):
    fault = Fault(recipe, 1, kind, "joining", "--system.stall-seconds", 0)
    job = torchrun(2, "--max-restarts=3", *fault.program)  # the fault strikes once, so a restart would succeed
    fault.assert_ended_in_time(job)
    [verdict] = verdicts(job)
    assert verdict.endswith(f"{verb} in start at step 0")
    assert "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME" in (fault.folder / "watchdog.txt").read_text()


@pytest.mark.parametrize(("absent_in", "succeeds"), [(0, False), (1, True)])
def test_a_rank_that_never_joins_is_worth_a_restart_only_if_the_job_once_connected(absent_in, succeeds):
    job = torchrun(2, "--max-restarts=2", "-m", "tests.engine.absent", absent_in)
    assert len(re.findall(r"rank 1 did not join the job.*--rdzv-endpoint", job.output)) == 1
    assert (job.code == 0, "will not restart" not in job.output) == (succeeds, succeeds), job.output


def test_a_rank_that_waits_with_the_gil_is_not_blamed(recipe):
    fault = Fault(recipe, 1, "sleep", "forward")
    job = torchrun(2, *fault.program)
    assert verdicts(job) == ["rank 1 stalled in reference at step 3"]
    assert re.search(r"^0 .* silent$", job.output, re.MULTILINE)


@pytest.mark.parametrize("kind", ["kill", "interrupt"])
def test_a_watchdog_does_not_outlive_ranks_that_never_reached_it(recipe, kind):
    fault = Fault(recipe, 0, kind, "socket", "--system.stall-seconds", 0)
    job = torchrun(2, *fault.program)
    fault.assert_ended_in_time(job)
    assert verdicts(job) == ["rank 0 died in start at step 0"]


def test_a_console_that_nobody_reads_blocks_neither_training_nor_a_save_nor_the_verdict(recipe):
    run = recipe.parent / "run"
    command = [sys.executable, "-m", "minirl", "train", recipe, "--run.dir", run, "--run.steps", "100000", *BUSY]
    command += ["--run.save-every", "10"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    unread, console = os.pipe()
    os.write(console, bytes(fcntl.fcntl(console, fcntl.F_SETPIPE_SZ, 4096)))
    with subprocess.Popen(command, cwd=tiny.ROOT, env=environment, stdout=console, stderr=console) as process:
        try:
            wait_until(lambda: list(run.glob("checkpoints/step-000010")))
            process.send_signal(signal.SIGSTOP)
            assert process.wait(60) == -signal.SIGKILL
        finally:
            process.kill()
            os.close(unread)
            os.close(console)
    assert "rank 0 stalled in " in (run / "watchdog.txt").read_text()


def test_a_lone_rank_that_holds_the_gil_gives_its_stack(recipe):
    fault = Fault(recipe, 0, "spin", "sampling")
    job = torchrun(1, *fault.program)
    fault.assert_ended_in_time(job)
    assert verdicts(job) == ["rank 0 stalled in rollout at step 3"]
    assert "planted_spin" in job.output


def test_a_save_that_stalls_is_noticed_while_training_goes_on(recipe):
    fault = Fault(recipe, 1, "sleep", "only save", "--run.steps", 100_000, "--run.save-every", 3)
    job = torchrun(2, *fault.program)
    fault.assert_ended_in_time(job)
    assert verdicts(job) == ["rank 1 stalled in save at step 3"]
    assert len(tiny.Run(fault.folder).steps) > 6


def test_a_full_disk(recipe, assert_resumes):
    fault = Fault(recipe, 1, "full_disk", "save")
    job = torchrun(2, *fault.program)
    fault.assert_ended_in_time(job)
    assert len(re.findall("error: On rank 1: Cannot save .* step 3 .*: No space left on device", job.output)) == 1
    assert sorted(path.name for path in (fault.folder / "checkpoints").iterdir()) == ["step-000001", "step-000002"]
    assert_resumes([2])


def test_ranks_end_when_torchrun_is_killed(recipe):
    fault = Fault(recipe, 1, "kill_node", "sampling", "--system.stall-seconds", 0)
    job = torchrun(2, *fault.program)
    fault.assert_ended_in_time(job)
    assert "torchrun is gone" in job.output


def test_a_torchrun_that_never_collects_its_dead_ranks_is_ended(recipe):
    fault = Fault(recipe, 0, "stop_torchrun", "sampling")
    job = torchrun(1, *fault.program)
    assert (job.code, verdicts(job)) == (-signal.SIGKILL, ["rank 0 died in rollout at step 3"])


def imports_torch(pid):
    is_a_rank = "distributed.run" not in Path(f"/proc/{pid}/cmdline").read_text()  # and no longer a fork of torchrun
    return is_a_rank and "libtorch" in Path(f"/proc/{pid}/maps").read_text()


def test_ranks_end_when_torchrun_is_killed_while_they_import_torch(recipe):
    with start(2, "train.py", recipe, "--run.dir", recipe.parent / "run", fresh=True) as job:
        wait_until(lambda: sum(map(imports_torch, job.children())) == 2)
        job.process.kill()
        job.wait()
    assert not (recipe.parent / "run").exists()


def test_a_save_that_a_signal_began_outlives_torchrun(recipe):
    fault = Fault(recipe, 1, "stop_and_kill_node", "sampling", "--run.save-every", 0)
    job = torchrun(2, *fault.program)
    assert verdicts(job) == []
    assert [path.name for path in (fault.folder / "checkpoints").iterdir()] == ["step-000002"]


def test_a_long_tail_is_no_stall(recipe):
    flags = "--run.steps", 3, "--rollout.max-new-tokens", 20, "--data.eval"
    job = torchrun(2, *Fault(recipe, 1, "long_tail", "sampling", *flags).program)
    assert (job.code, verdicts(job)) == (0, []), job.output
    line = tiny.Run(recipe.parent / "run").steps[-1]
    assert line["seconds"] > 3 * STALL_SECONDS
    assert min(line["decode_seconds"], line["rank_wait_seconds"]) > line["seconds"] / 3  # each is one rank of two


@pytest.mark.parametrize(
    ("number", "to"), [(signal.SIGTERM, "torchrun"), (signal.SIGINT, "all"), (signal.SIGUSR1, "the other rank")]
)
def test_a_signal_saves_in_the_middle_of_a_long_rollout(recipe, train, capsys, number, to):
    flags = "--run.save-every", 0, "--rollout.max-new-tokens", 300, "--run.steps", 3, "--data.eval"
    fault = Fault(recipe, 1, "long_tail", "sampling", *flags)
    with start(2, *fault.program) as job:
        _, slow = fault.struck()
        [other] = {int(pid) for pid in job.children()} - {slow}
        for pid in {"torchrun": [job.process.pid], "all": [other, slow, job.process.pid]}.get(to, [other]):
            os.kill(pid, number)
        fault.assert_ended_in_time(job.wait())
    assert verdicts(job) == []
    assert [path.name for path in (fault.folder / "checkpoints").iterdir()] == ["step-000002"]
    assert [line["step"] for line in train(*FLAGS, *flags).steps] == [1, 2, 3]
    assert "resuming from step 2" in capsys.readouterr().out


def test_restarts_carry_a_job_through_a_lost_rank_to_the_same_bits(recipe, folder, tmp_path):
    fault = Fault(recipe, 1, "kill", "backward")
    job = torchrun(2, "--max-restarts=1", *fault.program, fresh=True)
    assert job.code == 0, job.output
    assert verdicts(job) == ["rank 1 died in update at step 3"]
    assert "resuming from step" in job.output
    assert torchrun(2, *fault.program, "--run.dir", tmp_path / "unbroken").code == 0
    tiny.Run(fault.folder).assert_same(tiny.Run(tmp_path / "unbroken"), folder, exactly=True)


def test_a_run_killed_on_two_ranks_resumes_on_three(recipe, unbroken, folder, tmp_path):
    fault = Fault(recipe, 1, "kill", "save")
    killed = torchrun(2, *fault.program)
    [verdict] = verdicts(killed)
    assert killed.code != 0 and verdict.startswith("rank 1 died in ")  # wherever training had got to
    assert (fault.folder / "checkpoints" / "step-000003.partial").exists()
    moved = shutil.move(fault.folder, tmp_path / "moved")
    job = torchrun(3, "train.py", recipe, *FLAGS, "--run.dir", moved)
    assert "resuming from step 2" in job.output
    tiny.Run(moved).assert_same(unbroken(*FLAGS), folder)


@pytest.mark.parametrize(("rank", "kind", "verb"), [(3, "sleep", "stalled"), (0, "kill", "died")])
def test_two_nodes_reach_one_verdict(recipe, rank, kind, verb):
    fault = Fault(recipe, rank, kind, "backward", "--system.sharding", "hybrid")
    with start_two_nodes(2, *fault.program) as jobs:
        fault.assert_ended_in_time(*(job.wait() for job in jobs))
    assert verdicts(*jobs) == [f"rank {rank} {verb} in update at step 3"]


def test_two_nodes_reach_one_verdict_though_one_watchdog_is_slow_to_start(recipe):
    fault = Fault(recipe, 0, "raise", "joining")
    with start_two_nodes(1, *fault.program) as jobs:
        fault.assert_ended_in_time(*(job.wait() for job in jobs))
    assert verdicts(*jobs) == ["rank 0 failed in start at step 0"]


@pytest.mark.parametrize(
    ("ranks", "rank", "place"),
    [(1, 1, "socket"), (2, 3, "watched"), (1, 0, "loading")],
    ids=["before the ranks connect", "while the watchdogs connect", "with the store, while the models load"],
)
def test_a_death_as_two_nodes_start_ends_both_and_blames_no_other_rank(recipe, ranks, rank, place):
    fault = Fault(recipe, rank, "kill", place, "--system.stall-seconds", 20)
    with start_two_nodes(ranks, *fault.program) as jobs:
        fault.assert_ended_in_time(*(job.wait(90) for job in jobs))
    assert {verdict.split()[1] for verdict in verdicts(*jobs)} == {str(rank)}


def test_a_node_that_freezes_before_its_first_post_is_named_by_the_other(recipe):
    fault = Fault(recipe, 1, "freeze_node", "joining")
    with start_two_nodes(1, *fault.program) as jobs:
        _, frozen = fault.struck()
        [healthy] = [job for job in jobs if frozen not in job.processes()]
        fault.assert_ended_in_time(healthy.wait())
    assert verdicts(healthy) == ["rank 1 stalled in start at step 0"]


def test_restarts_carry_two_nodes_through_a_frozen_rank(recipe, unbroken, folder):
    fault = Fault(recipe, 1, "stop", "sampling")
    with start_two_nodes(1, "--max-restarts=2", *fault.program) as jobs:
        assert [job.wait().code for job in jobs] == [0, 0]
    assert verdicts(*jobs) == ["rank 1 stalled in rollout at step 3"]
    tiny.Run(fault.folder).assert_same(unbroken(*FLAGS), folder)


def test_a_compiler_that_a_stop_signal_has_broken_is_a_stall(recipe, assert_resumes):
    fault = Fault(recipe, 0, "stop_in_compiler", "sampling")
    job = torchrun(1, *fault.program)
    fault.assert_ended_in_time(job)
    assert verdicts(job) == ["rank 0 stalled in rollout at step 3"]
    assert_resumes([2])


def test_a_slow_download_compile_tuning_reward_trace_and_save_are_no_stalls(recipe, hub, tmp_path):
    slow = STALL_SECONDS + 2
    (tmp_path / "reward.py").write_text(
        f"import time\nwaits = [{slow}]\ndef even(completion): time.sleep(waits.pop() if waits else 0); return 1"
    )
    flags = *BUSY, "--run.dir", tmp_path / "run", "--run.trace-step", 2, "--data.eval"
    job = torchrun(2, "-m", "tests.engine.slow", slow, hub.url, recipe, *flags)
    assert (job.code, verdicts(job)) == (0, []), job.output
    run = tiny.Run(tmp_path / "run")
    assert run.steps[0]["seconds"] > 3 * slow
    assert (run.path / "trace.json").exists()
    assert (run.path / "model").stat().st_mtime - (run.path / "metrics.jsonl").stat().st_mtime > slow


@pytest.mark.gpu
def test_a_gpu_that_has_stopped_is_a_stall_however_far_its_host_runs_ahead(recipe):
    fault = Fault(recipe, 0, "busy_gpu", "backward", "--system.stall-seconds", 12)
    job = torchrun(1, *fault.program, gpu=True)
    assert verdicts(job) == ["rank 0 stalled in update at step 3"], job.output
    fault.assert_ended_in_time(job)
