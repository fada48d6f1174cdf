"""How a source's files hold its model, beyond the values that we train. An export is laid out the same way.

One family's files differ by who saved them: experts are stacked or apart, and a wrapper's prefixes vary. So the names
are taken from the source, and a checkpoint keeps them. The family's names on the hub serve where there are none.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
from torch import Tensor

from minirl.model import expert_layout
from minirl.model.families import WRAPPERS, Family, renamed
from minirl.model.weight_files import UNTRAINED_FILE, StoredTensor, is_checkpoint
from minirl.utils.files import read_json, write_json

NAMES_FILE = "weight_names.json"  # in a checkpoint


@dataclass(frozen=True)
class Layout:
    names: Mapping[str, str] = field(default_factory=dict)
    """Each tensor's name in the source's files, by ours."""
    untrained: Mapping[str, Tensor] = field(default_factory=dict)
    """The weights that the language model does not use, such as a vision tower's."""

    def stored(self, name: str, tensor: Tensor, parameters: Mapping[str, Tensor], family: Family) -> dict[str, Tensor]:
        """Return the views that the files hold of one of a model's `parameters`, under their names there."""
        is_stacked = name in self.names if self.names else family.stacks_experts
        parts = expert_layout.split(name, tensor, parameters, is_stacked)
        return {self.names.get(ours) or renamed(ours, family.stored_names): part for ours, part in parts.items()}

    def write(self, checkpoint: Path) -> None:
        if self.names:
            write_json(checkpoint / NAMES_FILE, dict(self.names))
        if self.untrained:
            (checkpoint / UNTRAINED_FILE).write_bytes(safetensors.torch.save(dict(self.untrained)))


def stored_names(folder: Path, tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    """Return the names that an export should give these tensors of the folder's, by ours."""
    if is_checkpoint(folder):  # its own are ours
        return read_json(folder / NAMES_FILE) if (folder / NAMES_FILE).exists() else {}
    names = {ours: renamed(stored.name, WRAPPERS) for ours, stored in tensors.items()}
    is_bare_decoder = "model" not in names["model.norm.weight"].split(".")  # no head could go beside such names
    return {} if is_bare_decoder else names
