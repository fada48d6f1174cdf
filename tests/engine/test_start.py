"""What real nodes do to a start: missing GPUs, unreachable stores, limits on memory, and no compiler."""

import contextlib
import fcntl
import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from minirl import launch
from minirl.checkpoint import lease, tensor_files
from minirl.engine import rendezvous
from minirl.engine.ranks import Ranks
from minirl.engine.rendezvous import Rendezvous
from minirl.model import compiling
from minirl.model.weights import Weights
from minirl.planner import search
from minirl.utils import memory
from minirl.utils.errors import UserError
from tests import jobs


def meeting(rank, nodes, **others_say):
    """A rendezvous in which every other rank gives these values, by topic."""

    def gather(topic, value):
        return [value if other == rank else others_say[topic.replace(" ", "_")] for other in range(len(nodes))]

    return SimpleNamespace(rank=rank, nodes=nodes, gather=gather, address=("head", 1, ""))


@pytest.mark.parametrize(
    ("gpus", "nodes", "others", "their_problem", "failure", "expected"),
    [
        (0, [0, 1], 0, "", None, ("cpu", "")),
        (1, [0, 1], 1, "", None, ("cuda", "")),
        (0, [0, 1], 8, "", None, ("cpu", "sees no GPU")),
        (8, [0, 1], 0, "theirs", None, ("cpu", "theirs")),
        (1, [0, 0], 1, "", None, ("cpu", "1 GPUs for 2 ranks")),
        (1, [0], 0, "", "CUDA error: no kernel image is available for execution on the device\nMore", ("cpu", "V100")),
    ],
)
def test_all_ranks_take_a_gpu_or_none_does(monkeypatch, gpus, nodes, others, their_problem, failure, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=failure and RuntimeError(failure)))
    device, problem = rendezvous.choose_device(meeting(0, nodes, gpus=others, gpu_problem=their_problem))
    assert (device.type, bool(problem)) == (expected[0], bool(expected[1]))
    assert expected[1] in problem


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ({"gpus": 0}, "Check the driver, CUDA_VISIBLE_DEVICES"),
        ({"ranks_here": 2}, "Lower --nproc-per-node"),
        ({"failure": RuntimeError("CUDA-capable device(s) is/are busy")}, "that no other job holds the GPU"),
        ({"failure": RuntimeError("no kernel image is available")}, "Install a build of torch"),
    ],
)
def test_a_rank_takes_its_gpu_once_the_advised_fault_is_mended(monkeypatch, fault, advice):
    def choose(gpus=1, ranks_here=1, failure=None):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
        monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=failure))
        return rendezvous.choose_device(meeting(0, [0] * ranks_here + [1], gpus=1, gpu_problem=""))

    assert advice in choose(**fault)[1]
    assert choose() == (torch.device("cuda", 0), "")


@pytest.mark.parametrize(
    ("nodes", "to_store", "others", "expected"),
    [
        ([0, 0], None, None, "lo"),
        ([0, 1], "10.0.0.2", "127.0.0.1", "eth1"),
        ([0, 1], "127.0.0.1", "10.0.0.9", "eth1"),  # the store's own node, whose name means loopback to itself
        ([0, 1], "127.0.0.1", "127.0.0.1", "lo"),
        ([0, 1], "127.0.0.1", None, None),  # the other node has only IPv6
    ],
)
def test_gloo_listens_where_the_other_nodes_can_reach_it(monkeypatch, nodes, to_store, others, expected):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(rendezvous, "_address_towards", {"head": to_store, "10.0.0.9": "10.0.0.2"}.get)
    monkeypatch.setattr(rendezvous, "_interface_with", {"127.0.0.1": "lo", "10.0.0.2": "eth1"}.get)
    rendezvous.choose_gloo_interface(meeting(0, nodes, address=others))
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected


def test_the_users_interface_wins(monkeypatch):
    for given, expected in [({}, "lo"), ({"GLOO_SOCKET_IFNAME": "ib0"}, "ib0")]:
        monkeypatch.setattr(os, "environ", given)
        rendezvous.choose_gloo_interface(meeting(0, [0]))
        assert os.environ["GLOO_SOCKET_IFNAME"] == expected


def as_rank(monkeypatch, rank, world_size, port):
    variables = dict(RANK=rank, WORLD_SIZE=world_size, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    for name, value in (variables | {"TORCHELASTIC_USE_AGENT_STORE": True}).items():
        monkeypatch.setenv(name, str(value))


def test_a_restart_does_not_inherit_the_mark_of_an_nccl_error(monkeypatch):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    store.set("exception_dump", "1")
    as_rank(monkeypatch, 0, 1, store.port)
    Rendezvous.attend()
    assert not store.check(["exception_dump"])


def test_a_rank_that_never_comes_is_named(monkeypatch):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    as_rank(monkeypatch, 0, 2, store.port)
    monkeypatch.setattr(rendezvous, "_JOIN_SECONDS", 0.2)
    with pytest.raises(UserError, match=r"rank 1 did not join.*--rdzv-endpoint.*firewall"):
        Rendezvous.attend()


def test_ranks_join_once_all_have_started_with_an_address_that_they_reach(monkeypatch):
    def attend(*ranks):
        """Each rank is a thread with a client of its own. With no ranks, the store cannot be reached."""
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        as_rank(monkeypatch, 0, 2, store.port)
        joined = [(dist.TCPStore("127.0.0.1", store.port), rank, 2) for rank in ranks]

        def connect(*_, **__):
            if not joined:
                raise dist.DistNetworkError("unreachable")
            yield joined.pop()

        monkeypatch.setattr(dist, "rendezvous", connect)
        with ThreadPoolExecutor() as threads:
            return sorted(threads.map(lambda _: Rendezvous.attend().rank, ranks or [0]))

    with monkeypatch.context() as patch:
        patch.setattr(rendezvous, "_JOIN_SECONDS", 0.1)
        for ranks, problem in [([0], "rank 1 did not join"), ([], "could not join")]:
            with pytest.raises(UserError, match=f"{problem}.*every node has started.*which all nodes can reach"):
                attend(*ranks)
    assert attend(0, 1) == [0, 1]


def test_a_store_that_never_answers_ends_the_start(monkeypatch):
    assert rendezvous._JOIN_SECONDS + rendezvous._GRACE_SECONDS < 270
    program = (
        "from minirl import cli; from minirl.engine import rendezvous as r; r._JOIN_SECONDS = r._GRACE_SECONDS = 1"
    )
    with socket.create_server(("127.0.0.1", 0)) as mute:
        as_rank(monkeypatch, 1, 2, port := mute.getsockname()[1])
        ended = subprocess.run(
            [sys.executable, "-c", f"{program}; cli.main(['train'])"], capture_output=True, text=True
        )
    assert ended.returncode == 1
    assert re.search(rf"error: rank 1 could not join the job at 127.0.0.1:{port}.*--local-addr", ended.stderr)


def documented_commands_for_several_nodes():
    text = "".join(page.read_text() for page in [jobs.ROOT / "README.md", *sorted(jobs.ROOT.glob("docs/*.md"))])
    return [block for block in re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL) if "--nnodes" in block]


@pytest.mark.parametrize("command", documented_commands_for_several_nodes(), ids=["c10d", "static", "slurm"])
def test_a_documented_command_whose_other_nodes_never_come_ends_and_names_the_settings(command):
    name, seconds = re.search(r"--rdzv-conf (\w+)=(\d+)", command).groups()
    assert int(seconds) <= {"join_timeout": 200, "timeout": 90}[name]  # torchrun waits twice for a master
    command = command.replace(f"{name}={seconds}", f"{name}=1").replace("--shutdown-timeout 840", "")  # new in 2.13
    command = command.replace("node1", "127.0.0.1").replace("29500", str(jobs.free_port()))
    stand_ins = f"""
        torchrun() {{ "{sys.executable}" -m torch.distributed.run "$@"; }}
        srun() {{ "$@"; }}
        scontrol() {{ echo 127.0.0.1; }}
        NODE_RANK=1 SLURM_NNODES=4 SLURM_JOB_ID=1
    """
    ended = subprocess.run(["bash", "-c", stand_ins + command], capture_output=True, text=True, timeout=200)
    assert ended.returncode == 1
    assert re.search(r"(RendezvousTimeout|DistNetwork)Error", ended.stderr), ended.stderr
    assert re.search(r"--(rdzv-endpoint|master-addr).*--nnodes.*firewall", ended.stderr.splitlines()[-1])


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/job/step", {"job/memory.max": "4096\n", "job/step/memory.max": "max\n"}, 4096),
        ("0::/", {"memory.max": "2048\n"}, 2048),
        ("3:cpu,cpuacct:/job\n2:memory:/job", {"memory/job/memory.limit_in_bytes": "1024\n"}, 1024),
        ("2:memory:/docker/unseen", {"memory/memory.limit_in_bytes": "512\n"}, 512),
        ("0::/job", {"job/memory.max": "max\n", "other/memory.max": "1\n"}, None),
    ],
)
def test_a_cgroup_limits_the_hosts_memory(tmp_path, memberships, files, expected):
    for name, content in {
        "proc/self/cgroup": memberships,
        **{f"sys/fs/cgroup/{n}": x for n, x in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert memory.host_bytes(tmp_path) == (expected or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


@pytest.mark.parametrize(("compiler", "message"), [("no-such-cc", "needs a C compiler"), ("false", "Python.h")])
def test_a_missing_compiler_is_found_before_the_weights_are_read(train, monkeypatch, capsys, compiler, message):
    monkeypatch.setattr(search, "_dtype_and_attention", lambda setup: ("bfloat16", "flash"))
    monkeypatch.delattr(Weights, "__init__")
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(SystemExit, match=r"^1$"):
        train()
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_a_machine_that_runs_triton_passes_the_check_for_a_compiler():
    assert compiling.require_c_compiler() is None


@pytest.mark.parametrize(("cores", "ranks", "expected"), [(256, 8, "4"), (16, 1, "16"), (4, 8, "1")])
def test_a_nodes_ranks_share_its_compile_workers(monkeypatch, cores, ranks, expected):
    monkeypatch.setattr(os, "environ", {"LOCAL_WORLD_SIZE": str(ranks)})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
    launch._share_compile_workers()
    assert os.environ["TORCHINDUCTOR_COMPILE_THREADS"] == expected


def test_the_save_thread_never_turns_to_gpu_0(monkeypatch):
    """As in CUDA, a thread starts on GPU 0, and leaving a stream goes back to the GPU that it was on."""
    thread, used = threading.local(), set()

    def set_device(device):
        thread.gpu = device.index
        used.add(device.index)

    @contextlib.contextmanager
    def stream(device):
        before = torch.device("cuda", getattr(thread, "gpu", 0))
        set_device(device)
        yield
        set_device(before)

    for name, stand_in in {"set_device": set_device, "stream": stream, "Stream": lambda device: device}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    tensor_files.copy_to_host({}, torch.device("cuda", 3))
    assert used == {3}


def test_a_folder_is_seen_through_an_nfs_cache_and_past_an_smb_lock(tmp_path, monkeypatch):
    read_text, now = Path.read_text, [0.0]

    def read_over_the_network(path):
        if now[0] < 60:
            raise FileNotFoundError
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # SMB's locks bind readers too
        return read_text(path)

    with lease.claim(tmp_path, Ranks(0, [0], torch.device("cpu"))), monkeypatch.context() as patch:
        token = (tmp_path / ".minirl-token").read_text()
        patch.setattr(Path, "read_text", read_over_the_network)
        patch.setattr(
            lease, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=lambda s: now.append(now.pop() + s))
        )
        patch.setattr(Ranks, "all_gather", lambda self, value: [value and token, value])
        with lease.claim(tmp_path, Ranks(1, [0, 1], torch.device("cpu"))):
            assert now[0] == pytest.approx(60, abs=1)
