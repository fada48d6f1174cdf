"""Knows a run's inputs by their content, so that they may move but not change unnoticed.

A fingerprint is a short hash under the name of what it covers, such as "the chat template of model.path". A start
stores them all in `config.toml`, and the next start compares. Besides, each checkpoint has a `Provenance`, which says
what gave its KL and its rewards. Format 1 had no fingerprints, and `_check_format_1` compares what it can instead.

Names and hashes must come out the same in every release. So only what the user's files say is hashed, as JSON, and
never one of this package's objects. A test pins them.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from minirl.algorithms import UPDATE_PHASES, Role, model_settings
from minirl.checkpoint.files import CheckpointFolder, Manifest, Provenance, checksum
from minirl.checkpoint.format_1_rows import has_format_1_hash
from minirl.checkpoint.run_folder import RunFolder
from minirl.checkpoint.stored_settings import CONFIG_FILE, PATHS, changes, read_fingerprints
from minirl.config import Config, EvalConfig, flatten
from minirl.data.dataset import Dataset, Rows
from minirl.data.tables import is_function, is_hub_name, matching_files
from minirl.data.tokenizer import PLAIN_TEMPLATE, Tokenizer
from minirl.data.tokenizer_files import TEMPLATES_FOLDER
from minirl.functions.in_process import code_hash
from minirl.model.sources import Source
from minirl.model.weights import Weights
from minirl.rollout.rollout import Functions
from minirl.utils.errors import UserError
from minirl.utils.files import disk_errors, read_json, read_text

Fingerprints = dict[str, str]
_ROWS = "the rows in data.train"
# A resume may change these: code is mended, and so is a broken row of a large data set, which is met late.
_CODE = ("the code of reward.functions", "the code of the environment", "the code of the loss")
_UNREAD_ROWS = "the rows in data.train beyond those read at the start"
_REWARD_SETTINGS = ("reward.arguments", "reward.on_failure")
_MAX_HUB_ROWS = 100_000  # that are hashed, at even distances, so that a huge data set still starts in seconds
# These keys of `config.json` have no bearing on what a model computes here.
_INCIDENTAL_KEYS = ("transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype")


def take(
    config: Config,
    sources: Mapping[Role, Source],
    weights: Mapping[Role, Weights],
    train: Dataset[Any],
    held_out: Dataset[Any],
    functions: Functions | None,
) -> Fingerprints:
    """Return the fingerprints of the rows, the models and the code."""
    found = {_ROWS: _of_rows(train)}
    if not train.is_whole:
        found[_UNREAD_ROWS] = _of_unread_rows(train)
    if len(held_out):
        setting = "data.train that are held out" if held_out.config.eval_fraction else "data.eval"
        found[f"the rows in {setting}"] = _of_rows(held_out)
    for role, source in sources.items():
        found[f"the config of {source.setting}"] = _of_config(source.folder)
        found[f"the tokenizer of {source.setting}"] = _of_tokenizer(source.tokenizer)
        found[f"the chat template of {source.setting}"] = _of_template(source.tokenizer)
        found.setdefault(_weights_name(source.setting), of_weights(weights[role]))
    if adapter := sources["policy"].start_adapter:
        found[_weights_name("lora.path")] = _hash(adapter.fingerprint())
    if loss_hash := code_hash([config.loss.advantage, config.loss.surrogate]):
        found[_CODE[2]] = _hash(loss_hash)
    return found | _of_code(functions)


def of_weights(weights: Weights) -> str:
    return _hash(weights.fingerprint())


def check_resumed(
    stored: Config,
    config: Config,
    sources: Mapping[Role, Source],
    train: Dataset[Any],
    now: Fingerprints,
    resumed: Manifest | None,
) -> tuple[Fingerprints, list[str]]:
    """Refuse inputs that are not the run's. Return the fingerprints to store, and a line for each allowed change."""
    before, changed_settings = read_fingerprints(Path(config.run.dir, CONFIG_FILE)), changes(stored, config)
    lines = list(changed_settings.values())
    if not before:
        _check_format_1(stored, config, sources["policy"], train, resumed)
        return now, lines

    allowed = (*_CODE, _UNREAD_ROWS)
    lines += [name for name in allowed if name in before and before[name] != now.get(name)]
    if resumed:
        # The starting weights of a model that learns are not read again, so they may have been replaced.
        frozen = {sources[role].setting for role in _read_again(sources)}
        for setting in sorted({source.setting for source in sources.values()} - frozen - changed_settings.keys()):
            name = _weights_name(setting)
            if name in before and before[name] != now[name]:
                lines.append(f"{name}, which a resume takes from its checkpoint")
                now = now | {name: before[name]}
    # With no checkpoint the run starts again. But other paths make another run, which must not cut this one's logs.
    if resumed or changed_settings.keys() & set(PATHS):
        _refuse_changes(before, now, config, allowed)
    return now, lines


def check_finished(stored: Config, config: Config, policy: Source, train: Dataset[Any], now: Fingerprints) -> list[str]:
    """Refuse to pass a finished run's model off as the result of other inputs. Return the names of changed code."""
    if before := read_fingerprints(Path(config.run.dir, CONFIG_FILE)):
        _refuse_changes(before, now, config, allowed=_CODE)
    else:
        manifests = CheckpointFolder(Path(config.run.dir, "checkpoints")).manifests()
        _check_format_1(stored, config, policy, train, next(iter(manifests.values()), None))
    return [name for name in _CODE if name in before and name in now and before[name] != now[name]]


def provenance(
    stored: Config | None,
    config: Config,
    sources: Mapping[Role, Source],
    weights: Mapping[Role, Weights],
    functions: Functions | None,
    resumed: Manifest | None,
) -> Provenance:
    """Return the provenance of the checkpoints that this start will write."""
    frozen = of_frozen(sources, weights)
    if not functions:
        return Provenance(frozen, reward_hash="", reward_version=0)
    # Evaluations can be compared only if they are sampled alike, too.
    evaluation = {} if config.eval == EvalConfig() else vars(config.eval)
    reward_hash = _hash(_of_code(functions) | {name: flatten(config)[name] for name in _REWARD_SETTINGS} | evaluation)
    if not resumed or not stored:
        return Provenance(frozen, reward_hash, reward_version=0)
    if resumed.reward_hash:
        has_changed = resumed.reward_hash != reward_hash
    else:  # format 1
        has_changed = bool(evaluation) or any(name in _REWARD_SETTINGS for name in changes(stored, config))
    return Provenance(frozen, reward_hash, resumed.reward_version + 1 if has_changed else resumed.reward_version)


def _read_again(sources: Mapping[Role, Source]) -> list[Role]:
    """Return the models that have weights which no checkpoint holds: frozen ones, and LoRA's base."""
    return [role for role, source in sources.items() if role not in UPDATE_PHASES or source.model_config.lora]


def of_frozen(sources: Mapping[Role, Source], weights: Mapping[Role, Weights]) -> dict[str, int]:
    """Return the fingerprints of what a resume reads from its path again, by the name of that setting."""
    frozen: dict[str, int] = {}
    for role in _read_again(sources):
        frozen.setdefault(sources[role].setting, weights[role].fingerprint())
    if adapter := sources["policy"].start_adapter:
        frozen["lora.path"] = adapter.fingerprint()
    return frozen


def _lora_settings(config: Config) -> set[str]:
    """Return the settings that give the weights under a LoRA run's own adapters, or those that these began as."""
    bases = {setting for role, setting in model_settings(config).items() if role in UPDATE_PHASES}
    return {*bases, "lora.path"} if config.lora.is_on else set()


def check_frozen(resumed: Provenance, current: Provenance, now: Fingerprints, config: Config) -> None:
    """Refuse other weights for a model that no checkpoint holds, and that a resume reads from its path again."""
    settings = [setting for setting, fingerprint in current.frozen.items() if resumed.frozen[setting] != fingerprint]
    if not settings:
        return
    before = read_fingerprints(Path(config.run.dir, CONFIG_FILE))
    changed = [*map(_weights_name, settings), *(name for name in before if before[name] != now.get(name))]
    under_adapters = [setting for setting in settings if setting in _lora_settings(config)]
    use = "its adapters were trained on them" if under_adapters else "it still scores with them"
    raise UserError(
        f"The weights at {(under_adapters or settings)[0]} have changed since the run in {config.run.dir} began, and "
        f"{use}. Put them back, or give another --run.dir." + _branch_advice(config, "these weights", changed)
    )


def _refuse_changes(before: Fingerprints, now: Fingerprints, config: Config, allowed: Collection[str] = ()) -> None:
    changed = [name for name in before | now if before.get(name) != now.get(name) and name not in allowed]
    if changed:
        verb = "have" if len(changed) > 1 or changed[0].startswith(("the rows", "the weights")) else "has"
        raise UserError(
            f"Since the run in {config.run.dir} began, {' and '.join(changed)} {verb} changed. "
            "Put back what it began with, or give the path where that is now. To start anew, give another --run.dir."
            + _branch_advice(config, "these inputs", changed)
        )


def _branch_advice(config: Config, what: str, changed: Collection[str]) -> str:
    """Return a line on how to branch with the inputs of these fingerprints, unless `branch.py` may refuse them."""
    settings = model_settings(config)
    learners = [setting for role, setting in settings.items() if role in UPDATE_PHASES]
    must_stay = {f"the {part} of {setting}" for setting in learners for part in ("config", "tokenizer")}
    must_stay |= {_weights_name(setting) for setting in _lora_settings(config)}
    if must_stay.intersection(changed):
        return ""
    flags = []
    if "reference" in settings and _weights_name(settings["reference"]) in changed:
        flags = ["--model.reference", flatten(config)[settings["reference"]]]
    return RunFolder(Path(config.run.dir)).branch_advice(config, what, *flags)


def _weights_name(setting: str) -> str:
    """Return the name of the fingerprint of the weights that a setting gives."""
    return f"the {'adapter' if setting == 'lora.path' else 'weights'} at {setting}"


def _check_format_1(
    stored: Config, config: Config, policy: Source, train: Dataset[Any], newest: Manifest | None
) -> None:
    """Go by the manifest's hash of the prompts, the names of the files, and the copies in the newest checkpoint."""
    before, now = _of_file_names(stored), _of_file_names(config)
    if newest:
        if newest.prompts_hash is not None and not has_format_1_hash(train, newest.prompts_hash):
            _refuse_changes({_ROWS: str(newest.prompts_hash)}, {_ROWS: str(train.hash())}, config)
        checkpoint = CheckpointFolder(Path(config.run.dir, "checkpoints")).of(newest.step)
        rewritten_keys = policy.config_changes().keys()  # a new reward model's copy names its head
        before["the config of model.path"] = _of_config(checkpoint, rewritten_keys)
        now["the config of model.path"] = _of_config(policy.folder, rewritten_keys)
        if config.data.template != "none":
            template = policy.tokenizer.chat_template
            if not config.data.template and (tool_use := policy.folder / TEMPLATES_FOLDER / "tool_use.jinja").exists():
                template = template.removesuffix(read_text(tool_use))  # a checkpoint of format 1 has no copy of it
            before["the chat template of model.path"] = _hash(Tokenizer(checkpoint).chat_template)
            now["the chat template of model.path"] = _hash(template)
    _refuse_changes(before, now, config)


def paths_in(config: Config, setting: str) -> list[str]:
    """Return the value of a setting that holds one path or several, as a list."""
    value = flatten(config)[setting]
    return [value] if isinstance(value, str) else list(value)


def _hash(value: object) -> str:
    """Return a hash that is too short to give away a key. A column's date or decimal counts as its text."""
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:8]


def _of_file_names(config: Config) -> Fingerprints:
    return {f"the name of {name}": _hash([Path(path).name for path in paths_in(config, name)]) for name in PATHS}


def _of_config(folder: Path, ignored_keys: Collection[str] = ()) -> str:
    config = read_json(folder / "config.json")
    relevant = {key: config[key] for key in config.keys() - {*_INCIDENTAL_KEYS, *ignored_keys}}
    return _hash(json.dumps(relevant, sort_keys=True))


def _of_tokenizer(tokenizer: Tokenizer) -> str:
    """Hash `tokenizer.json`, and the added, special and end tokens that the files beside it name."""
    folder = tokenizer.folder
    parts = [read_text(folder / "tokenizer.json")]
    for name in ("special_tokens_map.json", "tokenizer_config.json", "generation_config.json"):
        content = read_json(folder / name) if (folder / name).exists() else {}
        tokens = {key: value for key, value in content.items() if key.endswith(("_token", "eos_token_id"))}
        parts.append(json.dumps(tokens, sort_keys=True))
    if (folder / "added_tokens.json").exists():
        parts.append(json.dumps(read_json(folder / "added_tokens.json"), sort_keys=True))
    return _hash(parts)


def _of_template(tokenizer: Tokenizer) -> str:
    return _hash("none" if tokenizer.chat_template == PLAIN_TEMPLATE else tokenizer.chat_template)


def _of_code(functions: Functions | None) -> Fingerprints:
    if not functions:
        return {}
    environment_hash = functions.environment.code_hash if functions.environment else 0
    return {_CODE[0]: _hash(functions.rewards.code_hash), _CODE[1]: _hash(environment_hash)}


def _of_rows(data: Dataset[Any]) -> str:
    """Hash every column of the rows that were read at the start, and the number of all rows."""
    return _hash([[_hash(sorted(item.row.columns.items())) for item in data.sample], len(data)])


def _of_unread_rows(train: Dataset[Any]) -> str:
    """Hash the bytes of the local files, and the rows of the other sources."""
    hashes: list[object] = []
    for source, numbers in zip(train.config.train, train.rows.by_source(), strict=True):
        if is_hub_name(source) or is_function(source):
            rows = train.rows.only(numbers[:: len(numbers) // _MAX_HUB_ROWS + 1])
            hashes += (_of_row(rows, number) for number in rows.numbers.tolist())
        else:
            with disk_errors("Cannot read data.train"):
                hashes += map(checksum, matching_files(Path(source)))
    return _hash(hashes)


def _of_row(rows: Rows, number: int) -> str:
    try:
        return _hash(sorted(rows.read(number).columns.items()))
    except UserError:  # a broken row is reported when it is used
        return ""
