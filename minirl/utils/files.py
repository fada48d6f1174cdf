"""Small jobs on files, with errors that a user can act on."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from minirl.utils.errors import UserError
from minirl.utils.limits import TOO_DEEP
from minirl.utils.text import load_json


@contextlib.contextmanager
def disk_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{doing}: {error.strerror or error}.") from None


def unused_name(path: Path) -> Path:
    """Return `path`, or else the first of `path-2`, `path-3`, ... that does not exist."""
    names = itertools.chain([path], (path.with_name(f"{path.name}-{n}") for n in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(name))


def read_text(path: Path, opener: Callable[..., Any] = open) -> str:
    """Return a UTF-8 file's text, without any byte-order mark. The `opener` may also be `gzip.open`."""
    try:
        with disk_errors(f"Cannot read {path}"), opener(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise not_utf8(path, line=error.object.count(b"\n", 0, error.start) + 1) from None


def not_utf8(path: Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.")


def parse_json(text: str, path: Path, line: int = 1, rule: str = "") -> Any:
    """Parse text that starts at this `line` of a file. An error ends with the `rule` of the file's format."""
    try:
        return load_json(text)
    except json.JSONDecodeError as error:
        problem = f"line {line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno})"
    except RecursionError:
        raise UserError(f"{path}, line {line}: the JSON that starts here is {TOO_DEEP}.") from None
    except ValueError as error:
        problem = f"line {line}: not valid JSON ({error})"
    raise UserError(f"{path}, {problem}. {rule}".strip())


def read_json(path: Path) -> dict[str, Any]:
    content = parse_json(read_text(path), path)
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return content


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, text: str, private: bool = False) -> None:
    """Put the text at `path`, whole or not at all. Only its owner can ever read a `private` file, or its draft."""
    draft = unused_name(path.with_name(f"{path.name}.partial"))
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def bytes_under(folder: Path) -> int:
    """Return the disk space that a folder takes so far. It may be changing, or may not exist yet."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total
