"""The commands and their flags. torch is imported late, so that `--help` does not wait for it."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro
from tyro.conf import FlagCreatePairsOff, Positional, arg
from tyro.constructors import PrimitiveConstructorSpec

from minirl import __version__, launch, recipe
from minirl.checkpoint.origin import with_origin
from minirl.checkpoint.stored_settings import with_stored
from minirl.config import Auto, Config, Dtype, EvalConfig, override
from minirl.utils.console import say
from minirl.utils.errors import SharedError, Stopped, UserError, suggest

_USAGE = """\
usage: minirl train [RECIPE] [--section.key VALUE ...]        train a model
       minirl plan [RECIPE] [...] --gpus N --gpu-memory-gib G   say whether the run fits
       minirl preview [RECIPE] [...]                            show the rows as the model will see them
       minirl score FILE [RECIPE] [...]                         give the rewards of a file's completions
       minirl eval [RECIPE] [...] [--samples N]                 measure a model's reward and pass@k
       minirl generate [RECIPE] [...] --output FILE             sample completions, as rows for SFT
       minirl plot RUN_DIR [RUN_DIR ...]                        draw the curves
       minirl export RUN_DIR [--step N]                         write a checkpoint as a Hugging Face folder

Each command has a --help. For several ranks: torchrun --nproc-per-node N -m minirl train"""
_Flags = TypeVar("_Flags")


def _read_by(read: Callable[[str], Any], metavar: str) -> Any:
    """Return the annotation that has tyro read a flag's one word with this function."""
    return PrimitiveConstructorSpec(1, metavar, lambda words: read(words[0]), lambda _: True, lambda x: [str(x)])


def _positive(number: float) -> float:
    if not 0 < number < 1e9:
        raise ValueError(f"{number} is not above 0 and below 1e9")
    return number


def _finite(word: str) -> float:
    if not math.isfinite(number := float(word)):
        raise ValueError(f"{word} is not a finite number")
    return number


def _step(word: str) -> int | str:
    if word.isdecimal():
        return int(word)
    if word not in ("last", "best"):
        raise ValueError(f"{word!r} is not a step's number, last or best")
    return word


_Count = Annotated[int, _read_by(lambda word: _positive(int(word)), "N")]
_Gib = Annotated[float, _read_by(lambda word: _positive(float(word)), "G")]


@dataclass
class _PlanFlags:
    """Say whether a run fits, and with which settings, or exit with 1. It needs no weights."""

    gpus: _Count = 1
    """The number of GPUs, over all nodes."""
    gpu_memory_gib: _Gib = 80
    gpus_per_node: _Count = 8
    host_memory_gib: _Gib = math.inf
    """The memory of a node."""
    json: bool = False
    """Print one JSON object."""


@dataclass
class _PreviewFlags:
    """Show the first rows as the model will see them, and check all. It needs no weights."""

    rows: _Count = 3
    """How many rows to show."""


@dataclass
class _ScoreFlags:
    """Print a JSON line with the reward of each row's `completion`. It needs no weights."""


@dataclass
class _EvalFlags:
    """Measure the reward and pass@k of model.path on the held-out rows, on any number of ranks."""

    samples: Annotated[int | None, _read_by(lambda word: _positive(int(word)), "N")] = None
    """Completions for each prompt. By default eval.samples."""
    greedy: bool = False
    """One completion for each prompt, at temperature 0."""
    pass_reward: Annotated[float | None, arg(metavar="R")] = None
    """The least reward that passes. By default 1, for each function."""
    output: Annotated[Path | None, arg(metavar="FILE")] = None
    """Where the completions go. By default beside run.dir."""
    json: bool = False
    """Print one JSON object."""


@dataclass
class _GenerateFlags:
    """Sample completions for data.train with the rollout settings, and write them as rows for SFT."""

    output: Annotated[Path, arg(metavar="FILE")]
    """A new JSON Lines file. After a stop, the same command goes on."""
    samples: _Count = 1
    """Completions for each prompt."""
    min_reward: Annotated[float | None, _read_by(_finite, "R")] = None
    """Leave out the completions with a lower reward."""
    keep: Annotated[int | None, _read_by(lambda word: _positive(int(word)), "N")] = None
    """Keep only this many for each prompt, those with the highest rewards."""


@dataclass
class _PlotFlags:
    """Draw the curves of one run, or of several together."""

    run_dir: Annotated[Positional[Path], arg(metavar="RUN_DIR")]
    other_run_dirs: Annotated[Positional[tuple[Path, ...]], arg(metavar="[RUN_DIR ...]")] = ()
    output: Annotated[Path | None, arg(metavar="FILE")] = None
    """A .png, .svg or .pdf file. By default curves.png, in a single run's folder or else here."""


@dataclass
class _ExportFlags:
    """Write a checkpoint as a Hugging Face folder."""

    run_dir: Annotated[Positional[Path], arg(metavar="RUN_DIR")]
    step: Annotated[int | str, _read_by(_step, "N|last|best")] = "last"
    """A step's number, the last step, or the best by evaluation."""
    output: Annotated[Path | None, arg(metavar="DIR")] = None
    """By default RUN_DIR/model-step-N."""
    dtype: Auto | Dtype = "auto"
    """By default that of the run's own export."""
    base: Annotated[str, arg(metavar="MODEL")] = ""
    """After LoRA, a copy of the model that the run started from, if that has moved."""
    adapter: bool = False
    """After LoRA, write only the adapter, by default to RUN_DIR/adapter-step-N. That needs no base, unless the run
    started from another adapter as model.path."""


def main(argv: Sequence[str] | None = None) -> None:
    runs = _train, _plan, _preview, _score, _eval, _generate, _plot, _export
    commands = {run.__name__.removeprefix("_"): run for run in runs}
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print(_USAGE)
        elif command == "--version":
            print(f"minirl {__version__}")
        elif command in commands:
            commands[command](arguments)
        else:
            raise UserError(f"There is no command {command}. {suggest(command, commands)}")
    except UserError as error:
        if not isinstance(error, SharedError):  # the first rank has told of that
            _tell(error)
        sys.exit(1)
    except Stopped as stop:
        sys.exit(128 + stop.args[0])
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)


def _tell(error: UserError) -> None:
    say(f"error: {error}", sys.stderr)
    if "--data.columns " in str(error):  # many errors advise it, and a lost entry could change what is trained on
        say("That flag replaces a recipe's data.columns. If there are any, repeat them in it.", sys.stderr)


def _train(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        recipe.parse(arguments)  # prints the help and exits
    launch.as_a_rank(lambda: recipe.parse(arguments, "train", with_stored), launch.run_loop, _tell)


def _plan(arguments: list[str]) -> None:
    flags, words = _flags_and_settings(_PlanFlags, arguments, "plan")
    config = _settings(words, flags, "plan")

    from minirl.cli.plan import plan
    from minirl.planner.plan import Machine

    machine = Machine.described(flags.gpus, flags.gpus_per_node, flags.gpu_memory_gib, flags.host_memory_gib)
    plan(config, machine, flags.json)


def _preview(arguments: list[str]) -> None:
    flags, words = _flags_and_settings(_PreviewFlags, arguments, "preview")
    config = _settings(words, flags, "preview")

    from minirl.cli.preview import preview

    preview(config, flags.rows)


def _score(arguments: list[str]) -> None:
    flags, words = _flags_and_settings(_ScoreFlags, arguments, "score FILE")
    if len(words) < 2 or words[0].startswith("-"):
        raise UserError("Give the file, and then a recipe or the rewards: minirl score FILE --reward.functions math")
    config = _settings(words[1:], flags, "score")

    from minirl.cli.score import score

    score(words[0], config)


def _eval(arguments: list[str]) -> None:
    flags, words = _flags_and_settings(_EvalFlags, arguments, "eval")

    def work(config: Config, ranks: Any) -> None:
        from minirl.cli.evaluate import Options, evaluate

        evaluate(Options(flags.pass_reward, flags.output, flags.json), config, ranks)

    launch.as_a_rank(lambda: _eval_settings(words, flags), work, _tell)


def _eval_settings(words: list[str], flags: _EvalFlags) -> Config:
    """Return the settings, in which any flag about sampling wins over the recipe's `eval` section."""
    config = _settings(words, flags, "eval")
    flagged = _flagged(words)
    for key in ("temperature", "top_p", "max_new_tokens"):
        if f"rollout.{key}" in flagged and f"eval.{key}" not in flagged:
            config = override(config, {f"eval.{key}": "rollout"})
    if flags.greedy:
        config = override(config, {"eval.temperature": 0.0})
    if flags.samples:
        config = override(config, {"eval.samples": flags.samples})
    if config.eval_rollout.temperature > 0:
        return config
    if config.eval.samples > 1 and (flags.samples or "eval.samples" in flagged):
        flag = "--samples" if flags.samples else "--eval.samples"
        how = "without --greedy" if flags.greedy else "with an --eval.temperature above 0"
        raise UserError(f"Greedy completions of a prompt are all the same. Leave out {flag}, or sample {how}.")
    return override(config, {"eval.samples": 1})


def _generate(arguments: list[str]) -> None:
    flags, words = _flags_and_settings(_GenerateFlags, arguments, "generate")

    def work(config: Config, ranks: Any) -> None:
        from minirl.cli.generate import Options, generate

        generate(Options(flags.output, flags.min_reward, flags.keep), config, ranks)

    launch.as_a_rank(lambda: _generate_settings(words, flags), work, _tell)


def _generate_settings(words: list[str], flags: _GenerateFlags) -> Config:
    """Return the settings, with an `eval` section that samples as `rollout` says."""
    config = _settings(words, flags, "generate")
    for name in sorted(_flagged(words)):
        if name.startswith("eval.") or name == "rollout.group_size":
            other = "samples" if name.endswith(("samples", "size")) else name.replace("eval.", "rollout.")
            raise UserError(f"minirl generate does not use {name}. Give --{other.replace('_', '-')} in its place.")
    if flags.output.suffix.lower() in (".gz", ".csv", ".tsv", ".parquet"):
        raise UserError(f"{flags.output} would not be read as the JSON Lines that it holds. End --output in .jsonl.")
    if flags.samples > 1 and (config.rollout.temperature == 0 or config.rollout.top_k == 1):
        how = "--rollout.top-k 0" if config.rollout.temperature else "a --rollout.temperature above 0"
        raise UserError(f"Greedy completions of a prompt are all the same. Leave out --samples, or give {how}.")
    return override(config, {"eval": EvalConfig(samples=flags.samples)})


def _flagged(words: list[str]) -> set[str]:
    """Return the names of the settings that these words give as flags."""
    return {word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")}


def _plot(arguments: list[str]) -> None:
    flags = _flags_alone(_PlotFlags, arguments, "plot", ["--output"])

    from minirl.report.plot import plot

    run_dirs = [flags.run_dir, *flags.other_run_dirs]
    output = flags.output or (Path() if flags.other_run_dirs else flags.run_dir) / "curves.png"
    plot(run_dirs, output)
    say(f"The curves are in {output}")


def _export(arguments: list[str]) -> None:
    flags = _flags_alone(_ExportFlags, arguments, "export", ["--step", "--output", "--dtype", "--base", "--adapter"])

    from minirl.cli.export import export_checkpoint

    base = os.path.realpath(flags.base) if os.path.exists(flags.base) else flags.base
    output = export_checkpoint(flags.run_dir, flags.step, flags.output, flags.dtype, base, flags.adapter)
    say(f"The {'adapter' if flags.adapter else 'model'} is in {output}")


def _flags_and_settings(kind: type[_Flags], arguments: list[str], command: str) -> tuple[_Flags, list[str]]:
    """Return a command's own flags, and the other words, which are a recipe and settings as for `train`."""
    usage = f"minirl {command} [RECIPE] [--section.key VALUE ...]"
    about = f"{kind.__doc__} The recipe and the settings are those of minirl train."
    return tyro.cli(
        kind, args=arguments, prog=usage, description=about, return_unknown_args=True, config=[FlagCreatePairsOff]
    )


def _settings(words: list[str], flags: Any, command: str) -> Config:
    for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
        if "." not in flag and flag != "--algorithm":
            names = [f"--{name.replace('_', '-')}" for name in vars(flags)]
            raise UserError(f"There is no flag {flag}. {suggest(flag, [*names, '--section.key'])}")
    return recipe.parse(words, command, with_origin)


def _flags_alone(kind: type[_Flags], arguments: list[str], command: str, names: list[str]) -> _Flags:
    """Return the flags of a command that takes no settings. Its `names` may be cut short, as in --out."""
    words = []
    for word in arguments:
        flag, equals, value = word.partition("=")
        matches = [name for name in ("--help", *names) if name.startswith(flag)]
        if flag.startswith("--") and not matches:
            words.append(flag)
            break  # the complaint would quote its values, which may hold a key
        words.append(matches[0] + equals + value if len(matches) == 1 else word)
    return tyro.cli(kind, args=words, prog=f"minirl {command}", config=[FlagCreatePairsOff])
