"""Settings in and out: a TOML recipe, the flags over it, and the `config.toml` of a run.

Flags win over the recipe, and the recipe over the algorithm's defaults.
Paths become absolute as they are read, a recipe's from its own folder and a flag's from the current one.
"""

import contextlib
import glob
import io
import json
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import make_dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
import tomli_w
import tyro

from minirl.algorithms import ALGORITHMS
from minirl.checks import check
from minirl.config import SETTINGS, Config, Setting, defaults, entries, flatten, override
from minirl.data.tables import is_function, is_hub_name
from minirl.utils.errors import UserError, suggest
from minirl.utils.files import read_text
from minirl.utils.limits import TOO_DEEP, is_too_deep
from minirl.utils.python_objects import PREFIX, PythonObject

Values = dict[str, Any]  # of some settings, by dotted name
Completion = Callable[[Config], Config]  # adds settings from elsewhere, as a resume does

# A run's `config.toml` begins with these lines. In format 1 it has only the first.
RUN_HEADER = "# The settings of a minirl run. To repeat it, give this file as the recipe, with another --run.dir.\n"
FORMAT_LINE = "# Format 2. What minirl chose by itself is in comments, and is chosen anew at each start.\n"
_PACKAGE = Path(__file__).parent
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_TYPE_WORDS = {int: "a whole number", float: "a number", str: "text in quotes", bool: "true or false"}


def parse(arguments: Sequence[str], command: str = "train", complete: Completion = lambda config: config) -> Config:
    """Return the settings for `[RECIPE] [--section.key VALUE ...]`, checked once `complete` has added to them."""
    flags = list(arguments) or ["quickstart"]
    written, name = _read_recipe(None if flags[0].startswith("-") else flags.pop(0))
    if {"-h", "--help"} & set(flags):
        _show_help(written, command)
    config = complete(_combine(written, _read_flags(flags), name))
    check(config, command)
    return config


def configure(recipe: str | os.PathLike[str] | None = None, settings: Mapping[str, Any] | None = None) -> Config:
    """Return the algorithm's defaults, then a recipe's settings, and then these, by name: {"optim.lr": 1e-5}."""
    written, name = _read_recipe(None if recipe is None else os.fspath(recipe))
    return _combine(written, _typed(settings or {}, "settings"), name)


def checked(
    config: Config, command: str, complete: Completion = lambda config: config, more: Values | None = None
) -> Config:
    """Check a program's `Config`, with `more` settings. Whatever `configure` did not put there counts as given."""
    values = flatten(config)
    defining = ALGORITHMS.get(config.algorithm, ALGORITHMS["grpo"]).defined_by.keys()
    if defining - set(config.given) and all(values[name] == SETTINGS[name].default for name in defining):
        raise UserError(
            f"algorithm is {config.algorithm}, but the settings are all GRPO's. "
            f'Start from minirl.configure(settings={{"algorithm": "{config.algorithm}"}}).'
        )
    given = {name: values[name] for name in config.given}
    if config.algorithm != Config.algorithm:
        given["algorithm"] = config.algorithm
    configured = flatten(configure(settings=given))
    given |= {name: value for name, value in values.items() if value != configured[name]}
    config = complete(configure(settings=given | (more or {})))
    check(config, command)
    return config


def keeping(config: Config, stored: Config, but: Collection[str]) -> Config:
    """Return the settings with each one that was not given taken from a `stored` run, `but` for those named."""
    given = {*config.given, *but}
    if "run.steps" in given or ("run.epochs" in given and config.run.epochs):
        given |= {"run.steps", "run.epochs"}
    kept = {name: value for name, value in flatten(stored).items() if name in stored.given and name not in given}
    return replace(override(config, kept), kept=tuple(kept))


def _combine(written: Values, given: Values, recipe_name: str) -> Config:
    if "run.steps" in given and "run.epochs" not in given:
        written = written | {"run.epochs": 0.0}
    config = _with_defaults(written | _map_paths(given, _absolute, Path.cwd()))
    return override(config, {"run.dir": config.run.dir or os.path.realpath(f"runs/{recipe_name}")})


def _with_defaults(given: Values) -> Config:
    config = defaults(given.get("algorithm", Config.algorithm), bool(given.get("lora.rank") or given.get("lora.path")))
    if "run.steps" in given:
        config = override(config, {"run.epochs": 0.0})
    groups = max(given.get("rollout.prompts_per_step", config.rollout.prompts_per_step), 1)
    config = override(config, {"optim.mini_batches": min(config.optim.mini_batches, groups)})  # a group stays whole
    return replace(override(config, given), given=tuple(given))


# TOML


def to_toml(config: Config, choices: Values | None = None) -> str:
    """Return the settings as a recipe. Beside one that was left automatic, a comment gives its value in `choices`."""
    text, current_section = "", ""
    for name, value in flatten(config).items():
        section, _, key = name.rpartition(".")
        if section != current_section:
            text += f"\n[{section}]\n"
            current_section = section
        comment = f"  # chosen: {json.dumps(choices[name])}" if choices and name in choices else ""
        text += f"{tomli_w.dumps({key: value}).rstrip()}{comment}\n"
    return text


def read(path: Path) -> Config:
    """Return a file's settings. What a run chose by itself has the value that it chose, but does not count as given."""
    given, chosen = _read_file(path)
    return override(_with_defaults(given), chosen)


def _read_recipe(recipe: str | None) -> tuple[Values, str]:
    """Return the settings that a recipe gives, and its name."""
    if recipe is None:
        return {}, "run"
    path = Path(recipe).absolute()
    if not os.path.isfile(path):
        shipped = dict(sorted((file.stem, file) for file in _SHIPPED.rglob("*.toml")))
        if recipe not in shipped:
            raise UserError(f"The recipe {recipe} is neither a file nor a shipped name. {suggest(recipe, shipped)}")
        path = shipped[recipe]
    given, _ = _read_file(path)
    return _map_paths(given, _absolute, path.parent), path.stem


def _read_file(path: Path) -> tuple[Values, Values]:
    """Return the settings that a file gives, and, if a run wrote it, those that the run chose by itself."""
    text = read_text(path)
    try:
        values = _typed(_dotted(tomllib.loads(text)), path)
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise UserError(f"{path} has a value that is {TOO_DEEP}.") from None
    chosen = _choices_in_comments(text, values)
    if text.startswith(RUN_HEADER):
        if FORMAT_LINE not in text:
            values, chosen = _from_format_1(values)
        if path.name == "config.toml" and path.with_name("metrics.jsonl").exists():
            values = _follow_move(values, os.path.realpath(path.parent))
    return {name: value for name, value in values.items() if name not in chosen}, chosen


def _dotted(tree: dict[str, Any]) -> Values:
    values: Values = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            values |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            values[name] = value
    return values


def _choices_in_comments(text: str, values: Values) -> Values:
    """Return the choices that `to_toml` noted, but for settings that a user has edited since."""
    noted = dict(re.findall(r'^(\w+) = .*  # chosen: (\d+|"\w+")$', text, re.MULTILINE))
    chosen = {}
    for name, value in values.items():
        setting, choice = SETTINGS[name], json.loads(noted.get(name.rpartition(".")[2], "null"))
        if choice is not None and (value == setting.default == "auto" or (setting.follows_rows and value == choice)):
            chosen[name] = choice
    return chosen


def _from_format_1(values: Values) -> tuple[Values, Values]:
    """Return a format 1 run's settings, and the planner's choices, which it wrote as if they had been given."""
    if values.get("data.eval_fraction"):
        values = {"data.eval_split": "rows"} | values
    chosen = {name: values[name] for name in values if name.startswith("system.") and SETTINGS[name].default == "auto"}
    # The dtype changes the maths, so it counts as given unless it is certain that `auto` gave the same.
    if (chosen.get("system.dtype"), chosen.get("system.attention")) != ("bfloat16", "flash"):
        chosen.pop("system.dtype", None)
    return values, chosen


def _typed(given: Mapping[str, Any], place: object) -> Values:
    """Return values from TOML or from a program as their settings' types, or refuse them."""
    values = {}
    for name, value in given.items():
        setting = _setting(name, place)
        if objects := _with_python_objects(setting, value):
            values[name] = objects if get_origin(setting.type) is tuple else objects[0]
            continue
        if is_too_deep(value):
            raise UserError(f"{place}: {name} is {TOO_DEEP}.")
        try:
            values[name] = msgspec.convert(_without_shorthand(name, value), setting.type)
        except msgspec.ValidationError:
            # A table or a NAME=VALUE in the wrong place may have been meant for `reward.arguments`.
            may_hold_a_key = setting.is_secret or re.search("[={]", repr(value))
            shown = "of another type" if may_hold_a_key else f"{value!r:.200}"
            raise UserError(f"{place}: {name} is {shown}, but must be {_expected(setting)}.") from None
    return values


def _with_python_objects(setting: Setting, value: Any) -> tuple[str, ...]:
    """Return a value's entries if it has any function or rows of a program's own, and otherwise nothing."""
    is_list = isinstance(value, list | tuple) and get_origin(setting.type) is tuple
    is_one_source = is_list and setting.path == "rows" and value and isinstance(value[0], Mapping)
    items = value if is_list and not is_one_source else [value]

    def is_object(item: Any) -> bool:
        is_rows = isinstance(item, Iterable | Sized) and type(item) not in (str, dict)
        return isinstance(item, PythonObject) or callable(item) or (setting.path == "rows" and is_rows)

    if setting.path not in ("function", "rows") or not any(map(is_object, items)):
        return ()
    return tuple(
        os.fspath(item)
        if isinstance(item, str | os.PathLike)
        else PythonObject.of(item, "" if callable(item) else "rows")
        for item in items
    )


def _without_shorthand(name: str, value: Any) -> Any:
    """Turn a table into NAME=VALUE entries, a `Path` into text, and a list's lone entry into a list."""
    if SETTINGS[name].is_table and isinstance(value, dict):
        if name == "data.columns":  # these values are names, and the others are JSON
            return [f"{key}={column}" for key, column in value.items()]
        return [f"{key}={json.dumps(inner, ensure_ascii=False, default=str)}" for key, inner in value.items()]
    if get_origin(SETTINGS[name].type) is not tuple:
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    items = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]


def _setting(name: str, place: object) -> Setting:
    """Return the setting of this name, or refuse the name and suggest another."""
    if name in SETTINGS:
        return SETTINGS[name]
    section, _, key = name.rpartition(".")
    misplaced = [other for other in SETTINGS if other.endswith(f".{key}") or other.startswith(f"{name}.")]
    neighbours = [other for other in SETTINGS if other.startswith(f"{section}.")]
    raise UserError(f"{place}: there is no setting {name}. {suggest(name, misplaced or neighbours or SETTINGS)}")


def _expected(setting: Setting) -> str:
    return ". ".join(filter(None, [describe_type(setting.type), setting.hint]))


def describe_type(annotation: Any) -> str:
    """Return the values that a setting's annotation allows, in words."""
    origin, options = get_origin(annotation), get_args(annotation)
    if origin is None:
        return _TYPE_WORDS[annotation]
    if origin is tuple:
        length = "" if options[-1] is ... else f" of {len(options)}"
        return f"a list{length}, each {describe_type(options[0])}"
    return " or ".join(map(json.dumps if origin is Literal else describe_type, options))


# Flags

_CONSTRUCTORS = tyro.constructors.ConstructorRegistry()
_TYRO_OPTIONS: dict[str, Any] = {"config": [tyro.conf.FlagConversionOff], "registry": _CONSTRUCTORS}


@_CONSTRUCTORS.primitive_rule
def _spell_booleans_as_toml_does(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
    if info.type is not bool:
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="{true,false}",
        choices=("true", "false"),
        instance_from_str=lambda words: words == ["true"],
        is_instance=lambda value: isinstance(value, bool),
        str_from_instance=lambda value: [json.dumps(value)],
    )


def _show_help(written: Values, command: str) -> None:
    """Print every flag, with the recipe's values as the defaults, and exit."""
    shown = _with_defaults({name: value for name, value in written.items() if not SETTINGS[name].is_secret})
    tyro.cli(Config, args=["--help"], default=shown, prog=f"minirl {command} [RECIPE]", **_TYRO_OPTIONS)


def _read_flags(words: list[str]) -> Values:
    """Return the settings that the flags name. Of a repeated flag the last counts, but NAME=VALUE entries add up."""
    flags: list[list[str]] = []  # each flag, and then its values
    for word in words:
        if word.startswith("--"):
            flags.append([word])
        elif flags:
            flags[-1].append(word)
        else:
            raise UserError(f"{word.partition('=')[0]} is not a flag. Give one recipe, and then --section.key VALUE.")

    values: Values = {}
    for flag, *arguments in flags:
        name, value = _read_flag(flag, arguments)
        if SETTINGS[name].is_table and value:
            value = values.get(name, ()) + value
        values[name] = value
    if "run.steps" in values and values.get("run.epochs"):
        raise UserError("Both --run.steps and --run.epochs are given. Give one of them.")
    return values


def _read_flag(word: str, arguments: list[str]) -> tuple[str, Any]:
    """Return one flag's setting and value. tyro sees it alone, so that an error names it and shows no other's key."""
    flag, equals, attached = word.partition("=")
    name = flag.removeprefix("--").replace("-", "_")
    setting = _setting(name, flag)
    holder = make_dataclass("Flag", [("value", setting.type)])
    words = [f"--value{equals}{attached}", *arguments]
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            parsed: Any = tyro.cli(holder, args=words, add_help=False, **_TYRO_OPTIONS)
    except SystemExit:
        if setting.is_secret:
            raise UserError(f"{flag} cannot be read. Give it as {flag} NAME=VALUE ...") from None
        shown = re.sub("=.*", "=***", " ".join([attached, *arguments]).strip())  # a stray NAME=VALUE may be a key
        raise UserError(f"{flag}: {name} is {shown!r}, but must be {_expected(setting)}.") from None
    return name, parsed.value


# Paths


def _map_paths(values: Values, change: Callable[..., str], *arguments: Any) -> Values:
    """Return the values with `change(path, kind, *arguments)` in place of each path in them."""

    def changed(entry: str, setting: Setting) -> str:
        if not entry or entry in setting.keywords or entry.startswith(PREFIX):
            return entry
        if setting.path != "function" and not (setting.path == "rows" and is_function(entry)):
            return change(entry, setting.path, *arguments)
        file, _, function = entry.rpartition(":")
        return f"{change(file, 'file', *arguments)}:{function}" if file.endswith(".py") else entry

    result = dict(values)
    for name, value in values.items():
        if SETTINGS[name].path:
            paths = tuple(changed(entry, SETTINGS[name]) for entry in entries(value))
            result[name] = paths if isinstance(value, tuple) else paths[0]
    return result


def _absolute(path: str, kind: str, base: Path) -> str:
    """Return a path from `base` as an absolute one. A name on the hub stays as it is."""
    if kind == "model" and not path.startswith((".", "~")) and not os.path.exists(base / path):
        return path
    if kind == "checkpoint":  # links are not followed, since the path says which run it belongs to
        return os.path.abspath(base / os.path.expanduser(path))
    if kind != "rows":
        return os.path.realpath(base / os.path.expanduser(path))
    if is_hub_name(path) and not os.path.exists(base / path.partition("/")[0]):
        return path
    folder, name = os.path.split(base / os.path.expanduser(path))
    return os.path.join(os.path.realpath(folder), name)  # a link's own name has the suffix


def _follow_move(values: Values, run_dir: str) -> Values:
    """Return a run's stored settings for where its folder is now. A path that is gone is looked for from there."""
    old_dir = values.get("run.dir") or run_dir

    def moved(path: str, kind: str) -> str:
        if not os.path.isabs(path) or os.path.exists(path) or glob.glob(path):
            return path
        found = os.path.normpath(os.path.join(run_dir, os.path.relpath(path, old_dir)))
        return found if os.path.exists(found) or glob.glob(found) else path

    return _map_paths(values, moved) | {"run.dir": run_dir}
