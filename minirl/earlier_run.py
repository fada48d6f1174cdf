"""What a start finds of an earlier run in its folder: that run's settings, and whether it has finished."""

import contextlib
import glob
import os
from pathlib import Path
from typing import Any

from minirl.checkpoint import fingerprints
from minirl.checkpoint.run_folder import RunFolder
from minirl.checkpoint.stored_settings import MENDS, PATHS, changes
from minirl.config import Config, override
from minirl.data.prompts import Prompts
from minirl.engine.ranks import Ranks
from minirl.inputs import read_data, start_functions
from minirl.model.sources import find_sources
from minirl.report.hub import upload
from minirl.utils.console import say
from minirl.utils.errors import SharedError, UserError
from minirl.utils.phases import computing, phase


def stored_settings(config: Config, folder: RunFolder, ranks: Ranks) -> Config | None:
    """Return the settings of the run in the folder, on every rank, or refuse a folder that is not this run's."""
    with ranks.together():
        stored = folder.check(config) if ranks.is_rank0 else None
    return ranks.all_gather(stored)[0]


def has_finished(config: Config, ranks: Ranks) -> bool:
    """Return whether the run in the folder has finished with this length, and if so, say where its model is."""
    folder = RunFolder(Path(config.run.dir))
    length = "epochs" if config.run.epochs else "steps"
    stored = stored_settings(config, folder, ranks)
    if not stored or not ranks.all_gather(os.path.exists(folder.model))[0]:
        return False
    if getattr(stored.run, length) != getattr(config.run, length):
        return False
    if lines := "".join(f"  {line}\n" for name, line in changes(stored, config).items() if name in MENDS):
        raise SharedError(
            f"The run in {folder.path} has finished, with other settings:\n{lines}"
            f"To go on with these, raise --run.{length}. To start anew, give another --run.dir."
        )
    with phase("preparing", probe=computing()):
        ranks.on_rank0(_check_finished_inputs, stored, config)
    ranks.on_rank0(_point_to_the_result, override(config, {"run.steps": stored.run.steps}), folder, length)
    return True


def _check_finished_inputs(stored: Config, config: Config) -> None:
    """Compare the inputs with those that the finished run had, as far as they can still be read."""
    with contextlib.ExitStack() as stack:
        try:
            sources = find_sources(config)
            train: Any
            train, held_out = read_data(config, sources["policy"].tokenizer)
            weights = {role: source.weights(show_progress=False) for role, source in sources.items()}
        except UserError:
            paths = [path for setting in PATHS for path in fingerprints.paths_in(config, setting)]
            gone = [path for path in paths if os.path.isabs(path) and not os.path.exists(path) and not glob.glob(path)]
            if not gone or changes(stored, config).keys() & set(PATHS):
                raise
            say(f"{gone[0]} is gone, so the run's inputs were not compared with those that it had.")
            return
        functions = None
        if isinstance(held_out, Prompts):
            with contextlib.suppress(UserError):  # the model is there, even if the code can no longer start
                functions = start_functions(config, [train, held_out], sources, stack)
        now = fingerprints.take(config, sources, weights, train, held_out, functions)
    for name in fingerprints.check_finished(stored, config, sources["policy"], train, now):
        say(f"changed {name}, after the model was trained")


def _point_to_the_result(config: Config, folder: RunFolder, length: str) -> None:
    say(f"This run has already finished, and its model is in {folder.model}")
    say(f"To go on, raise --run.{length}. To start anew, give another --run.dir.")
    if config.run.hub_repo:  # an earlier upload may have failed
        upload(config, folder)
