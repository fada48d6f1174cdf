"""A rank's side of the watchdog. A node's first rank starts it, and every rank posts `progress` to it from a thread.

That thread makes no CUDA call, because any of them can block while the GPU waits for a stuck rank.
"""

import contextlib
import faulthandler
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import asdict, replace
from types import TracebackType
from typing import Any, Self

import torch

from minirl.config import Config, SystemConfig
from minirl.engine.ranks import Ranks
from minirl.engine.rendezvous import Rendezvous
from minirl.model.compiling import on_kernel_compiled
from minirl.utils.phases import for_up_to, phase, watched_by
from minirl.utils.private_torch import on_compiling
from minirl.watchdog.process import BEAT_SECONDS, STACK_SIGNAL
from minirl.watchdog.progress import progress
from minirl.watchdog.torchrun import Torchrun
from minirl.watchdog.verdict import Status

_COMPILE_SECONDS = 1800  # one compilation may take this long
_ERROR_CHARACTERS = 20_000
_STORE_SECONDS = 120  # how long a job of several nodes waits for a watchdog to reach the store
_CONNECT_SECONDS = 200  # the longest stall while NCCL and gloo connect, whatever system.stall_seconds is
_CONNECT_ADVICE = (
    "The ranks were connecting. Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface on which the nodes reach "
    "each other, and see that no firewall stands between them on any TCP port. NCCL_DEBUG=INFO shows what NCCL tried. "
    "NCCL_IB_DISABLE=1 and NCCL_P2P_DISABLE=1 tell whether InfiniBand or the links between GPUs are at fault."
)
_VERDICT_SECONDS = 30  # how long a failed rank waits to be ended


class Heartbeat:
    """While this is open, the rank is watched. An unexpected exception becomes the job's verdict."""

    def __init__(self, rendezvous: Rendezvous, torchrun: Torchrun) -> None:
        self._rendezvous = rendezvous
        self._torchrun = torchrun
        self._is_only_rank = len(rendezvous.nodes) == 1
        self._ranks: Ranks | None = None
        self._status = Status(rendezvous.rank, socket.gethostname(), os.getpid())
        self._status.stall_seconds = SystemConfig.stall_seconds
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._closing = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._gpu_thread = threading.Thread(target=self._follow_gpu, daemon=True)
        self._probes = 0.0
        self._collectives_posted = 0
        self._compiling = contextlib.ExitStack()
        self._cleanup = contextlib.ExitStack()

    def configure(self, config: Config) -> None:
        folder = "" if config.run.trial_steps else config.run.dir
        self._status = replace(self._status, stall_seconds=config.system.stall_seconds, folder=folder)

    def follow(self, ranks: Ranks) -> None:
        """Also post how many collectives this rank has issued, and the work that its GPU has finished."""
        self._ranks = ranks
        progress.on_tick = self._post_new_collectives
        if ranks.device.type == "cuda":
            self._gpu_thread.start()

    @contextlib.contextmanager
    def connecting(self) -> Iterator[None]:
        """Inside, a stall always has a limit, and a verdict says which settings decide how the ranks connect."""
        previous = self._status
        if not self._is_only_rank:
            limit = min(previous.stall_seconds or _CONNECT_SECONDS, _CONNECT_SECONDS)
            self._status = replace(previous, stall_seconds=limit, advice=_CONNECT_ADVICE)
        yield
        self._status = previous  # not after an error, whose verdict needs the advice

    def __enter__(self) -> Self:
        progress.reset()
        self._cleanup.enter_context(watched_by(progress))
        rendezvous = self._rendezvous
        roster = rendezvous.gather("status", asdict(self._status))
        leader = rendezvous.nodes.index(rendezvous.nodes[rendezvous.rank])
        address = self._start_watchdog(roster) if rendezvous.rank == leader else ""
        address = rendezvous.gather("socket", address)[leader]
        self._socket = self._connect(address, "status")
        faulthandler.register(STACK_SIGNAL, self._connect(address, "stack").fileno())  # needs no GIL
        self._cleanup.enter_context(on_compiling(self._start_compiling, lambda _: self._compiling.close()))
        self._cleanup.enter_context(on_kernel_compiled(progress.tick))  # fla tunes for minutes within one layer
        progress.on_change = self._post
        self._thread.start()
        if not self._is_only_rank:
            # torchrun sends this when another rank has gone, and to die of it would draw the blame.
            handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            self._cleanup.callback(signal.signal, signal.SIGTERM, handler)
        return self

    def wait_for_other_nodes(self) -> None:
        """Wait until every watchdog has reached the store. One that cannot hear the others may blame the wrong rank."""
        if len(set(self._rendezvous.nodes)) > 1:
            with phase("waiting", probe=for_up_to(_STORE_SECONDS)):
                if self._watchdog and self._watchdog.stdout:
                    select.select([self._watchdog.stdout], [], [], _STORE_SECONDS)  # it closes this once it is there
                self._rendezvous.gather("watched", None)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error and not self._is_only_rank:
            # To exit now would make the other ranks fail too, and bury the cause under their tracebacks.
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_IGN)
            interrupted = isinstance(error, KeyboardInterrupt)
            self._fail("It was interrupted." if interrupted else "".join(traceback.format_exception(error)))
        if error:
            error.add_note(f"rank {self._status.rank} failed in {progress.phase} at step {progress.step}")
        self._closing.set()
        self._thread.join()
        if self._gpu_thread.is_alive():
            self._gpu_thread.join(1)
        self._status = replace(self._status, done=True)
        self._post()
        progress.reset()
        faulthandler.unregister(STACK_SIGNAL)
        self._cleanup.close()
        if self._watchdog:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._watchdog.wait(2)

    def _start_watchdog(self, roster: list[dict[str, Any]]) -> str:
        """Start this node's watchdog, with every rank's first status. Return the address of its socket."""
        address = os.path.join(tempfile.mkdtemp(prefix="minirl-", dir="/tmp"), "watchdog")  # the path must be short
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(2 * len(roster))
            self._watchdog = subprocess.Popen(
                [sys.executable, "-P", "-m", "minirl.watchdog.process"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                # torchrun kills a rank's whole process group. Without torchrun, Ctrl-Z should suspend both.
                start_new_session=self._torchrun.pid is not None,
            )
            arguments = {
                "roster": roster,
                "node_of": self._rendezvous.nodes,
                "node": self._rendezvous.nodes[self._rendezvous.rank],
                "listener": listener.fileno(),
                "store": self._rendezvous.address,
                "torchrun": self._torchrun.pid,
                "would_retry_in_vain": self._torchrun.would_retry_in_vain(),
            }
        assert self._watchdog.stdin and self._watchdog.stdout
        with self._watchdog.stdin as pipe:
            pipe.write(json.dumps(arguments).encode())
        self._cleanup.enter_context(self._watchdog.stdout)
        return address

    def _connect(self, address: str, kind: str) -> socket.socket:
        connection = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect(address)
        connection.sendall(f"{kind} {self._status.rank}\n".encode())
        return connection

    def _beat(self) -> None:
        while not self._closing.wait(BEAT_SECONDS):
            # torchrun gives up at a third Ctrl-C. The save that the first began may end, if it is watched.
            if self._torchrun.has_exited() and not (progress.stop_signal and self._status.stall_seconds):
                self._fail("torchrun is gone.")
                os._exit(1)
            self._probes = progress.read_probes()
            self._post()
            with contextlib.suppress(OSError):  # the watchdog passes on a signal that another rank got
                progress.stop_signal = max(self._socket.recv(64, socket.MSG_DONTWAIT), default=progress.stop_signal)

    def _follow_gpu(self) -> None:
        assert self._ranks
        with contextlib.suppress(RuntimeError):  # an error on the GPU is the main thread's to raise
            torch.cuda.set_device(self._ranks.device)  # or this thread would open GPU 0
            while not self._closing.is_set():
                progress.count_gpu_ticks(BEAT_SECONDS)

    def _post_new_collectives(self) -> None:
        """Post from the main thread, which may be about to block in CUDA with the GIL and so silence the beat."""
        if self._ranks and self._ranks.collectives_issued()[0] != self._collectives_posted:
            self._post()

    def _fail(self, reason: str) -> None:
        """Post a failure, and wait for the watchdog to kill this process."""
        self._status = replace(self._status, error=reason[-_ERROR_CHARACTERS:])
        self._post()
        time.sleep(_VERDICT_SECONDS)

    def _post(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # without its watchdog a run goes on, unwatched
            collectives, save_collectives = self._ranks.collectives_issued() if self._ranks else (0, 0)
            self._collectives_posted = collectives
            status = replace(
                self._status,
                stall_seconds=self._status.stall_seconds and max(self._status.stall_seconds, progress.trusted_seconds),
                step=progress.step,
                phase=progress.phase,
                collectives=collectives,
                saving=progress.saving,
                save_error="" if self._is_only_rank else progress.save_error[-_ERROR_CHARACTERS:],
                save_ticks=progress.save_ticks,
                save_collectives=save_collectives,
                stop_signal=progress.stop_signal,
                ticks=progress.ticks,
                probes=self._probes,
            )
            self._socket.sendall(json.dumps(vars(status)).encode() + b"\n", socket.MSG_DONTWAIT)

    def _start_compiling(self, _: object) -> None:
        """Count compiling as progress until a stop signal, which may kill the compiler's workers and so hang torch."""
        trust = for_up_to(_COMPILE_SECONDS)
        self._compiling.enter_context(phase("compiling", probe=lambda: 0 if progress.stop_signal else trust()))
