"""A run's `config.toml`: what a resume takes from it, and which settings a resume may change."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from minirl import recipe
from minirl.checkpoint.origin import Origin, refuse_first_runs_folder, with_origin
from minirl.config import SETTINGS, Config, Setting, defaults, flatten, override
from minirl.utils.errors import UserError
from minirl.utils.files import disk_errors, read_text, replace_file
from minirl.utils.secrets import without_secrets
from minirl.utils.text import from_json

CONFIG_FILE = "config.toml"
MENDS = tuple(name for name in SETTINGS if SETTINGS[name].mends)
PATHS = tuple(name for name in SETTINGS if SETTINGS[name].path in ("model", "rows", "file"))  # known by their content
_FINGERPRINTS = "# A resume knows the inputs by these hashes: "


def is_a_runs(folder: Path) -> bool:
    """Return whether minirl wrote the folder's `config.toml`."""
    path = folder / CONFIG_FILE
    return path.exists() and path.read_bytes().startswith(recipe.RUN_HEADER.encode())


def has_steps(folder: Path) -> bool:
    """Return whether the folder's metrics show that a step was taken."""
    metrics = folder / "metrics.jsonl"
    return metrics.exists() and bool(re.search(rb'^\{"step": [1-9]', metrics.read_bytes(), re.MULTILINE))


def read_stored(folder: Path) -> Config | None:
    """Return the settings of the run in the folder. A run that ended before its first step counts as none."""
    with disk_errors(f"Cannot use run.dir {folder}"):
        if not is_a_runs(folder):
            return None
        _close_to_others(folder / CONFIG_FILE)
        if not has_steps(folder) and not any(os.path.lexists(folder / name) for name in ("model", "checkpoints")):
            return None
    return recipe.read(folder / CONFIG_FILE)


def settings_of_run(model: Path) -> Config | None:
    """Return the settings of the run that wrote a checkpoint or a model, if they can be found."""
    with contextlib.suppress(UserError):  # it is no checkpoint, or one that has left its run and has no copy of them
        return Origin.of(override(Config(), {"run.resume_from": str(model)})).settings
    return read_stored(model.parent)


def _close_to_others(path: Path) -> None:
    """Make a `config.toml` with arguments private, as format 1 did not."""
    if re.search(rb"^arguments = (?!\[\])", path.read_bytes(), re.MULTILINE):
        with contextlib.suppress(OSError):  # it may be another user's, or on a disk that is read-only
            path.chmod(path.stat().st_mode & 0o700)


def write_stored(folder: Path, config: Config, choices: dict[str, Any], fingerprints: dict[str, str]) -> None:
    """Write the run's `config.toml`. Arguments can hold keys, so with them it is private."""
    replace_file(folder / CONFIG_FILE, _as_text(config, choices, fingerprints), private=bool(config.reward.arguments))


def for_checkpoints(config: Config, choices: dict[str, Any], fingerprints: dict[str, str]) -> str:
    """Return the copy of `config.toml` that each checkpoint holds. Those get passed on, so it has no keys."""
    return _as_text(override(config, without_secrets(flatten(config))), choices, fingerprints)


def _as_text(config: Config, choices: dict[str, Any], fingerprints: dict[str, str]) -> str:
    """Return the settings, with the automatic `choices` and the fingerprints as comments."""
    text = recipe.RUN_HEADER + recipe.FORMAT_LINE + recipe.to_toml(config, choices)
    return f"{text}\n{_FINGERPRINTS}{json.dumps(fingerprints)}\n"


def read_fingerprints(file: Path) -> dict[str, str]:
    """Return the hashes of a run's inputs from its `config.toml`, or from a copy. Format 1 has none."""
    _, found, rest = read_text(file).rpartition(f"\n{_FINGERPRINTS}")
    fingerprints = from_json(rest.partition("\n")[0]) if found else {}
    return fingerprints if isinstance(fingerprints, dict) else {}


def with_stored(config: Config) -> Config:
    """Return the settings with each one that was not given taken from the run in `run.dir`, if there is one.

    A branch that has yet to begin takes them from the run of `run.resume_from`.
    """
    if config.run.trial_steps:
        return with_origin(config)
    refuse_first_runs_folder(config)
    stored = read_stored(Path(config.run.dir))
    return recipe.keeping(config, stored, but=["run.dir"]) if stored else with_origin(config)


def forbidden_changes(stored: Config, config: Config) -> dict[str, str]:
    """Return a line for each setting that differs and that a resume may not change, by its name."""
    before, now = flatten(stored), flatten(config)
    lines = changes(stored, config)
    return {name: lines[name] for name in lines if not _may_change(SETTINGS[name], before[name], now[name])}


def _may_change(setting: Setting, before: Any, now: Any) -> bool:
    if callable(setting.may_change):
        return setting.may_change(before, now)
    return setting.may_change or setting.mends


def changes(stored: Config, config: Config) -> dict[str, str]:
    """Return a line for each setting that differs, by its name."""
    before = flatten(stored)
    lines = {}
    for name, value in flatten(config).items():
        setting = SETTINGS[name]
        if value == before[name] or name == "run.dir":
            continue
        if setting.follows_rows and not config.is_set(name):  # the rows themselves are compared
            continue
        if value == setting.default == "auto" and not stored.is_set(name):  # it was automatic before, too
            continue
        if setting.is_secret:
            lines[name] = f"{name}: other values"
        else:
            lines[name] = f"{name}: {_spelled(before[name])} -> {_spelled(value)}"
    return lines


def kept_lines(config: Config) -> list[str]:
    """Return a line for each setting that came from the stored run, and is not at its default."""
    settings = flatten(config)
    usual = flatten(defaults(config.algorithm, config.lora.is_on)) | {"algorithm": Config.algorithm}
    lines = []
    for name in config.kept:
        if settings[name] == usual[name] or (name == "run.steps" and config.run.epochs):
            continue
        if SETTINGS[name].is_secret:
            lines.append(f"{name} (its values are not shown)")
        else:
            lines.append(f"{name} = {_spelled(settings[name])} (default {_spelled(usual[name])})")
    return lines


def _spelled(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
