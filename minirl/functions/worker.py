"""The program that a worker runs: import the user's functions, then answer calls.

Calls run on the main thread, so `signal.alarm` works in them.
"""

import asyncio
import fcntl
import inspect
import os
import signal
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

from minirl.base.errors import UserError
from minirl.functions.loading import Signature, load_all, signature_of
from minirl.functions.results import Failure, Log, as_list, as_reply
from minirl.functions.sources import PinnedImports, Sources
from minirl.functions.tools import ToolUse

HOOKS = ("log_metric", "log_extra")  # arguments that only the worker can make


@dataclass(frozen=True)
class Program:
    """What a worker serves."""

    setting: Literal["reward.functions", "environment.function", "environment.tools"]
    specs: tuple[str, ...]
    seconds: float
    most_characters: int = 0
    """Of an observation."""

    @property
    def timed_out(self) -> Failure:
        return Failure(f"It timed out: there was no answer within {self.seconds:g} seconds.")


class Call(NamedTuple):
    function: int
    arguments: dict[str, Any]
    episodes: int = 1


class Loaded(NamedTuple):
    """A worker's first message, once it has imported the functions."""

    signatures: list[Signature]
    sources: Sources
    """The user's files that the functions use."""


def serve(descriptor: int, lifeline: int) -> None:
    _end_when_closed(lifeline)
    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)
    try:
        program, concurrent, sources, folder = channel.recv()
        imports = PinnedImports(sources, program.specs, folder)
        try:
            server = _Server(program, channel, imports)
        except UserError as error:
            channel.send(error)
            return
        channel.send(Loaded(server.signatures, imports.finish_loading()))
        (server.concurrently if concurrent else server.in_turn)()
    except (EOFError, ConnectionError):
        pass


def _end_when_closed(lifeline: int) -> None:
    """The rank holds this pipe's other end. When that closes, Linux ends our process group with SIGIO.

    That takes along whatever a function started, and needs no thread, which a busy function could starve.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


class _Server:
    def __init__(self, program: Program, channel: Connection, imports: PinnedImports) -> None:
        self._program, self._channel = program, channel
        self._loop = asyncio.new_event_loop()  # one for good, since clients of async libraries bind to theirs
        self._functions = load_all(program.setting, program.specs, imports)
        if program.setting == "environment.tools":
            tools = ToolUse([spec.rpartition(":")[2] for spec in program.specs], self._functions)
            self._functions, self.signatures = [tools.function], [tools.signature]
        else:
            self.signatures = list(map(signature_of, program.specs, self._functions))

    def in_turn(self) -> None:
        """A message is a list of calls, and is answered with the result of each, and the seconds that it took."""
        while True:
            results = []
            for call in self._channel.recv():
                began = time.perf_counter()
                results.append((self._run(call), time.perf_counter() - began))
            self._channel.send(results)

    def _run(self, call: Call) -> Any:
        signal.alarm(0)  # one that a function left armed would hit the next call
        log = Log()
        try:
            result = self._start(call, log)
            result = self._loop.run_until_complete(result) if inspect.isawaitable(result) else result
            return self._plain(call, log, result)
        except BaseException as error:  # sys.exit() in a function is a failure like any other
            return _failure(error)

    def concurrently(self) -> None:
        """A message is a ticket and a call, and is answered whenever that call ends."""
        tasks = set()  # the loop itself holds them only weakly

        def receive() -> None:
            tasks.add(task := self._loop.create_task(self._await(*self._channel.recv())))
            task.add_done_callback(tasks.discard)

        self._loop.add_reader(self._channel.fileno(), receive)
        self._loop.run_forever()

    async def _await(self, ticket: int, call: Call) -> None:
        log, limit = Log(), asyncio.timeout(self._program.seconds)
        try:
            async with limit:
                result = self._plain(call, log, await self._start(call, log))
        except BaseException as error:
            result = self._program.timed_out if limit.expired() else _failure(error)
        self._channel.send((ticket, result))

    def _start(self, call: Call, log: Log) -> Any:
        hooks = {name: getattr(log, name) for name in HOOKS if name in call.arguments}
        return self._functions[call.function](**call.arguments | hooks)

    def _plain(self, call: Call, log: Log, result: Any) -> Any:
        if self._program.setting != "reward.functions":
            return as_reply(result, self._program.most_characters)
        spec, signature = self._program.specs[call.function], self.signatures[call.function]
        try:
            return log.scores(as_list(spec, result, call.episodes) if signature.takes_batch else [result])
        except UserError as error:
            return error


def _failure(error: BaseException) -> Failure:
    """Without the frames of this file, which are not the user's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return Failure("".join(traceback.format_exception(type(error), error, frames)).rstrip())
