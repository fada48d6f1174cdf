"""The commands. torch is imported late, so that `--help` does not wait for it."""

import os
import sys
from collections.abc import Sequence

from minirl import recipe
from minirl.errors import SharedError, UserError, suggest
from minirl.report.console import say

_USAGE = """\
usage: minirl train [RECIPE] [--section.key VALUE ...]

`minirl train --help` lists the settings. For several ranks: torchrun --nproc-per-node N -m minirl train"""


def main(argv: Sequence[str] | None = None) -> None:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print(_USAGE)
        elif command == "train":
            _train(arguments)
        else:
            raise UserError(f"There is no command {command}. {suggest(command, ['train'])}")
    except UserError as error:
        _show(error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def _train(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        recipe.parse(arguments)  # prints the help and exits

    # torch reads this once. Huge pages make the large, short-lived tensors of a CPU step cheaper to allocate.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from minirl import rl
    from minirl.engine.ranks import Ranks

    ranks = Ranks.join()
    try:
        with ranks.together():
            config = recipe.parse(arguments)
        rl.train(config, ranks)
    except SharedError as error:
        if ranks.is_first:
            _show(error)
        ranks.leave()  # waits for the message: torchrun ends every rank as soon as one exits
        sys.exit(1)
    ranks.leave()


def _show(error: UserError) -> None:
    say(f"error: {error}", sys.stderr)
