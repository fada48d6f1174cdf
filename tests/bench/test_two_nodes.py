import json
import os
import shutil
import subprocess
import sys

import pytest

from tests import tiny


def can_make_namespaces():
    return shutil.which("ip") and subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


def test_two_nodes_find_each_other_unaided_and_a_firewall_is_reported(workloads):
    if sys.platform != "linux" or not can_make_namespaces():
        pytest.skip("needs root and iproute2")
    command = [sys.executable, tiny.ROOT / "bench/two_nodes.py", "healthy", "blocked", f"--folder={workloads}"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run([*command, "--system.stall-seconds=8"], env=environment, stdout=subprocess.PIPE, check=True)
    healthy, blocked = map(json.loads, ended.stdout.splitlines())
    assert (healthy["exit_codes"], blocked["exit_codes"]) == ([0, 0], [1, 1])
    assert "GLOO_SOCKET_IFNAME" in blocked["message"]
