"""`minirl export`: a checkpoint as a Hugging Face folder, on the CPU and one file's worth of tensors at a time."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from minirl.checkpoint.files import CheckpointFolder, Manifest, merit
from minirl.checkpoint.run_folder import RunFolder
from minirl.data.tokenizer import Tokenizer
from minirl.model.adapter import ADAPTER_CONFIG, NOTES_FILE, Adapter, AdapterDescription
from minirl.model.architecture import Architecture
from minirl.model.checkpoint_tensors import saved_tensors
from minirl.model.description import Description, read_description_files
from minirl.model.folder import write_model
from minirl.model.lora_export import LoraExport, write_adapter, write_merged
from minirl.model.sources import Source, read_source
from minirl.model.transformer import on_meta
from minirl.model.weights import Weights
from minirl.utils.errors import UserError
from minirl.utils.files import disk_errors, read_json, read_text


def export_checkpoint(
    run_dir: Path, step: int | str, output: Path | None, dtype_name: str, base: str = "", adapter_only: bool = False
) -> Path:
    """Write the policy of a checkpoint, and return its folder. Only LoRA's merge needs another folder."""
    run = RunFolder(run_dir)
    has_final_adapter = step == "last" and not adapter_only and (run.adapter / NOTES_FILE).exists()
    if has_final_adapter and not (run.model.exists() and run.checkpoints.steps()):
        return _merge(run.adapter, _unused(output or run.model), dtype_name, base)

    number = _choose_step(run.checkpoints, step)
    checkpoint = run.checkpoints.of(number)
    output = _unused(output or run_dir / f"{'adapter' if adapter_only else 'model'}-step-{number}")
    manifest = Manifest.read(checkpoint)
    manifest.verify(checkpoint, manifest.files)
    if step == "best" and not manifest.reward_version:  # the logs do not say which rewards an evaluation had
        _refuse_second_best(run_dir, manifest)
    is_lora = (checkpoint / ADAPTER_CONFIG).exists()
    if (base or adapter_only) and not is_lora:
        raise UserError(f"{checkpoint} holds a whole model, and no adapter. Leave out --base and --adapter.")
    if is_lora and not adapter_only:
        return _merge(checkpoint, output, dtype_name, base)

    dtype = getattr(torch, manifest.export_dtype if dtype_name == "auto" else dtype_name)
    description = Description(read_description_files(checkpoint), {}, Tokenizer(checkpoint).end_ids, dtype)
    if adapter_only:
        _write_adapter(checkpoint, output, description, base)
    else:
        _write_whole(checkpoint, output, description, manifest.dithered)
    return output


def _unused(output: Path) -> Path:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} already exists. Give another --output.")
    return output


def _write_whole(checkpoint: Path, output: Path, description: Description, dithered: bool) -> None:
    """Round as the run did, so that the export is the very policy that it sampled."""
    saved = saved_tensors(checkpoint, "policy/weight/")

    def read(name: str) -> Tensor:
        with disk_errors(f"Cannot read {checkpoint}"):
            return saved[name][:] if dithered else saved[name][:].to(description.dtype)

    model_config = Architecture.read(checkpoint / "config.json")
    description = replace(description, layout=Weights(checkpoint, model_config).read_layout())
    write_model(output.resolve(), dict(on_meta(model_config).named_parameters()), read, description)


def _write_adapter(checkpoint: Path, output: Path, description: Description, base: str) -> None:
    adapter, path = Adapter.read(checkpoint), output.resolve()
    known = adapter.base_fingerprint, adapter.earlier_adapters
    about = AdapterDescription(adapter.spec, base or adapter.base, *known, scalar="score.weight" in adapter.tensors)
    description = replace(description, adapter=about)
    if base or read_json(checkpoint / NOTES_FILE)["is_stacked"]:
        LoraExport(_base_of(adapter, base), description).write_adapter(path, adapter.read_all())
    else:
        write_adapter(path, adapter.read_all(), description)


def _base_of(adapter: Adapter, base: str) -> Source:
    """Return the model that the adapter was trained on, from where it was then or else from `base`."""
    try:
        source = read_source("The base model", base or adapter.base)
        source.weights(show_progress=False).check_is_base_of(adapter)
    except UserError as error:
        raise UserError(f"{error}\nGive a copy of {adapter.base} as --base.") from None
    return source


def _merge(folder: Path, output: Path, dtype_name: str, base: str) -> Path:
    """Merge the adapter of a checkpoint, or a run's `adapter/`, into its base."""
    adapter = Adapter.read(folder)
    _base_of(adapter, base)
    source = read_source("The adapter", str(folder.resolve()), base=base)
    source = replace(source, model_config=replace(source.stored, scalar="score.weight" in adapter.tensors))
    source = source.fitted_to(source.weights(show_progress=False), "policy")
    dtype = getattr(torch, read_json(folder / NOTES_FILE)["export_dtype"] if dtype_name == "auto" else dtype_name)
    description = Description(source.files(), source.config_changes(), source.tokenizer.end_ids, dtype)
    write_merged(output.resolve(), source, description, torch.device("cpu"))
    return output


def _choose_step(folder: CheckpointFolder, step: int | str) -> int:
    if not (steps := folder.steps()):
        raise UserError(f"There is no checkpoint in {folder.path}.")
    if step == "last":
        return steps[0]
    if step == "best" and (ranking := folder.best_first()):
        return ranking[0]
    if step in steps:
        return int(step)
    which = "that was evaluated" if step == "best" else f"of step {step}"
    raise UserError(f"{folder.path} has no checkpoint {which}. Its steps are {sorted(steps)}.")


def _refuse_second_best(run_dir: Path, best_kept: Manifest) -> None:
    """Raise `UserError` if the run's metrics show a better evaluation, of a step that has no checkpoint."""
    log = run_dir / "metrics.jsonl"
    lines = read_text(log).split("\n")[:-1] if log.exists() else []  # a last line with no end is torn
    trained = [metrics for metrics in map(json.loads, lines) if metrics["step"]]
    best = max([best_kept.metrics, *trained], key=merit)
    if best is not best_kept.metrics:
        raise UserError(
            f"The best evaluation was at step {best['step']}, which has no checkpoint. "
            f"For the best of those that were kept, give --step {best_kept.step}."
        )
