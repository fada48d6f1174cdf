"""A loop's state in a checkpoint: every field of its dataclass, whatever those are, in `state.pt`.

The file holds only plain values and tensors, under the fields' names. So it runs no code when it is opened, and does
not depend on where a class lives. Format 1 had no such file, and `_from_format_1` works the state out.
"""

import io
import json
import pickle
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from minirl.checkpoint.files import FORMAT_1_ROLLOUTS_FILE, STATE_FILE, Manifest
from minirl.config import Config
from minirl.episode import TOKEN_FIELDS, Episode, EpisodeInfo, Episodes, Ragged
from minirl.objectives.advantages import next_kl_coef
from minirl.utils.errors import UserError

_State = TypeVar("_State")
_EPISODE_INFOS = "minirl.episode_infos"  # this key marks a dict as `Episodes`
_FORMAT_1_EPISODE_FIELDS = (
    *("group", "seed", "prompt_ids", "completion_ids", "sampled", "logprobs", "carried_at"),
    *("turns", "state", "finish", "reward", "scores", "extras", "failures"),
)


def storable(state: Any) -> dict[str, Any]:
    """Return the state's fields as they are stored, or refuse one that could not be read back."""
    stored = {}
    for name, value in _fields(state).items():
        if isinstance(value, Episodes):
            value = _flattened(value)
        stored[name] = value.item() if isinstance(value, np.generic) else value
        try:
            torch.load(_serialized(stored[name]), weights_only=True, map_location="cpu")
        except (pickle.PickleError, TypeError, AttributeError):
            raise UserError(
                f"State.{name} cannot be saved. A field can hold Python's numbers, text, tensors, and lists, tuples "
                "and dicts of those. Convert a NumPy value with x.tolist(), and an object of your own with vars(x)."
            ) from None
    return stored


def write_state(checkpoint: Path, state: Any, private: bool) -> None:
    """Write the state. It is `private` where an environment's could hold a key."""
    stored = storable(state)
    path = checkpoint / STATE_FILE
    path.touch(0o600 if private else 0o666)
    path.write_bytes(_serialized(stored).getbuffer())  # `torch.save` to a file would bury the error of a full disk


def read_state(checkpoint: Path, manifest: Manifest, initial: _State, config: Config, reward_version: int) -> _State:
    """Return the `initial` state with the fields that the checkpoint has. Its tensors are on the CPU."""
    values, saved = _fields(initial), saved_fields(checkpoint, manifest, config)
    if unknown := saved.keys() - values.keys():
        raise UserError(
            f"{checkpoint} has state that this loop has no field for: {', '.join(sorted(unknown))}. "
            "Resume it with the code that wrote it."
        )
    for name, value in saved.items():
        is_stale = isinstance(value, Episodes) and manifest.reward_version != reward_version
        values[name] = with_rewards_voided(value) if is_stale else value
    return type(initial)(**values)


def saved_fields(checkpoint: Path, manifest: Manifest, config: Config) -> dict[str, Any]:
    """Return the fields of the state in a checkpoint, which a run with these settings wrote."""
    if STATE_FILE in manifest.files:
        stored = torch.load(checkpoint / STATE_FILE, weights_only=True, map_location="cpu")
    else:
        stored = _from_format_1(checkpoint, manifest, config)
    return {name: _unflattened(x) if isinstance(x, dict) and _EPISODE_INFOS in x else x for name, x in stored.items()}


def _from_format_1(checkpoint: Path, manifest: Manifest, config: Config) -> dict[str, Any]:
    """Migrate format 1, which kept the place in the data and the KL weight as metrics, and partial rollouts as JSON."""
    metrics = manifest.metrics
    if "prompts_drawn" not in metrics:  # a supervised run, or step 0
        return {}
    records = []
    if FORMAT_1_ROLLOUTS_FILE in manifest.files:
        records = json.loads((checkpoint / FORMAT_1_ROLLOUTS_FILE).read_bytes())
    episodes = [Episode(**{name: record[name] for name in _FORMAT_1_EPISODE_FIELDS}) for record in records]
    for episode, record in zip(episodes, records, strict=True):  # it kept only the sum of the entropies
        episode.entropies = [record["entropy"] / max(episode.length, 1)] * episode.length
    return {
        "prompts_drawn": metrics["prompts_drawn"],
        "kl_coef": next_kl_coef(metrics["kl_coef"], metrics.get("kl"), config),  # the metric is the step's own
        "partial_rollouts": _flattened(Episodes.of(episodes)),
    }


def _fields(state: Any) -> dict[str, Any]:
    return {field.name: getattr(state, field.name) for field in fields(state)}


def _serialized(value: Any) -> io.BytesIO:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return buffer


def _flattened(episodes: Episodes) -> dict[str, Any]:
    stored: dict[str, Any] = {_EPISODE_INFOS: json.dumps([vars(info) for info in episodes.infos])}
    for name in TOKEN_FIELDS:
        rows: Ragged = getattr(episodes, name)
        stored[name] = torch.from_numpy(rows.values), torch.from_numpy(rows.offsets)
    return stored


def _unflattened(stored: dict[str, Any]) -> Episodes:
    infos = [EpisodeInfo(**info) for info in json.loads(stored[_EPISODE_INFOS])]
    tokens = {name: Ragged(*(tensor.numpy() for tensor in stored[name])) for name in TOKEN_FIELDS}
    return Episodes.from_columns(infos, tokens)


def with_rewards_voided(episodes: Episodes) -> Episodes:
    """Mark the finished episodes as failed, so that the reward functions run again and no group mixes old with new."""
    reason = "The rewards have changed since this episode got its own."
    infos = [info.failed("earlier rewards", reason) if info.finish else info for info in episodes.infos]
    return replace(episodes, infos=infos)
