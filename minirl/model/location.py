"""Where a model's files are. A folder that holds an adapter stands for its base, with the adapter merged in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from minirl.model.adapter import ADAPTER_CONFIG, VERL_FOLDER, Adapter
from minirl.model.checkpoint_tensors import CHECKPOINT_INDEX
from minirl.model.description import DESCRIPTION_FILES
from minirl.model.download import locate
from minirl.model.weight_files import has_weights
from minirl.utils.errors import UserError
from minirl.utils.files import read_json

MERGED_KEY = "minirl_merged_adapters"  # in an export's config.json, so that none of them is added again
_MAX_ADAPTERS = 16  # one upon another. More can only be a circle


@dataclass(frozen=True)
class Location:
    path: str
    """The plain model under any adapters: a folder, or NAME[@REVISION] on the hub."""
    folder: Path
    """Its folder, to which the weights may have yet to be downloaded."""
    adapters: tuple[Adapter, ...] = ()
    """In the order in which they were trained."""

    @property
    def is_local(self) -> bool:
        return self.folder == Path(self.path)

    def with_adapter(self, adapter: Adapter) -> "Location":
        return replace(self, adapters=(*self.adapters, adapter))

    def merged_adapters(self) -> tuple[int, ...]:
        """Return the fingerprints of all the adapters that the model is known to contain."""
        found = set(read_json(self.folder_with("config.json") / "config.json").get(MERGED_KEY) or ())
        for adapter in self.adapters:
            found |= {adapter.fingerprint(), *adapter.earlier_adapters}
        return tuple(sorted(found))

    def folder_with(self, file: str) -> Path:
        """Return the folder of the last adapter that has this file, or else the plain model's."""
        folders = [adapter.folder for adapter in reversed(self.adapters)]
        return next((folder for folder in folders if (folder / file).exists()), self.folder)


def find_model(setting: str, path: str, files: Sequence[str], needs_weights: bool = False, base: str = "") -> Location:
    """Find a setting's model, with those of the small `files` that it has. `base` replaces the one an adapter names."""
    adapters: list[Adapter] = []
    folder = locate(setting, path, files, needs_weights)
    while adapter := _adapter_in(folder):
        adapters.insert(0, adapter)
        is_checkpoint = (folder / CHECKPOINT_INDEX).exists()
        if adapter.folder != folder or (has_weights(folder) and not is_checkpoint):  # it lies beside its base
            break
        if len(adapters) > _MAX_ADAPTERS:
            raise UserError(f"{setting}: the adapter in {folder} leads back to itself. {adapter.how_to_name_base()}")
        path, base = base or adapter.base, ""
        folder = _locate_base(setting, adapter, path, files, needs_weights)
    return Location(path, folder, tuple(adapters))


def find_adapter(setting: str, path: str) -> Adapter:
    """Return the adapter in a folder or on the hub, without its base."""
    if Path(path, "metrics.jsonl").exists() and Path(path, "adapter", ADAPTER_CONFIG).exists():
        raise UserError(f"{setting}: {path} is a run folder. Its adapter is in {path}/adapter.")
    if not (adapter := _adapter_in(locate(setting, path, DESCRIPTION_FILES))):
        remedy = "If it is a whole model, give it as --model.path, with --lora.path ''."
        raise UserError(f"{setting}: {path} has no {ADAPTER_CONFIG}. {remedy}")
    return adapter


def _adapter_in(folder: Path) -> Adapter | None:
    places = (place for place in (folder, folder / VERL_FOLDER) if (place / ADAPTER_CONFIG).exists())
    return next(map(Adapter.read, places), None)


def _locate_base(setting: str, adapter: Adapter, path: str, files: Sequence[str], needs_weights: bool) -> Path:
    if not path:
        raise UserError(f"{setting}: the adapter in {adapter.folder} names no base model. {adapter.how_to_name_base()}")
    try:
        return locate(f"{setting}: the base of the adapter in {adapter.folder}", path, files, needs_weights)
    except UserError as error:
        raise UserError(f"{error}\n{adapter.how_to_name_base()}") from None
