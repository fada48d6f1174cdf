"""The program that a reward worker runs: import the user's functions, then answer calls one by one.

Calls run on the main thread, so `signal.alarm` works in them. torch is not imported, so it starts fast.
"""

import asyncio
import fcntl
import importlib
import importlib.util
import inspect
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from minirl.errors import UserError, suggest


@dataclass(frozen=True)
class Signature:
    names: tuple[str, ...]
    required: tuple[str, ...]
    takes_all: bool

    @property
    def takes_batch(self) -> bool:
        return "completion" not in self.names


@dataclass(frozen=True)
class Failure:
    """A call gave no usable score."""

    reason: str


Score = float | Failure | None


def serve(descriptor: int, lifeline: int, specs: list[str]) -> None:
    _end_when_closed(lifeline)
    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)
    try:
        functions = [_load(spec) for spec in specs]
        _check_neighbours(specs)
        signatures = [_signature(spec, function) for spec, function in zip(specs, functions, strict=True)]
    except UserError as error:
        channel.send(error)
        return
    channel.send(signatures)
    loop = asyncio.new_event_loop()  # one for good, since clients of async libraries bind to theirs
    while True:
        signal.alarm(0)  # one that a reward left armed would hit the next call
        try:
            number, arguments, count = channel.recv()
        except (EOFError, ConnectionError):
            return
        try:
            result = functions[number](**arguments)
            if inspect.isawaitable(result):
                result = loop.run_until_complete(result)
        except BaseException as error:  # sys.exit() in a reward is a failure like any other
            channel.send(Failure(_traceback(error)))
        else:
            channel.send(_scores(specs[number], result, count) if signatures[number].takes_batch else [_score(result)])


def _end_when_closed(lifeline: int) -> None:
    """The rank holds this pipe's other end. When that closes, Linux ends our process group with SIGIO.

    That takes along whatever a reward started, and needs no thread, which a busy reward could starve.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _load(spec: str) -> Callable[..., Any]:
    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise UserError(f"reward.functions: {spec!r} must be file.py:name or module:name.")
    if place.endswith(".py") and not os.path.isfile(place):
        raise UserError(f"reward.functions: there is no file {place}.")
    try:
        module = _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except BaseException as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == place]
        where = f", line {lines[-1]}" if lines else ""
        raise UserError(f"reward.functions: cannot import {place}{where}: {type(error).__name__}: {error}") from None
    if not callable(function := getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(f"reward.functions: {place} has no function {name}. {suggest(name, known)}")
    return function


def _import_file(path: Path) -> ModuleType:
    """Runs each file once. It may import its neighbours, and may share its name with another module."""
    name = path.stem
    while name in sys.stdlib_module_names or name in sys.modules:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _check_neighbours(specs: list[str]) -> None:
    """Python keeps one module of a name, so two folders' `helpers.py` cannot both be imported."""
    files = {Path(place) for spec in specs if (place := spec.rpartition(":")[0]).endswith(".py")}
    for name, module in list(sys.modules.items()):
        own = {path for file in files for path in (file.with_name(f"{name}.py"), file.parent / name / "__init__.py")}
        is_neighbour = Path(getattr(module, "__dict__", {}).get("__file__") or "") in own - files
        if is_neighbour and len(found := sorted(str(path) for path in own if path.exists())) > 1:
            raise UserError(f"reward.functions: {' and '.join(found)} share a module name. Rename one.")


def _signature(spec: str, function: Callable[..., Any]) -> Signature:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise UserError(f"The reward function {spec} does not say which arguments it takes.") from None
    if any(p.kind is p.POSITIONAL_ONLY for p in parameters):
        raise UserError(f"The reward function {spec} must take its arguments by keyword.")
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return Signature(
        names=tuple(p.name for p in named),
        required=tuple(p.name for p in named if p.default is p.empty),
        takes_all=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )


def _scores(spec: str, result: Any, count: int) -> list[Score] | UserError:
    values = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(values, list | tuple) and len(values) == count:
        return [_score(value) for value in values]
    given = f"a list of length {len(values)}" if isinstance(values, list | tuple) else f"{values!r:.60}"
    return UserError(
        f"The reward function {spec} was given {count} completions and returned {given}. It must return "
        "a list with a score for each. To score one at a time, name a parameter `completion`."
    )


def _score(value: Any) -> Score:
    if value is None:
        return None
    try:
        if math.isfinite(value):
            return float(value)
    except Exception:  # whatever else it is, it is not a number
        pass
    return Failure(f"It returned {value!r:.60}, which is not a finite number.")


def _traceback(error: BaseException) -> str:
    """Without the frame of `serve`, which is not the user's."""
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
