"""The commands. torch is imported late, so that `--help` does not wait for it."""

import argparse
import functools
import gc
import importlib
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import tyro

from minirl import recipe
from minirl.algorithms import is_supervised
from minirl.config import Config
from minirl.engine.launcher import Launcher
from minirl.errors import SharedError, Stopped, UserError, suggest
from minirl.report.console import say

_USAGE = """\
usage: minirl train [RECIPE] [--section.key VALUE ...]
       minirl plan [RECIPE] [--section.key VALUE ...] --gpus N --gpu-memory-gib G [--json]
       minirl preview [RECIPE] [--section.key VALUE ...] [--rows N]
       minirl score FILE [RECIPE] [--section.key VALUE ...]
       minirl export RUN_DIR [--step N] [--output FOLDER] [--dtype DTYPE]

Each command has a --help. For several ranks: torchrun --nproc-per-node N -m minirl train"""


def main(argv: Sequence[str] | None = None) -> None:
    commands: dict[str, Callable[[list[str]], None]] = {
        "train": _train,
        "plan": _plan,
        "preview": _preview,
        "score": _score,
        "export": _export,
    }
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print(_USAGE)
        elif command in commands:
            commands[command](arguments)
        else:
            raise UserError(f"There is no command {command}. {suggest(command, commands)}")
    except UserError as error:
        say(f"error: {error}", sys.stderr)
        sys.exit(1)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)


def _train(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        recipe.parse(arguments)  # prints the help and exits

    launcher = Launcher()
    with launcher.outlived_by_nothing():
        _import_torch()
        from minirl import rl, supervised
        from minirl.engine.heartbeat import Heartbeat
        from minirl.engine.ranks import Ranks
        from minirl.engine.rendezvous import Rendezvous
        from minirl.progress import computing, progress

        rendezvous = Rendezvous.attend()
    exit_code, heartbeat = 0, Heartbeat(rendezvous, launcher)
    mistake = None
    try:
        heartbeat.configure(config := recipe.parse(arguments))
    except UserError as error:
        mistake = error  # it waits until the ranks can agree on who reports it
    with heartbeat:
        with progress.shown_by(computing()):
            ranks = Ranks.join(rendezvous)
        heartbeat.follow(ranks)
        try:
            with ranks.together():
                if mistake:
                    raise mistake
            (supervised if is_supervised(config) else rl).train(config, ranks)
        except Stopped as stop:
            exit_code = 128 + stop.args[0]
        except SharedError as error:
            exit_code = 1
            if ranks.is_first:
                say(f"error: {error}", sys.stderr)
        ranks.meet()  # torchrun ends every rank as soon as one exits with an error
    ranks.leave()
    if exit_code:
        sys.exit(exit_code)


@functools.cache
def _import_torch() -> None:
    # torch reads this once. Huge pages make the large, short-lived tensors of a CPU step cheaper to allocate.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # On a card, one block of memory that grows leaves far fewer gaps than many of fixed size.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # torch makes a great many lasting objects. Scanning them slows the start, the exit and the odd step.
    gc.disable()
    importlib.import_module("torch._dynamo")
    importlib.import_module("minirl.rl")
    gc.freeze()
    gc.enable()


def _plan(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "minirl plan [RECIPE] [--section.key VALUE ...]",
        description="Say whether a run fits, and with which settings. It reads config.json, and needs no GPU.",
        epilog="The recipe and the settings are those of minirl train. It exits with 1 if the run cannot fit.",
        allow_abbrev=False,
    )
    parser.add_argument("--gpus", type=_positive(int), default=1, metavar="N", help="over all nodes (default: 1)")
    parser.add_argument("--gpu-memory-gib", type=_positive(float), default=80, metavar="G", help="(default: 80)")
    parser.add_argument("--gpus-per-node", type=_positive(int), default=8, metavar="N", help="(default: 8)")
    parser.add_argument(
        "--host-memory-gib", type=_positive(float), default=math.inf, metavar="G", help="of a node (default: enough)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    cards, config = _parse(parser, arguments, "plan")

    from minirl.engine import planner
    from minirl.engine.plan import Machine, Setup
    from minirl.report import plans
    from minirl.sources import find_shapes

    machine = Machine.described(cards.gpus, cards.gpus_per_node, cards.gpu_memory_gib, cards.host_memory_gib)
    setup = Setup.at_the_limits(config, find_shapes(config, sys.stderr.isatty()), machine)
    plan = planner.make_plan(setup)
    say(json.dumps(plans.as_json(setup, plan)) if cards.json else plans.whole(setup, plan))
    if not planner.fits(setup, plan):
        sys.exit(1)


def _preview(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "minirl preview [RECIPE] [--section.key VALUE ...]",
        description="Show the first rows as the model will see them, and check all. It needs no weights and no GPU.",
        epilog="The recipe and the settings are those of minirl train.",
        allow_abbrev=False,
    )
    parser.add_argument("--rows", type=_positive(int), default=3, metavar="N", help="how many to show (default: 3)")
    own, config = _parse(parser, arguments, "preview")

    from minirl.preview import preview

    preview(config, own.rows)


def _score(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "minirl score FILE [RECIPE] [--section.key VALUE ...]",
        description="Print a JSON line with the reward of each row's `completion`. It needs no weights and no GPU.",
        epilog="The recipe and the settings are those of minirl train. It exits with 1 if a function fails on a row.",
        allow_abbrev=False,
    )
    if not arguments or arguments[0].startswith("-"):
        parser.parse_known_args(arguments)  # for --help
        raise UserError("Give the file first: minirl score FILE [RECIPE] [--section.key VALUE ...]")
    if len(arguments) == 1:
        raise UserError("Give the rewards too: a recipe after the file, or --reward.functions.")
    _, config = _parse(parser, arguments[1:], "score")

    from minirl.score import score

    score(arguments[0], config)


def _parse(parser: argparse.ArgumentParser, arguments: list[str], command: str) -> tuple[argparse.Namespace, Config]:
    """A command's own flags, and the run's settings."""
    own, settings = parser.parse_known_args(arguments)
    for flag in (word.partition("=")[0] for word in settings if word.startswith("--")):
        if "." not in flag and flag != "--algorithm":
            names = [f"--{name.replace('_', '-')}" for name in vars(own)]
            raise UserError(f"There is no flag {flag}. {suggest(flag, [*names, '--section.key'])}")
    return own, recipe.parse(settings, command)


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:  # argparse names the function in its message
        if not 0 < (number := kind(text)) < 1e9:
            raise ValueError
        return number

    return positive_number


def _export(arguments: list[str]) -> None:
    def export(
        run_dir: Path,
        /,
        step: Literal["last", "best"] | int = "last",
        output: Path | None = None,
        dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    ) -> None:
        """Write one of a run's checkpoints as a Hugging Face folder.

        Args:
            run_dir: The run folder.
            step: The newest checkpoint, the one with the best evaluation, or that of a given step.
            output: Where to write. By default RUN_DIR/model-step-N.
            dtype: By default that of the run's own export.
        """
        from minirl.engine.export import export_checkpoint

        say(f"The model is in {export_checkpoint(run_dir, step, output, dtype)}")

    tyro.cli(export, args=arguments, prog="minirl export")
