"""The exported model's upload. The token is huggingface_hub's affair, and no setting holds it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCardData, get_token

from minirl.base.console import say
from minirl.base.errors import UserError, hub_errors
from minirl.base.progress import for_up_to, progress
from minirl.config import Config
from minirl.data.tables import is_hub_name
from minirl.engine.run_folder import RunFolder

_ANSWER_SECONDS, _UPLOAD_SECONDS = 60, 6 * 3600


def prepare_upload(config: Config) -> None:
    """Makes the repository, which is the only sure proof that the token may."""
    if not get_token():
        raise UserError("run.hub_repo needs a token. Run `hf auth login`, or set HF_TOKEN.")
    problem = f"run.hub_repo: cannot write to {config.run.hub_repo}."
    with hub_errors(problem), progress.shown_by(for_up_to(_ANSWER_SECONDS)):
        api = HfApi()
        api.auth_check(_create(api, config), write=True)


def upload(config: Config, run: RunFolder) -> None:
    problem = f"The model is safe in {run.model}, but its upload failed. The same command tries again."
    with hub_errors(problem), progress.shown_by(for_up_to(_UPLOAD_SECONDS)):
        (run.model / "README.md").write_text(_card(config, run.last_metrics()), encoding="utf-8")
        name = _create(api := HfApi(), config)
        api.upload_folder(repo_id=name, folder_path=run.model, commit_message="Train with minirl")
    say(f"It is on the hub as {name}")


def _create(api: HfApi, config: Config) -> str:
    return api.create_repo(config.run.hub_repo, private=config.run.hub_private, exist_ok=True).repo_id


def _card(config: Config, metrics: Mapping[str, Any]) -> str:
    """It names what came from the hub, and no local path."""
    base = config.model.path.partition("@")[0] if not Path(config.model.path).is_absolute() else None
    datasets = sorted({re.split("[:@]", source)[0] for source in config.data.train if is_hub_name(source)})
    data = ModelCardData(
        base_model=base, datasets=datasets or None, library_name="transformers", tags=["minirl", config.algorithm]
    )
    results = [f"- `{name}`: {x:.4g}\n" for name, x in metrics.items() if name.startswith("eval_") and x is not None]
    return (
        f"---\n{data.to_yaml()}\n---\n\n# {config.run.hub_repo.rpartition('/')[2]}\n\n"
        f"Trained from {base or 'a local model'} with minirl, by `{config.algorithm}` up to step {config.run.steps}, "
        f"with a learning rate of {config.optim.lr:g}.\n" + "\nOn held-out rows:\n\n" * bool(results) + "".join(results)
    )
