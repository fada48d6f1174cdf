"""Writes a model as a Hugging Face folder. `weights.py` reads one, and `description.py` has its small files."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from minirl.model.adapter import PEFT_PREFIX, WEIGHT_FILES
from minirl.model.description import Description
from minirl.model.families import renamed
from minirl.model.rounding import copy_rounded
from minirl.model.weight_files import INDEX_FILE, SINGLE_FILE
from minirl.utils.errors import UserError
from minirl.utils.files import bytes_under, flush_to_disk, unused_name, write_json
from minirl.utils.phases import for_up_to, phase

_DRAFT_MARK = ".minirl-draft"  # a folder that holds this file is an export that did not finish
_FLUSH_SECONDS = 600  # for one file
FILE_BYTES = 2 * 2**30  # an export holds one file's tensors in host memory at a time


def divide_into_files(sizes: Mapping[str, int], last_file: Sequence[str] = ()) -> dict[str, list[str]]:
    """Return the names of the tensors under the name of their file, given their sizes in bytes, and any more to add."""
    files: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            files.append([])
            room = FILE_BYTES
        files[-1].append(name)
        room -= size
    if last_file:
        files.append(list(last_file))
    if len(files) == 1:
        return {SINGLE_FILE: files[0]}
    return {f"model-{n:05}-of-{len(files):05}.safetensors": names for n, names in enumerate(files, 1)}


class FolderWriter:
    """Writes a model or an adapter one file at a time, into a folder that gets its name only once it is whole."""

    def __init__(self, folder: Path, parameters: Mapping[str, Tensor], description: Description) -> None:
        self._folder = folder
        self._parameters, self._description = parameters, description
        self._draft = folder.with_name(f"{folder.name}.partial")
        self._owns_draft = False
        self._sizes = {name: parameter.numel() * description.dtype.itemsize for name, parameter in parameters.items()}
        self._sizes |= {name: tensor.nbytes for name, tensor in description.layout.untrained.items()}
        trained_sizes = {name: self._sizes[name] for name in parameters}
        self._all_files = divide_into_files(trained_sizes, last_file=list(description.layout.untrained))
        if description.adapter:
            self._all_files = {WEIGHT_FILES[0]: list(parameters)}
        self.files = {file: names for file, names in self._all_files.items() if names[0] in parameters}
        """Those that the caller has to `write`."""

    def begin(self) -> None:
        with self._errors():
            if (self._draft / _DRAFT_MARK).exists():
                shutil.rmtree(self._draft)
            self._draft = unused_name(self._draft)
            self._draft.mkdir(parents=True)
            self._owns_draft = True
            (self._draft / _DRAFT_MARK).touch()
            self._description.write(self._draft)
            if self._description.adapter:  # beside a config.json, transformers would look for the base's weights
                (self._draft / "config.json").unlink()
            if len(self._all_files) > 1:
                weight_map = {name: file for file in self._all_files for name in self._stored_names(file)}
                index = {"metadata": {"total_size": sum(self._sizes.values())}, "weight_map": weight_map}
                write_json(self._draft / INDEX_FILE, index)
        for file in self._all_files.keys() - self.files.keys():
            self.write(file, dict(self._description.layout.untrained))

    def write(self, file: str, tensors: dict[str, Tensor]) -> None:
        with self._errors(), phase("writing", probe=lambda: bytes_under(self._draft)):
            save_file(self._stored(tensors), self._draft / file, metadata={"format": "pt"})
            shutil.copymode(self._draft / _DRAFT_MARK, self._draft / file)  # safetensors lets only the owner read

    def finish(self) -> None:
        with self._errors():
            for path in self._draft.rglob("*"):
                with phase("writing", probe=for_up_to(_FLUSH_SECONDS)):
                    flush_to_disk(path)
            (self._draft / _DRAFT_MARK).unlink()
            self._draft.rename(self._folder)

    def _stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights as the files hold them."""
        family, layout = self._description.family, self._description.layout
        if self._description.adapter:
            return {PEFT_PREFIX + renamed(name, family.module_names): tensor for name, tensor in tensors.items()}
        parts = (layout.stored(name, tensor, self._parameters, family) for name, tensor in tensors.items())
        return {name: tensor for part in parts for name, tensor in part.items()}

    def _stored_names(self, file: str) -> list[str]:
        tensors = {**self._parameters, **self._description.layout.untrained}
        return list(
            self._stored({name: torch.empty(tensors[name].shape, device="meta") for name in self._all_files[file]})
        )

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            if self._owns_draft:
                shutil.rmtree(self._draft, ignore_errors=True)
            raise UserError(f"Cannot write the model to {self._folder}: {error}.") from None


def write_model(
    folder: Path,
    parameters: Mapping[str, Tensor],
    read: Callable[[str], Tensor],
    description: Description,
    device: torch.device | str = "cpu",
) -> None:
    """Write a model from one process. `read` gives each parameter's values, which are rounded on the `device`."""
    writer = FolderWriter(folder, parameters, description)
    writer.begin()
    with phase("writing", total=len(parameters)) as writing:
        for file, names in writer.files.items():
            tensors = {}
            for name in names:
                weight = read(name)
                if weight.dtype != description.dtype:
                    weight = copy_rounded(
                        torch.empty(weight.shape, dtype=description.dtype, device=device), weight, name
                    )
                tensors[name] = weight.cpu()
                writing.tick()
            writer.write(file, tensors)
    writer.finish()
