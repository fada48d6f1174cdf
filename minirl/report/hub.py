"""Uploads the exported model to the Hugging Face Hub. huggingface_hub finds the token, and no setting holds it."""

import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCardData, get_token

from minirl.checkpoint.run_folder import RunFolder
from minirl.config import Config
from minirl.data.tables import is_hub_name
from minirl.data.tokenizer_files import TEMPLATES_FOLDER
from minirl.model.adapter import ADAPTER_CONFIG, NOTES_FILE, VERL_FOLDER, WEIGHT_FILES
from minirl.model.description import DESCRIPTION_FILES, description_files
from minirl.model.weight_files import INDEX_FILE, VALUE_HEAD_FILES, weight_files
from minirl.utils.console import say
from minirl.utils.errors import UserError, hub_errors
from minirl.utils.phases import for_up_to, phase

_ANSWER_SECONDS = 60
_UPLOAD_SECONDS = 6 * 3600
_CARD = "README.md"
# An earlier model's files would be loaded with the new one, or in its place: transformers prefers a single file of
# weights to shards, and an adapter to both.
_REPLACED = (
    *DESCRIPTION_FILES,
    f"{TEMPLATES_FOLDER}/*.jinja",
    *VALUE_HEAD_FILES,
    *("model.safetensors", "model-?????-of-?????.safetensors", INDEX_FILE),
    *("pytorch_model.bin", "pytorch_model-?????-of-?????.bin", "pytorch_model.bin.index.json"),
    *(ADAPTER_CONFIG, f"{VERL_FOLDER}/{ADAPTER_CONFIG}", NOTES_FILE, *WEIGHT_FILES),
)


def prepare_upload(config: Config) -> None:
    """Make the repository now, since that is the only sure proof that the token may write to it."""
    if not get_token():
        raise UserError("run.hub_repo needs a token. Run `hf auth login`, or set HF_TOKEN.")
    problem = f"run.hub_repo: cannot write to {config.run.hub_repo}."
    with hub_errors(problem), phase("uploading", probe=for_up_to(_ANSWER_SECONDS)):
        api = HfApi()
        api.auth_check(_create(api, config), write=True)


def upload(config: Config, run: RunFolder) -> None:
    """Send the export's own files in one commit, which also deletes what is left of an earlier model."""
    problem = f"The model is safe in {run.model}, but its upload failed. The same command tries again."
    with hub_errors(problem), phase("uploading", probe=for_up_to(_UPLOAD_SECONDS)):
        api = HfApi()
        name = _create(api, config)
        files = [*description_files(run.model), INDEX_FILE, *(path.name for path in weight_files(run.model))]
        if not (card := run.model / _CARD).exists() or _is_ours(card):
            card.write_bytes(_signed(_card(config, run.last_metrics()).encode()))
        if not api.file_exists(name, _CARD) or _is_ours(Path(api.hf_hub_download(name, _CARD))):
            files.append(_CARD)
        api.upload_folder(
            repo_id=name,
            folder_path=run.model,
            allow_patterns=files,
            delete_patterns=list(_REPLACED),
            commit_message="Train with minirl",
        )
    say(f"It is on the hub as {name}")


def _create(api: HfApi, config: Config) -> str:
    name = api.create_repo(config.run.hub_repo, private=config.run.hub_private, exist_ok=True).repo_id
    if config.run.hub_private and not api.model_info(name).private:
        raise UserError(
            "It is public, but run.hub_private is true. Make it private on the hub, give another --run.hub-repo, "
            "or, to publish the model, give --run.hub-private false."
        )
    return name


def _signed(card: bytes) -> bytes:
    """Add a checksum, by which a card that the user has written or edited is told from one that we made."""
    return card + b"\n<!-- minirl replaces this card unless it is edited: %08x -->\n" % zlib.crc32(card)


def _is_ours(card: Path) -> bool:
    content = card.read_bytes()
    return content == _signed(content.rpartition(b"\n<!--")[0])


def _card(config: Config, metrics: Mapping[str, Any]) -> str:
    """Return the model card. It names what came from the hub, and no local path."""
    base = config.model.path.partition("@")[0] if not Path(config.model.path).is_absolute() else None
    datasets = sorted({re.split("[:@]", source)[0] for source in config.data.train if is_hub_name(source)})
    data = ModelCardData(
        base_model=base, datasets=datasets or None, library_name="transformers", tags=["minirl", config.algorithm]
    )
    text = (
        f"---\n{data.to_yaml()}\n---\n\n# {config.run.hub_repo.rpartition('/')[2]}\n\n"
        f"Trained from {base or 'a local model'} with minirl, by `{config.algorithm}` up to step {config.run.steps}, "
        f"with a learning rate of {config.optim.lr:g}.\n"
    )
    results = [f"- `{name}`: {x:.4g}\n" for name, x in metrics.items() if name.startswith("eval_") and x is not None]
    if results:
        text += "\nOn held-out rows:\n\n" + "".join(results)
    return text
