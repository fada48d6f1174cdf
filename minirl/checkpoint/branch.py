"""A branch is a new run that starts from another run's checkpoint, which `run.resume_from` names.

It takes the weights, the optimizers, the step and the loop's state, as far as its own settings have a use for them.
It only reads that checkpoint, and saves one of its own before its first step. From then on it is a run like any other,
and a restart does not come here. `origin.py` has the settings that it takes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from minirl.algorithms import Role, model_settings
from minirl.checkpoint import fingerprints, tensor_files
from minirl.checkpoint.checkpoints import verified
from minirl.checkpoint.files import Manifest
from minirl.checkpoint.fingerprints import Fingerprints
from minirl.checkpoint.origin import OWN_SETTINGS, Origin, without_start_adapter
from minirl.checkpoint.route_files import with_routes
from minirl.checkpoint.state import saved_fields, with_rewards_voided
from minirl.checkpoint.stored_settings import changes, forbidden_changes, read_fingerprints
from minirl.config import Config
from minirl.data.dataset import Dataset
from minirl.data.prompts import Prompts
from minirl.engine.optimizer import Optimizer
from minirl.engine.ranks import Ranks
from minirl.episode import Episodes
from minirl.model.adapter import Adapter
from minirl.model.checkpoint_tensors import saved_tensors
from minirl.model.sources import Source, check_vocabulary, read_source
from minirl.model.transformer import on_meta
from minirl.model.weights import HEADS, Weights
from minirl.utils.errors import SharedError, UserError
from minirl.utils.files import disk_errors


@dataclass(frozen=True)
class Branch:
    """What a new run takes from the checkpoint."""

    checkpoint: Path
    manifest: Manifest
    roles: tuple[Role, ...]
    """The models that go on from it, each with its optimizer."""
    state: dict[str, Any]
    """The fields of the loop's state that go on."""
    lines: list[str]
    """What the start says about how the branch differs from the first run."""

    @property
    def step(self) -> int:
        return self.manifest.step

    def tensor_names(self) -> set[str]:
        """Return the names of the checkpoint's tensors that belong to the models which go on."""
        return {name for name in tensor_files.names_in(self.checkpoint) if name.partition("/")[0] in self.roles}

    def restore(self, optimizers: Sequence[Optimizer], initial: Any, ranks: Ranks) -> Any:
        """Load the weights and the optimizers, and return the loop's state, of the same class as `initial`."""
        with ranks.together(), disk_errors(f"Cannot read {self.checkpoint}"):
            saved = saved_tensors(self.checkpoint)
            for optimizer in optimizers:
                if optimizer.role in self.roles:
                    optimizer.set_counters(self.manifest.counters)
                    tensors = {name: tensor for name, tensor in optimizer.tensors().items() if name in saved}
                    tensor_files.read_into(tensors, self.checkpoint)
                    optimizer.convert_moments(saved)
        names = {field.name for field in fields(initial)}
        return replace(initial, **{name: value for name, value in self.state.items() if name in names})


def open_branch(
    config: Config,
    sources: Mapping[Role, Source],
    weights: Mapping[Role, Weights],
    train: Dataset[Any],
    now: Fingerprints,
    ranks: Ranks,
) -> Branch:
    """Check the checkpoint against this run, whose inputs have the fingerprints `now`, and decide what goes on."""
    with ranks.together():
        origin = Origin.of(config)
    manifest, damage = verified(origin.checkpoint, ranks)
    if not manifest:
        raise SharedError(f"run.resume_from is damaged: {damage} Copy it again, or give another checkpoint.")
    with ranks.together(), disk_errors(f"Cannot read {origin.checkpoint}"):
        first, before = origin.settings, read_fingerprints(origin.settings_file)
        roles = _roles_that_go_on(origin, config, before, now)
        _check_lora(first, config, sources["policy"], origin.checkpoint)
        for role in roles:
            _check_architecture(role, sources[role], origin.checkpoint, config)
        if config.lora.is_on:
            _check_bases(roles, sources, fingerprints.of_frozen(sources, weights), first, manifest)
        trained = read_source("run.resume_from", str(origin.checkpoint), base=config.model.path)
        check_vocabulary(sources["policy"], trained, "Give the model that the first run started from as --model.path.")
        if "reference" in sources:
            _check_reference(first, config, manifest, before, weights["reference"])
        if config.run.steps <= manifest.step:
            length = "epochs" if config.run.epochs else "steps"
            raise UserError(
                f"The run ends at step {config.run.steps}, and run.resume_from is at step {manifest.step} already. "
                f"Steps count from the start of the first run, so raise --run.{length}."
            )

        changed = {name: line for name, line in changes(first, config).items() if name not in OWN_SETTINGS}
        changed |= {name: name for name in before if name in now and before[name] != now[name]}
        state = saved_fields(origin.checkpoint, manifest, first)
        if trained.model_config.route_format == sources["policy"].model_config.route_format:
            state = with_routes(state, origin.checkpoint, manifest, ranks)
        notes = _about_the_models(first, config, roles)
        notes += _settle_kl_coef(state, first, config)
        notes += _settle_partial_rollouts(state, first, config, train, changed)
    lines = [f"changed {line}" for line in changed.values()] + [f"branch  {note}" for note in notes]
    return Branch(origin.checkpoint, manifest, roles, state, lines)


def _roles_that_go_on(origin: Origin, config: Config, before: Fingerprints, now: Fingerprints) -> tuple[Role, ...]:
    """Return the policy, and the critic if both runs have one and `critic.path` names no other weights."""
    first = origin.settings
    old, new = model_settings(first).get("critic"), model_settings(config).get("critic")
    if not old or not new:
        return ("policy",)
    has_only_moved = before.get(f"the weights at {old}") == now[f"the weights at {new}"]
    return ("policy", "critic") if config.critic.path == first.critic.path or has_only_moved else ("policy",)


def _check_lora(first: Config, config: Config, policy: Source, checkpoint: Path) -> None:
    """Refuse to go from whole weights to adapters, or back, or to adapters of another shape or scale."""
    saved = Adapter.read(checkpoint).spec if first.lora.is_on else None
    if saved != policy.model_config.lora:
        raise UserError(
            f"A branch needs the first run's lora settings, since {checkpoint} holds "
            f"{f'adapters of rank {saved.rank} and alpha {saved.alpha:g}' if saved else 'a whole model'}. "
            "To start from its weights alone, give it as --model.path in place of --run.resume-from."
            + without_start_adapter(config)
        )


def _check_bases(
    roles: Sequence[Role], sources: Mapping[Role, Source], frozen: Mapping[str, int], first: Config, manifest: Manifest
) -> None:
    """Refuse other weights under the checkpoint's adapters, and another start for a reference that is kept."""
    settings = {sources[role].setting: model_settings(first)[role] for role in roles}  # as each run names them
    if "reference" in sources and sources["reference"].model_config.lora:
        settings["lora.path"] = "lora.path"
    for setting, earlier_setting in settings.items():
        if frozen.get(setting) != manifest.frozen.get(earlier_setting):
            remedy = f"Give the first run's as --{setting}" if earlier_setting in manifest.frozen else "Leave it out"
            raise UserError(
                f"The weights at {setting} are not those that the first run's adapters began with. {remedy}."
            )


def _check_architecture(role: Role, source: Source, checkpoint: Path, config: Config) -> None:
    """Refuse a model whose parameters are not the checkpoint's. Their meaning may differ, as with a longer RoPE."""
    saved = {name: tensor.get_shape() for name, tensor in saved_tensors(checkpoint, f"{role}/weight/").items()}
    if ("score.weight" in saved) != source.model_config.scalar:
        if source.model_config.scalar:
            raise UserError(
                f"{checkpoint} holds a language model, but this run trains a reward model. "
                "To start from its weights alone, give it as --model.path in place of --run.resume-from."
                + without_start_adapter(config)
            )
        raise UserError(
            f"{checkpoint} holds a reward model, but this run trains a language model. "
            "To score with it, give it as --reward.model in place of --run.resume-from."
        )
    parameters = on_meta(source.model_config).named_parameters()
    expected = {name: list(parameter.shape) for name, parameter in parameters if parameter.requires_grad}
    # The checkpoint decides whether a head is tied and whether it has a bias, as far as `config.json` allows.
    compared_heads = set() if source.stored.tie_word_embeddings else {"lm_head.weight"}
    for name in expected | saved:
        if saved.get(name) != expected.get(name) and (name not in HEADS or name in compared_heads):
            raise UserError(
                f"{source.setting}: {source.path} is not the {role} in {checkpoint}: {name} is "
                f"{expected.get(name, 'missing')} there, and {saved.get(name, 'missing')} in the checkpoint. "
                f"Give the model that the first run started from as --{source.setting}."
            )


def _check_reference(first: Config, config: Config, manifest: Manifest, before: Fingerprints, weights: Weights) -> None:
    """Refuse a reference that is not the first run's, unless `model.reference` asks for another."""
    is_named = bool(config.model.reference) and "model.reference" in config.given
    if is_named or config.model.reference != first.model.reference:
        return
    setting = model_settings(config)["reference"]
    if setting in manifest.frozen:
        is_same = manifest.frozen[setting] == weights.fingerprint()
    else:  # the first run had no KL term
        is_same = before.get(f"the weights at {setting}") in (None, fingerprints.of_weights(weights))
    if not is_same:
        raise UserError(
            f"The weights at {setting} are not those that the first run had, and a branch keeps its reference. "
            f"Give those as --{setting}. To hold KL against another model, give that as --model.reference."
        )


def _about_the_models(first: Config, config: Config, roles: Sequence[Role]) -> list[str]:
    """Return a note on a critic that is new or left behind, and on a new reference that the user has not chosen."""
    before, now, notes = model_settings(first), model_settings(config), []
    if "critic" in now and "critic" not in roles:
        start = "the checkpoint's policy" if config.critic.path == "policy" else config.critic.path
        notes.append(f"the critic is new, and starts from {start}")
    elif "critic" in before and "critic" not in now:
        notes.append("the checkpoint's critic is left behind")
    if now.get("reference") == "model.path" and "reference" not in before:
        notes.append("the reference is the starting model. For the checkpoint's policy, give that as --model.reference")
    return notes


def _settle_kl_coef(state: dict[str, Any], first: Config, config: Config) -> list[str]:
    """Take the saved KL weight out of the state if the branch sets its own, and return a note if the two differ.

    A recipe that only repeats the first run's `kl_coef` and `kl_target` sets nothing, or no branch could equal its run.
    """
    saved, before, now = state.get("kl_coef"), first.loss, config.loss
    if saved in (None, now.kl_coef) or config.method.is_supervised:
        return []
    if now.kl_coef != before.kl_coef or ("loss.kl_coef" in config.given and now.kl_target != before.kl_target):
        del state["kl_coef"]
        return [f"kl_coef is {now.kl_coef:g}, in place of the checkpoint's {saved:g}"]
    return [f"kl_coef goes on from {saved:g}, to which it has adapted"]


def _settle_partial_rollouts(
    state: dict[str, Any], first: Config, config: Config, train: Dataset[Any], changed: Mapping[str, str]
) -> list[str]:
    """Take the partial rollouts out of the state if this run would not have begun them, and return a note if so."""
    episodes: Episodes | None = state.get("partial_rollouts")
    if not episodes:
        return []
    groups = sorted(set(episodes.groups))
    causes = [name for name in forbidden_changes(first, config) if name.startswith(("rollout.", "environment."))]
    if not isinstance(train, Prompts):
        causes = ["the algorithm"]
    elif not causes:
        prompts = train.draw(groups, config.run.seed)
        now = [train.ids_with(prompts[info.group], info.first_observation) for info in episodes.infos]
        if any(episodes.prompt_ids[row].tolist() != ids for row, ids in enumerate(now)):
            causes = ["the prompts"]
    if causes:
        del state["partial_rollouts"]
        return [f"{len(groups)} groups of partial rollouts are dropped, for the change to {' and '.join(causes)}"]
    if any(name.startswith(("reward.", "data.", "the code", "the rows")) for name in changed):
        state["partial_rollouts"] = with_rewards_voided(episodes)
    return []
