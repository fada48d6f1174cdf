"""The checkpoint that `run.resume_from` names, and the settings that a branch takes from the run that wrote it.

Those are in the checkpoint's own copy. The run's `config.toml` comes first where it is at hand, since it follows
moves and has the values of `reward.arguments`.
Nothing here writes. `branch.py` has the rest of a branch, which needs torch.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from minirl import recipe
from minirl.config import SETTINGS, Config, flatten, override
from minirl.utils.errors import UserError
from minirl.utils.files import disk_errors

SETTINGS_FILE = "settings.toml"
# With the first run's repository, a branch would replace that run's model on the hub.
OWN_SETTINGS = ("run.dir", "run.resume_from", "run.hub_repo")


@dataclass(frozen=True)
class Origin:
    checkpoint: Path
    settings_file: Path
    settings: Config

    @classmethod
    def of(cls, config: Config) -> Self:
        """Find the checkpoint of `run.resume_from` and its run's settings, or say what is missing."""
        given = Path(config.run.resume_from)
        with disk_errors(f"Cannot read run.resume_from {given}"):
            _require_checkpoint(given, config)
        checkpoint = Path(os.path.realpath(given))
        files = [*(run_dir / "config.toml" for run_dir in _run_dirs(given)), checkpoint / SETTINGS_FILE]
        for file in files:
            if os.access(file, os.R_OK):  # another user's `config.toml` may be private
                return cls(checkpoint, file, _as_at(checkpoint, recipe.read(file)))
        raise UserError(
            f"run.resume_from: {given} does not hold its run's settings, and is not in a run folder that does. "
            f"Copy that run's config.toml to {checkpoint / SETTINGS_FILE}. "
            "To start from its weights alone, give it as --model.path in place of --run.resume-from."
            + without_start_adapter(config)
        )


def without_start_adapter(config: Config) -> str:
    """Return what has to follow the advice to start from a trained model, which contains the adapter of `lora.path`."""
    return " Give --lora.path '' too, and a --lora.rank for new adapters." if config.lora.path else ""


def refuse_first_runs_folder(config: Config) -> None:
    """Refuse a `run.dir` in which a branch would write to the first run, or to the checkpoint."""
    if not config.run.resume_from:
        return
    checkpoint = Path(config.run.resume_from)
    for folder in map(os.path.realpath, [*_run_dirs(checkpoint), checkpoint]):
        if Path(config.run.dir).is_relative_to(folder):
            raise UserError(
                f"run.resume_from starts a new run, and leaves {folder} as it is, but run.dir is {config.run.dir}. "
                "Give another --run.dir, outside that folder."
            )


def with_origin(config: Config) -> Config:
    """Return the settings with each one that was not given taken from the run of `run.resume_from`, if that is set."""
    if not config.run.resume_from:
        return config
    origin = Origin.of(config)
    first = origin.settings
    config = recipe.keeping(config, first, but=(*OWN_SETTINGS, *_left_to_the_algorithm(first, config)))
    if "optim.mini_batches" not in config.given:  # a group stays whole
        mini_batches = min(config.optim.mini_batches, max(config.rollout.prompts_per_step, 1))
        config = override(config, {"optim.mini_batches": mini_batches})
    hidden = [entry.partition("=")[0] for entry in config.reward.arguments if entry.endswith("=***")]
    if hidden and "reward.arguments" in config.kept:
        raise UserError(
            f"{origin.settings_file} leaves out the values of reward.arguments, since they can be keys. "
            f"Give them again: --reward.arguments {' '.join(f'{name}=VALUE' for name in hidden)}"
        )
    return config


def _as_at(checkpoint: Path, settings: Config) -> Config:
    """Return a run's settings with the rates and the length that it had at the checkpoint, before any later resume."""
    if not os.access(checkpoint / SETTINGS_FILE, os.R_OK):
        return settings
    then = flatten(recipe.read(checkpoint / SETTINGS_FILE))
    names = [name for name in then if SETTINGS[name].mends and not SETTINGS[name].is_secret]
    return override(settings, {name: then[name] for name in (*names, "run.steps", "run.epochs")})


def _left_to_the_algorithm(first: Config, config: Config) -> list[str]:
    """If the branch has another algorithm, return the settings in which the first run only followed its own."""
    if "algorithm" not in config.given or config.algorithm == first.algorithm:
        return []
    alone = {"algorithm": first.algorithm, "rollout.prompts_per_step": first.rollout.prompts_per_step}
    usual, values = flatten(recipe.configure(settings=alone)), flatten(first)
    names = (first.method.settings | config.method.settings).keys() - {"run.epochs"}
    return [name for name in names if values[name] == usual[name]]


def _run_dirs(checkpoint: Path) -> list[Path]:
    """Return the folder of the run that the checkpoint lies in, if any: by its path, and by where links lead."""
    paths = [checkpoint, Path(os.path.realpath(checkpoint))]
    run_dirs = [path.parent.parent for path in paths if path.parent.name == "checkpoints"]
    return [run_dir for run_dir in run_dirs if os.path.exists(run_dir / "config.toml")]


def _require_checkpoint(path: Path, config: Config) -> None:
    if (path / "manifest.json").exists():
        return
    problem = "is not a checkpoint's folder" if path.exists() else "does not exist"
    for folder in (path / "checkpoints", path, path.parent):
        if found := sorted(manifest.parent.name for manifest in folder.glob("step-*[0-9]/manifest.json")):
            raise UserError(f"run.resume_from: {path} {problem}. Give one of those in {folder}: {', '.join(found)}.")
    if (path / "config.json").exists():
        remedy = "A model has no optimizer to go on with, so give it as --model.path in place of --run.resume-from."
        remedy += without_start_adapter(config)
    else:
        remedy = "Give one such as RUN_DIR/checkpoints/step-000100."
    raise UserError(f"run.resume_from: {path} {problem}. {remedy}")
