"""The models that a run starts from: found, and checked for their roles, from their small files.

The weights come later, and may then correct what `config.json` says of the head: see `Source.fitted_to`.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from minirl.algorithms import UPDATE_PHASES, Role, model_settings, shares_policys_base
from minirl.config import Config, LoraConfig, entries, flatten
from minirl.data.tokenizer import Tokenizer
from minirl.model.adapter import Adapter, in_order
from minirl.model.architecture import Architecture
from minirl.model.description import DESCRIPTION_FILES, read_description_files
from minirl.model.download import fetch_weights
from minirl.model.families import FAMILIES
from minirl.model.head import Softmax
from minirl.model.location import MERGED_KEY, Location, find_adapter, find_model
from minirl.model.lora import LoraSpec, adaptable_linears, is_adapter
from minirl.model.transformer import on_meta
from minirl.model.weight_files import has_weights
from minirl.model.weights import ScalarHead, Weights, find_scalar_head, parameter_shapes
from minirl.utils.errors import UserError

_ATTENTION_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")  # every family has these
_ALL_TARGETS = LoraConfig.targets  # the default, which means whichever of them a model has


@dataclass(frozen=True)
class Source:
    setting: str
    path: str
    location: Location
    stored: Architecture
    model_config: Architecture
    """The architecture in this run. Its head and adapters may differ from the stored one, which is `config.json`'s."""
    tokenizer: Tokenizer
    start_adapter: Adapter | None = None
    """With LoRA, what its adapters start from. Those in the `location` are merged into the weights instead."""

    @property
    def folder(self) -> Path:
        """The folder of its `config.json`."""
        return self.tokenizer.model_folder

    def files(self) -> dict[str, bytes]:
        """Return the contents of the small files that describe it."""
        return read_description_files(self.tokenizer.folder, self.folder)

    def weights(self, show_progress: bool) -> Weights:
        """Download the weights if need be, and check their headers."""
        location = self.location
        fetch_weights(self.setting, location.path, location.folder, show_progress)
        weights = Weights(location.folder, self.stored, self.model_config.scalar, location.adapters)
        if self.start_adapter and self.start_adapter.fingerprint() in location.merged_adapters():
            raise UserError(
                f"{self.setting}: {self.path} already contains the adapter at lora.path, which would count twice. "
                f"Give --lora.path '', and to train new adapters on it, --lora.rank {self.start_adapter.spec.rank}."
            )
        if self.start_adapter:
            weights.check_is_base_of(self.start_adapter)
        return weights

    def merged(self) -> "Source":
        """Return the model as it starts, with no adapters to train. That is all that a sampler alone needs."""
        location = _as_it_starts(self.location, self.start_adapter)
        return replace(self, location=location, model_config=replace(self.model_config, lora=None), start_adapter=None)

    def fitted_to(self, weights: Weights, role: Role) -> "Source":
        """Return the source with the head that its weights have."""
        model_config = replace(weights.model_config, lora=self.model_config.lora)
        if role == "policy":  # it is exported as a sequence classifier, which has no bias. No pair's loss needs one
            model_config = replace(model_config, score_bias=False)
        return replace(self, model_config=model_config)

    def scalar_head(self) -> ScalarHead | None:
        """Return the kind of head that gives its score. Where `config.json` names none, this takes the weights."""
        if self.stored.scalar:
            return "token_classifier" if self.stored.score_bias else "sequence_classifier"
        fetch_weights(self.setting, self.location.path, self.location.folder, show_progress=False)
        return find_scalar_head(self.location.folder, self.stored, self.location.adapters)

    @property
    def commit(self) -> str | None:
        """The hub's commit that the model is from. A model from a folder has none."""
        return None if self.location.is_local else self.location.folder.name

    @property
    def token_ids(self) -> list[int]:
        """The ids that both the tokenizer and the model know."""
        return [token for token in self.tokenizer.vocabulary.values() if token < self.model_config.vocab_size]

    def softmax(self, temperature: float, device: torch.device) -> Softmax:
        return Softmax(temperature, self.token_ids, self.model_config.vocab_size, device)

    def config_changes(self) -> dict[str, Any]:
        """Return what `config.json` has to say of the model in this run, and does not yet."""
        changes: dict[str, Any] = {MERGED_KEY: self.location.merged_adapters()} if self.location.adapters else {}
        if not self.model_config.scalar:
            is_untied = self.stored.tie_word_embeddings and not self.model_config.tie_word_embeddings
            return changes | {"tie_word_embeddings": False} if is_untied else changes
        changes["pad_token_id"] = self.tokenizer.pad_id
        if not self.stored.scalar or self.stored.score_bias:
            changes["architectures"] = [f"{FAMILIES[self.stored.model_type].class_prefix}ForSequenceClassification"]
            changes |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        return changes

    @property
    def pad_token(self) -> str:
        """The token that the exported tokenizer has to pad with, so that a classifier finds each text's end."""
        pad_id = self.tokenizer.pad_id
        if not self.model_config.scalar or pad_id not in self.tokenizer.special_ids:
            return ""  # to name an ordinary token would make it special, and change how text is split
        return next((token for token, number in self.tokenizer.vocabulary.items() if number == pad_id), "")


def find_model_configs(config: Config) -> dict[Role, Architecture]:
    """Return each role's architecture, for which its `config.json` is enough."""
    model_configs, (lora, adapter) = {}, find_lora(config)
    for role, setting in model_settings(config).items():
        path = flatten(config)[setting]
        location = find_model(setting, path, ["config.json"])
        stored = Architecture.read(location.folder_with("config.json") / "config.json")
        model_configs[role] = _model_config_as(role, stored, config, lora, f"{setting}: {path}")
        if adapter and role == "policy":
            _check_covers(adapter, model_configs[role], path)
        if role == "reward_model" and location.is_local and not stored.scalar and has_weights(location.folder):
            _require_score(find_scalar_head(location.folder, stored, location.adapters), f"{setting}: {path}")
    return model_configs


def find_tokenizer(config: Config) -> Tokenizer:
    """Return the policy's tokenizer, for a command that needs no more of the model."""
    return _tokenizer(
        _as_it_starts(find_model("model.path", config.model.path, DESCRIPTION_FILES), find_lora(config)[1])
    )


def _as_it_starts(location: Location, start_adapter: Adapter | None) -> Location:
    """Return the model with the adapter of `lora.path` on it, unless it contains that already."""
    is_new = start_adapter and start_adapter.fingerprint() not in location.merged_adapters()
    return location.with_adapter(start_adapter) if start_adapter and is_new else location


def _tokenizer(location: Location, classifier: bool = False, model_folder: Path | None = None) -> Tokenizer:
    model_folder = model_folder or location.folder_with("config.json")
    return Tokenizer(location.folder_with("tokenizer.json"), classifier, model_folder)


def read_source(setting: str, path: str, language_model: bool = False, base: str = "") -> Source:
    """If the path holds an adapter, `base` can take the place of the model that this names."""
    location = find_model(setting, path, DESCRIPTION_FILES, needs_weights=True, base=base)
    model_config = Architecture.read(location.folder_with("config.json") / "config.json")
    if language_model:
        _require_language_model(model_config, f"{setting}: {path}")
        _require_no_classifier(location.adapters)
    tokenizer = _tokenizer(location, classifier=model_config.scalar or setting == "reward.model")
    return Source(setting, path, location, model_config, model_config, tokenizer)


def find_sources(config: Config) -> dict[Role, Source]:
    lora, adapter = find_lora(config)

    @functools.cache
    def read(setting: str) -> Source:
        source = read_source(setting, flatten(config)[setting])
        if setting != "model.path" or not adapter:
            return source
        # The adapter was trained with its own tokenizer, template and end tokens, if it has those.
        tokenizer = _tokenizer(_as_it_starts(source.location, adapter), source.stored.scalar, source.folder)
        return replace(source, tokenizer=tokenizer, start_adapter=adapter)

    sources: dict[Role, Source] = {}
    for role, setting in model_settings(config).items():
        source = read(setting)
        model_config = _model_config_as(role, source.stored, config, lora, f"{setting}: {source.path}")
        sources[role] = replace(source, model_config=model_config)
        if not model_config.scalar:
            _require_no_classifier(source.merged().location.adapters)
        if adapter and role == "policy":
            _check_covers(adapter, model_config, source.path)
        if role == "reward_model" and not config.run.trial_steps:
            _require_score(source.scalar_head(), f"{setting}: {source.path}")
        if role in ("critic", "teacher", "reference") and setting != "model.path":
            remedy = "Set critic.path to policy." if role == "critic" else f"Choose a {role} from the same family."
            check_vocabulary(source, sources["policy"], remedy)
    return sources


def find_lora(config: Config) -> tuple[LoraSpec | None, Adapter | None]:
    """Return the adapters that a run trains, if it does, and those of `lora.path`, which then decide their shape."""
    lora = config.lora
    asked = LoraSpec(lora.rank, lora.alpha, in_order(lora.targets))
    if not lora.path:
        return asked if lora.rank else None, None
    adapter = find_adapter("lora.path", lora.path)
    for key, value in vars(adapter.spec).items():
        if f"lora.{key}" in config.given and getattr(asked, key) not in (value, _ALL_TARGETS):
            words = " ".join(map(str, entries(value)))
            raise UserError(f"lora.{key} differs from that of the adapter at lora.path. Give --lora.{key} {words}.")
    return adapter.spec, adapter


def _check_covers(adapter: Adapter, model_config: Architecture, path: str) -> None:
    """Refuse to go on from an adapter that does not fit, or that leaves out some layers."""
    shapes = parameter_shapes(model_config)
    adapter.check_fits(shapes, path)
    if missing := [name for name in filter(is_adapter, shapes) if name not in adapter.tensors]:
        raise UserError(
            f"lora.path: the adapter lacks {missing[0]}. Training needs the same target_modules in every layer, with "
            "no layers_to_transform. To train new adapters on top of it, give it as --model.path, with "
            "--lora.path '' and a --lora.rank."
        )


def _model_config_as(
    role: Role, stored: Architecture, config: Config, lora: LoraSpec | None, name: str
) -> Architecture:
    scalar = role in ("critic", "reward_model") or config.method.head == "scalar"
    if not scalar:
        _require_language_model(stored, name)
    return with_adapters(replace(stored, scalar=scalar), role, config, lora)


def with_adapters(model_config: Architecture, role: Role, config: Config, lora: LoraSpec | None) -> Architecture:
    """Give the run's adapters to a model that learns, and to a reference that is the starting policy."""
    if not lora or not (role in UPDATE_PHASES or shares_policys_base(config, role)):
        return replace(model_config, lora=None)
    linears = in_order(name.rpartition(".")[2] for name in adaptable_linears(on_meta(replace(model_config, lora=None))))
    targets = tuple(target for target in lora.targets if target in linears)
    if not targets or (role == "policy" and lora.targets not in (targets, _ALL_TARGETS)):
        lacking = next(target for target in lora.targets if target not in linears)
        if config.lora.path:
            other = "its base as --model.path" if role == "policy" else "--critic.path policy"
            raise UserError(f"The {role} has no {lacking}, which the adapter at lora.path is for. Give {other}.")
        offered = linears if role == "policy" else _ATTENTION_TARGETS
        raise UserError(f"The {role} has no {lacking}. Give --lora.targets {' '.join(offered)}, or some of those.")
    return replace(model_config, lora=replace(lora, targets=targets))


def _require_score(head: ScalarHead | None, name: str) -> None:
    if not head:
        raise UserError(
            f"{name} is a language model, and gives no score. Give a sequence classifier, or a model with a value "
            'head, or train one from it with algorithm = "reward_model".'
        )


def _require_language_model(stored: Architecture, name: str) -> None:
    if stored.scalar:
        kind = "token" if stored.score_bias else "sequence"
        raise UserError(f"{name} is a {kind} classifier, but a language model is needed there.")


def _require_no_classifier(adapters: Sequence[Adapter]) -> None:
    for adapter in adapters:
        if "score.weight" in adapter.tensors:
            raise UserError(f"The adapter in {adapter.folder} is a classifier's, but a language model is needed there.")


def merged_lines(sources: Mapping[Role, Source]) -> list[str]:
    """Say which adapters are merged into which weights."""
    pairs = ((adapter, source.location) for source in sources.values() for adapter in source.location.adapters)
    return list(dict.fromkeys(f"the adapter in {adapter.folder} into {base.path}" for adapter, base in pairs))


def check_vocabulary(source: Source, policy: Source, remedy: str) -> None:
    """Refuse a model that cannot read the policy's token ids. It may have further tokens, and other padding."""
    name = f"{source.setting}: {source.path}"
    ours, theirs = policy.tokenizer.vocabulary, source.tokenizer.vocabulary
    used = [token for token in ours if ours[token] < policy.model_config.vocab_size]
    if different := [token for token in used if theirs.get(token) != ours[token]]:
        token = min(different, key=ours.__getitem__)
        raise UserError(
            f"{name} has another vocabulary than {policy.setting}: {token!r} is {theirs.get(token, 'missing')} there, "
            f"and {ours[token]} in the policy. {remedy}"
        )
    vocab_size, needed = source.model_config.vocab_size, max(policy.token_ids) + 1
    if vocab_size < needed:
        raise UserError(f"{name} has a vocab_size of {vocab_size}, but the policy uses {needed}. {remedy}")
