"""Settings in and out: a TOML recipe, the flags over it, and the `config.toml` of a run.

Paths become absolute as they are read, a recipe's from its own folder and a flag's from the current one.
"""

import contextlib
import io
import json
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import tyro

from minirl.config import Config, check, dotted, flatten
from minirl.errors import UserError, suggest
from minirl.files import read_text

_PACKAGE = Path(__file__).parent
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_TYPE_WORDS = {int: "a whole number", float: "a number", str: "text in quotes"}


def parse(arguments: Sequence[str]) -> Config:
    """The checked settings for `[RECIPE] [--section.key VALUE ...]`."""
    flags = list(arguments) or ["quickstart"]
    config, name = Config(), "run"
    if not flags[0].startswith("-"):
        path = _find(flags.pop(0))
        config, name = _anchor(read(path), path.parent), path.stem
    config = _apply_flags(config, flags)
    config = _anchor(override(config, {"run.dir": config.run.dir or f"runs/{name}"}), Path.cwd())
    check(config)
    return config


def override(config: Config, settings: Mapping[str, Any]) -> Config:
    """A copy of `config` with some settings, given by dotted name, changed."""
    for name, value in settings.items():
        section, _, key = name.partition(".")
        config = replace(config, **{section: replace(getattr(config, section), **{key: value}) if key else value})
    return config


def to_toml(config: Config) -> str:
    def line(key: str, value: Any) -> str:
        # JSON spells strings, numbers and lists as TOML does, but leaves one control character bare.
        return f"{key} = {json.dumps(value, ensure_ascii=False)}\n".replace("\x7f", "\\u007f")

    text = ""
    for name, value in asdict(config).items():
        if isinstance(value, dict):
            text += f"\n[{name}]\n" + "".join(line(*item) for item in value.items())
        else:
            text += line(name, value)
    return text


def _find(recipe: str) -> Path:
    if os.path.isfile(recipe):
        return Path(recipe).absolute()
    shipped = {path.stem: path for path in sorted(_SHIPPED.rglob("*.toml"))}
    if recipe not in shipped:
        raise UserError(f"The recipe {recipe} is neither a file nor a shipped name. {suggest(recipe, shipped)}")
    return shipped[recipe]


def read(path: Path) -> Config:
    try:
        tree = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    types = dotted(
        {name: get_type_hints(kind) if is_dataclass(kind) else kind for name, kind in get_type_hints(Config).items()}
    )
    settings = {}
    for name, value in dotted(tree).items():
        if name not in types:
            raise UserError(f"{path}: {_unknown(name)}")
        try:
            settings[name] = _convert(value, types[name])
        except TypeError:
            raise UserError(f"{path}: {name} is {value!r}, but must be {_describe(types[name])}.") from None
    return override(Config(), settings)


def _unknown(name: str) -> str:
    known = list(flatten(Config()))
    section, _, key = name.rpartition(".")
    misplaced = [other for other in known if other.endswith(f".{key}") or other.startswith(f"{name}.")]
    neighbours = [other for other in known if other.startswith(f"{section}.")]
    return f"there is no setting {name}. {suggest(name, misplaced or neighbours or known)}"


def _convert(value: Any, kind: Any) -> Any:
    """A TOML value as the annotation `kind` wants it, or `TypeError`."""
    origin, options = get_origin(kind), get_args(kind)
    if origin is Union:
        for option in options:
            with contextlib.suppress(TypeError):
                return _convert(value, option)
    elif origin is tuple:
        items = value if isinstance(value, list) else [value]
        if options[-1] is ... or len(items) == len(options):
            return tuple(_convert(item, options[0]) for item in items)
    elif origin is Literal and value in options:
        return value
    elif type(value) is kind or (kind is float and type(value) is int):
        return kind(value)
    raise TypeError


def _describe(kind: Any) -> str:
    origin, options = get_origin(kind), get_args(kind)
    if origin is Union:
        return " or ".join(map(_describe, options))
    if origin is Literal:
        return " or ".join(map(json.dumps, options))
    if origin is tuple:
        return f"a list{'' if options[-1] is ... else f' of {len(options)}'}, each {_describe(options[0])}"
    return _TYPE_WORDS[kind]


def _apply_flags(config: Config, flags: list[str]) -> Config:
    known = flatten(config)
    for flag in flags:
        name = flag.partition("=")[0].removeprefix("--").replace("-", "_")
        if flag.startswith("--") and name not in (*known, "help"):
            raise UserError(f"{flag}: {_unknown(name)}")
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return tyro.cli(Config, args=flags, default=config, prog="minirl train [RECIPE]")
    except SystemExit as stop:
        if not stop.code:  # --help
            raise
        raise UserError(f"The flags cannot be read.\n{complaint.getvalue().rstrip()}") from None


def _anchor(config: Config, base: Path) -> Config:
    def absolute(path: str) -> str:
        return path and os.path.realpath(base / os.path.expanduser(path))

    def function(spec: str) -> str:
        place, _, name = spec.rpartition(":")
        return f"{absolute(place)}:{name}" if place.endswith(".py") else spec

    model = config.model.path
    is_folder = model.startswith((".", "~")) or os.path.exists(base / model)  # or else a hub name
    return override(
        config,
        {
            "model.path": absolute(model) if is_folder else model,
            "data.train": tuple(map(absolute, config.data.train)),
            "data.eval": tuple(map(absolute, config.data.eval)),
            "reward.functions": tuple(map(function, config.reward.functions)),
            "run.dir": absolute(config.run.dir),
        },
    )
