"""`train.py` with a fault planted in one rank: faulty.py RANK FAULT PLACE MARKER RECIPE [FLAGS]

The fault strikes once, in step 3 or in the save of that step, and writes the time to the marker file.
"""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from minirl.checkpoint import tensor_files
from minirl.checkpoint.checkpoints import Checkpoints
from minirl.cli import main
from minirl.engine.rendezvous import Rendezvous
from minirl.engine.sharded import ShardedModel
from minirl.rollout.rewards import Rewards
from minirl.sampler.runner import Runner
from minirl.watchdog import heartbeat
from minirl.watchdog.progress import progress

RANK, FAULT, PLACE, MARKER, *ARGUMENTS = sys.argv[1:]
STEP = 3


def planted_raise():
    raise RuntimeError("planted")


def planted_sleep():
    time.sleep(1000)


def planted_spin():
    re.match("(a+)+$", "a" * 99 + "b")  # holds the GIL


def planted_busy_wait():
    """NCCL waits like this for a connection."""
    while True:
        pass


def planted_kill():
    os.kill(os.getpid(), signal.SIGKILL)


def planted_stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def planted_interrupt():
    raise KeyboardInterrupt


def planted_stop_in_compiler():
    """torch waits like this for its compile workers, once a signal to the process group has killed them."""

    def backend(graph, inputs):
        os.kill(os.getpid(), signal.SIGTERM)
        planted_sleep()

    torch.compile(torch.neg, backend=backend)(torch.ones(2))


def planted_busy_gpu():
    torch.cuda._sleep(50 * 10**9)  # clock cycles: about half a minute, after which the GPU is free again


def planted_kill_node():
    os.kill(os.getppid(), signal.SIGKILL)
    planted_sleep()


def planted_stop_and_kill_node():
    for rank in Path(f"/proc/{os.getppid()}/task/{os.getppid()}/children").read_text().split():
        os.kill(int(rank), signal.SIGINT)
    time.sleep(0.5)
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(3)


def planted_freeze_node():
    """The rank, and the node's watchdog, which is its only child so far and has had no time to post."""
    [watchdog] = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    os.kill(int(watchdog), signal.SIGSTOP)
    planted_stop()


def planted_stop_torchrun():
    """Once it is cut off from its store, torchrun does nothing more."""
    os.kill(os.getppid(), signal.SIGSTOP)
    planted_kill()


def planted_full_disk(file):
    os.dup2(os.open("/dev/full", os.O_WRONLY), file.fileno())


def planted_long_tail():
    """From now on this rank decodes slowly, and no completion ends before the limit."""
    decode = Runner.decode

    def slow(*arguments):
        time.sleep(1)
        results = decode(*arguments)
        return lambda: results().index_fill(0, torch.tensor([0]), 9)

    Runner.decode = slow


def strike(place, step, *arguments):
    if (place, step, os.environ["RANK"]) == (PLACE, STEP, RANK) and not os.path.exists(MARKER):
        Path(MARKER).write_text(f"{time.time()} {os.getpid()}\n")
        globals()[f"planted_{FAULT}"](*arguments if FAULT == "full_disk" else ())


def waiting_with_the_gil(run):
    """Do on a CPU as a host does whose GPU waits for another rank: queue a collective, go on a little, and block."""

    def waiting(self, *arguments):
        if progress.step == STEP:
            torch.distributed.all_reduce(torch.zeros(1), async_op=True)
            progress.tick()
            ctypes.PyDLL(None).sleep(1000)
        return run(self, *arguments)

    return waiting


def plant():
    decode, run, write = Runner.decode, ShardedModel.run, tensor_files._SteadyFile.write

    def faulty_decode(*arguments):
        strike("sampling", progress.step)
        return decode(*arguments)

    def faulty_run(self, *arguments):
        strike("forward", progress.step)

        def on_output(block, inputs, output):
            if output.requires_grad:
                output.register_hook(lambda _: strike("backward", progress.step))

        with self.module.model.layers[0].register_forward_hook(on_output):
            return run(self, *arguments)

    def faulty_write(self, data):
        if self.tell() > 50_000:
            strike("save", progress.saving, self)
            strike("only save", progress.saving, self)
        return write(self, data)

    Runner.decode, ShardedModel.run, tensor_files._SteadyFile.write = faulty_decode, faulty_run, faulty_write
    new_group, load = torch.distributed.new_group, ShardedModel.load
    torch.distributed.new_group = lambda **options: strike("joining", STEP) or new_group(**options)
    ShardedModel.load = lambda *arguments: strike("loading", STEP) or load(*arguments)
    gather = Rendezvous.gather  # each of its topics is a place
    Rendezvous.gather = lambda self, topic, value: strike(topic, STEP) or gather(self, topic, value)
    if (FAULT, PLACE) == ("kill", "loading") and os.environ["RANK"] != RANK:  # the others take long to load
        ShardedModel.load = lambda *_: planted_sleep()
    if FAULT == "kill":  # torchrun's SIGTERM finds the other ranks while their own errors are on the way out
        close = Rewards.close
        Rewards.close = lambda self: time.sleep(1) or close(self)
    if FAULT == "stop_torchrun":
        hasty = "from minirl.watchdog import process; process._TORCHRUN_SECONDS = 1; process.main()"
        popen = subprocess.Popen
        subprocess.Popen = lambda command, **options: popen(
            [sys.executable, "-c", hasty] if "minirl.watchdog.process" in command else command, **options
        )
    if PLACE == "joining":
        heartbeat._CONNECT_SECONDS = 6
    if PLACE == "forward" and os.environ["RANK"] != RANK and not torch.cuda.device_count():
        ShardedModel.run = waiting_with_the_gil(ShardedModel.run)
    if FAULT == "freeze_node":  # as if the wait for the watchdog had run out
        heartbeat._STORE_SECONDS = 0
    if (FAULT, PLACE) == ("raise", "joining") and os.environ["RANK"] != RANK:  # the other node's watchdog is late
        start = subprocess.Popen
        subprocess.Popen = lambda command, **options: start(["sh", "-c", 'sleep 7; exec "$@"', "", *command], **options)
    if PLACE == "only save":  # or the next save would wait for this one, and stop the training
        save = Checkpoints.save
        Checkpoints.save = lambda self, metrics, *rest: (
            save(self, metrics, *rest) if metrics["step"] == STEP else time.sleep(0.5)  # which spares the CPU
        )


plant()
main(["train", *ARGUMENTS])
