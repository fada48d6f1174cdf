"""The files that hold a folder's weights: safetensors or PyTorch's `.bin`, whole or in shards with an index.

Both kinds are mapped into memory for one read at a time, so a rank touches only the rows that it asks for. The folder
may also be a checkpoint, whose index then stands for one file with its policy's weights.
"""

import contextlib
import functools
import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minirl.model.checkpoint_tensors import CHECKPOINT_INDEX, saved_tensors
from minirl.utils.errors import UserError
from minirl.utils.files import read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# The first of these that a folder has holds its weights or lists their shards, as in transformers.
ENTRY_FILES = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
_LOCAL_ENTRY_FILES = (*ENTRY_FILES, CHECKPOINT_INDEX)
NAMED_FILE_KEY = "transformers_weights"  # with this, `config.json` names a file in place of those
VALUE_HEAD_FILES = ("value_head.safetensors", "value_head.bin")  # LLaMA-Factory saves one beside a language model
UNTRAINED_FILE = "untrained.safetensors"  # in a checkpoint
_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16", "torch.float64", "torch.float32", "torch.float16", "torch.bfloat16")


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    shape: list[int]
    dtype: str

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOAT_DTYPES

    def read(self, rows: slice) -> Tensor:
        with open_tensors(self.path) as tensors:
            return tensors[self.name][rows]

    def check(self, shape: list[int]) -> None:
        """Refuse a tensor that cannot be a weight of this shape."""
        if self.shape != shape:
            raise UserError(f"{self.path}: {self.name} has the shape {self.shape}, but config.json means {shape}.")
        if not self.is_float:
            raise UserError(f"{self.path}: {self.name} is {self.dtype}. Quantised weights are not supported.")


@dataclass(frozen=True)
class JoinedTensor(StoredTensor):
    """The rows of some matrices or stacks of them, all of one shape, as a matrix. It goes by the first's name."""

    parts: tuple[StoredTensor, ...]

    @classmethod
    def of(cls, parts: Sequence[StoredTensor]) -> "JoinedTensor":
        first = parts[0]
        shape = [len(parts) * math.prod(first.shape[:-1]), first.shape[-1]]
        return cls(first.path, first.name, shape, first.dtype, tuple(parts))

    def read(self, rows: slice) -> Tensor:
        first, end, _ = rows.indices(self.shape[0])
        *stack, size, _ = self.parts[0].shape
        pieces = []
        with contextlib.ExitStack() as files:
            opened = functools.cache(lambda path: files.enter_context(open_tensors(path)))
            for matrix in range(first // size, math.ceil(end / size)):
                number, place = divmod(matrix, math.prod(stack))
                stored = opened(self.parts[number].path)[self.parts[number].name]
                own = slice(max(first - matrix * size, 0), min(end - matrix * size, size))
                pieces.append(stored[place, own] if stack else stored[own])
            return torch.cat(pieces)


def weight_files(folder: Path) -> list[Path]:
    """Return the files of the model's weights, which need not all be there. A value head's file is not among them."""
    if not (entry := _entry_file(folder)):
        raise UserError(f"{folder} has no weights. It needs one of {', '.join(ENTRY_FILES)}.")
    if entry.suffix != ".json":
        return [entry]
    return [folder / name for name in sorted(set(read_json(entry).get("weight_map", {}).values()))]


def has_weights(folder: Path) -> bool:
    return bool((entry := _entry_file(folder)) and entry.exists()) and all(
        file.exists() for file in weight_files(folder)
    )


def is_checkpoint(folder: Path) -> bool:
    return _entry_file(folder) == folder / CHECKPOINT_INDEX


def stored_tensors(folder: Path) -> list[StoredTensor]:
    """Return what the files say that they hold, with a value head's file last. No weight is read."""
    others = first_existing(folder, (UNTRAINED_FILE,)), first_existing(folder, VALUE_HEAD_FILES)
    paths = filter(None, [*weight_files(folder), *others])
    return [stored for path in paths for stored in tensors_in(path)]


def tensors_in(path: Path) -> list[StoredTensor]:
    found = []
    with open_tensors(path) as tensors:
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor):
                found.append(StoredTensor(path, name, list(tensor.shape), str(tensor.dtype)))
            else:
                found.append(StoredTensor(path, name, tensor.get_shape(), tensor.get_dtype()))
    return found


def first_rows(tensors: Sequence[StoredTensor]) -> bytes:
    """Return the first row of each tensor, in fp32. Any training changes some of them."""
    rows: dict[tuple[Path, str], bytes] = {}
    for path in {stored.path for stored in tensors}:
        with open_tensors(path) as opened:
            names = [stored.name for stored in tensors if stored.path == path]
            for name in names:
                first = opened[name][:1]
                rows[path, name] = (first[:, :1] if first.ndim == 3 else first).float().numpy().tobytes()
    return b"".join(rows[stored.path, stored.name] for stored in tensors)


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Mapping[str, Any]]:
    """Give a file's tensors by name. A slice of one's rows is a tensor, and no other rows are read from the disk."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt") as file:
                yield {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        elif path.name == CHECKPOINT_INDEX:
            yield saved_tensors(path.parent, "policy/weight/")
        else:
            yield _map_pickle(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Download or copy it again.") from None


def _map_pickle(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        if file.read(1) == pickle.PROTO:  # a newer file is a zip archive
            program = f"import torch; p = {str(path)!r}; torch.save(torch.load(p, 'cpu', weights_only=True), p)"
            raise UserError(
                f"{path} is in the format of torch before 1.6, which cannot be read in parts. Convert it:\n"
                f'  python -c "{program}"'
            )
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        content = None
    except RuntimeError:
        raise OSError("it is not a whole file of torch.save") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds objects other than tensors, which could run code. Save a state_dict() there.")
    return {name: value.detach() for name, value in content.items() if isinstance(value, Tensor)}


def _entry_file(folder: Path) -> Path | None:
    config = folder / "config.json"
    if config.exists() and (named := read_json(config).get(NAMED_FILE_KEY)):
        return folder / str(named)
    return first_existing(folder, _LOCAL_ENTRY_FILES)


def first_existing(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)
