"""How files hold the experts' matrices, which are one matrix for each kind here.

Granite's files, and transformers in memory, stack them as [experts, N, K]. Qwen's have a tensor for each expert and
projection. Either form is read, and either can be written.
"""

import re
from collections.abc import Mapping

from torch import Tensor

from minirl.model.architecture import Architecture
from minirl.model.weight_files import JoinedTensor, StoredTensor
from minirl.utils.errors import UserError

_JOINED = re.compile(r"(model\..*\.mlp)\.experts\.(gate_up|down)_proj\.weight")


def joined(tensors: Mapping[str, StoredTensor], model_config: Architecture) -> dict[str, StoredTensor]:
    """Return the tensors, with one matrix in place of each kind's stack or separate ones."""
    tensors = dict(tensors)
    for number, layer in enumerate(model_config.layers):
        if not layer.experts:
            continue
        count, inner, outer = layer.experts.count, layer.intermediate_size, layer.hidden_size
        for kind, rows, width in (("gate_up", 2 * inner, outer), ("down", outer, inner)):
            name = f"model.layers.{number}.mlp.experts.{kind}_proj.weight"
            names = _separate_names(name, count)
            if name in tensors and len(tensors[name].shape) == 3:
                tensors[name] = _join(tensors, [name], [count, rows, width])
            elif name not in tensors and (present := next((tensors[x] for x in names if x in tensors), None)):
                if lacking := [part for part in names if part not in tensors]:
                    raise UserError(f"The weights in {present.path.parent} lack the tensor {lacking[0]}.")
                tensors[name] = _join(tensors, names, [count * rows // len(names), width])
    return tensors


def _join(tensors: dict[str, StoredTensor], names: list[str], shape: list[int]) -> StoredTensor:
    """Take these tensors out, which each have to have this shape, and return them as one."""
    parts = [tensors.pop(name) for name in names]
    for part in parts:
        part.check(shape)
    return JoinedTensor.of(parts)


def split(name: str, tensor: Tensor, parameters: Mapping[str, Tensor], is_stacked: bool) -> dict[str, Tensor]:
    """Undo `joined` for one of a model's `parameters`. Return views of it, by name."""
    if not (match := _JOINED.fullmatch(name)):
        return {name: tensor}
    count = len(parameters[f"{match[1]}.gate.weight"])
    if is_stacked:
        return {name: tensor.unflatten(0, (count, -1))}
    names = _separate_names(name, count)
    return dict(zip(names, tensor.chunk(len(names)), strict=True))


def _separate_names(name: str, count: int) -> list[str]:
    experts, kind, _ = name.rsplit(".", 2)
    projections = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    return [f"{experts}.{expert}.{projection}.weight" for expert in range(count) for projection in projections]
