"""Everything that a run reads and checks before any weights load, so that a mistake costs seconds.

`open_job` does it all. What the other commands need too is in `inputs.py`.
"""

import contextlib
import math
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from minirl.algorithms import UPDATE_PHASES, Role
from minirl.checkpoint import fingerprints, tensor_files
from minirl.checkpoint.branch import Branch, open_branch
from minirl.checkpoint.checkpoints import newest_whole
from minirl.checkpoint.files import Manifest, Provenance
from minirl.checkpoint.lease import claim
from minirl.checkpoint.origin import without_start_adapter
from minirl.checkpoint.run_folder import RunFolder
from minirl.checkpoint.stored_settings import kept_lines
from minirl.config import LIMITS, Config, flatten, override
from minirl.data.examples import Examples
from minirl.data.held_out import overlap_warnings
from minirl.data.prompts import Prompts
from minirl.data.tokenizer import Tokenizer
from minirl.earlier_run import has_finished, stored_settings
from minirl.engine.ranks import Ranks
from minirl.functions.in_process import code_hash
from minirl.inputs import limit_setting, longest_prompt, read_data, start_functions, with_limit_from_rows
from minirl.model.adapter import NOTES_FILE, Adapter, AdapterDescription
from minirl.model.architecture import Architecture
from minirl.model.description import Description
from minirl.model.fla_scan import slow_scan_warnings
from minirl.model.layout import Layout
from minirl.model.lora_export import how_to_merge
from minirl.model.sources import Source, find_sources, merged_lines
from minirl.model.start import Start
from minirl.model.weights import Weights
from minirl.planner import collectives, search, trial
from minirl.planner.plan import Machine, Plan, Setup
from minirl.report import plans
from minirl.report.hub import prepare_upload
from minirl.report.loggers import check_loggers
from minirl.report.summary import introduction
from minirl.rollout.rollout import Functions
from minirl.user_objectives import Objectives, open_objectives
from minirl.utils import memory
from minirl.utils.console import say
from minirl.utils.errors import UserError
from minirl.utils.phases import computing, phase
from minirl.utils.secrets import comparable

Data = TypeVar("Data", Prompts, Examples)


@dataclass(frozen=True)
class Job(Generic[Data]):
    """What a run has read and planned. `build.py` makes the models and the loop's parts from it."""

    config: Config
    sources: dict[Role, Source]
    weights: dict[Role, Weights]
    """It is empty in a trial, whose weights are random."""
    description: Description
    """All of the exported model but its weights."""
    train: Data
    held_out: Data
    functions: Functions | None
    objectives: Objectives | None
    setup: Setup
    plan: Plan
    folder: RunFolder
    resumed: Manifest | None = None
    """The run's own checkpoint to start from, if there is one."""
    branch: Branch | None = None
    """Otherwise, what it takes from the checkpoint of `run.resume_from`, if that is set."""
    provenance: Provenance = field(default_factory=lambda: Provenance(frozen={}, reward_hash="", reward_version=0))

    @property
    def tokenizer(self) -> Tokenizer:
        return self.sources["policy"].tokenizer

    def start(self, role: Role) -> Start:
        return Start(self.weights.get(role), self.config.run.seed, self.sources[role].start_adapter)

    def is_restored(self, role: Role) -> bool:
        """Return whether all of this model's weights come from a checkpoint, which has only those that learn."""
        is_saved = role in self.branch.roles if self.branch else bool(self.resumed) and role in UPDATE_PHASES
        return is_saved and not self.sources[role].model_config.lora


@contextlib.contextmanager
def open_job(config: Config, ranks: Ranks) -> Iterator[Job[Any] | None]:
    """Give the job, or None if the run has finished. Inside, the run folder is held and the functions' workers run."""
    ranks.require_same(comparable(flatten(config)))
    if not config.run.trial_steps and has_finished(config, ranks):
        yield None
        return
    with contextlib.ExitStack() as stack:
        with phase("preparing", probe=computing()):
            job = _open_trial(config, ranks, stack) if config.run.trial_steps else _open_run(config, ranks, stack)
        memory.cap(ranks.device, config.system.memory_limit_gib)
        stack.enter_context(job.plan.kernels(ranks.device))
        try:
            yield job
        except torch.OutOfMemoryError as error:
            error.add_note(plans.out_of_memory(job.setup, job.plan, ranks.device))
            raise


def _open_run(config: Config, ranks: Ranks, stack: contextlib.ExitStack) -> Job[Any]:
    job = _read_inputs(config, ranks, stack)
    stack.enter_context(claim(job.folder.path, ranks))
    stack.callback(job.folder.close)
    stored = stored_settings(config, job.folder, ranks)  # again, now that no other run can change them
    resumed = newest_whole(job.folder.checkpoints, ranks)
    if resumed:
        with ranks.together():
            job = _with_saved_heads(job, tensor_files.names_in(job.folder.checkpoints.of(resumed.step)))
    elif config.run.resume_from:
        job = _as_branch(job, ranks)
    provenance = fingerprints.provenance(stored, job.config, job.sources, job.weights, job.functions, resumed)
    job = replace(job, resumed=resumed, provenance=provenance)
    ranks.on_rank0(_begin, job, stored)
    return job


def _as_branch(job: Job[Any], ranks: Ranks) -> Job[Any]:
    """Return the job that goes on from the checkpoint of `run.resume_from`."""
    sources, weights = dict(job.sources), dict(job.weights)
    with ranks.together():
        inputs = sources, weights, job.train, job.held_out, job.functions
        now = fingerprints.take(job.config, *inputs) if ranks.is_rank0 else {}
    planned = override(job.config, {"system.dtype": job.plan.dtype})  # so that another automatic dtype is reported
    branch = open_branch(planned, sources, weights, job.train, ranks.all_gather(now)[0], ranks)
    with ranks.together():
        if "critic" in sources and "critic" not in branch.roles and job.config.critic.path == "policy":
            if job.config.lora.is_on:
                sources["critic"] = replace(sources["critic"], start_adapter=Adapter.read(branch.checkpoint))
            else:
                weights["critic"] = Weights(branch.checkpoint, sources["critic"].stored, scalar=True)
                sources["critic"] = sources["critic"].fitted_to(weights["critic"], "critic")
        job = _with_saved_heads(replace(job, sources=sources, weights=weights, branch=branch), branch.tensor_names())
    return job


def _with_saved_heads(job: Job[Any], saved: Collection[str]) -> Job[Any]:
    """Return the job with the heads that the `saved` tensors have, whatever the starting weights have now."""
    sources = {}
    was_tied = "policy/weight/lm_head.weight" not in saved
    for role, source in job.sources.items():
        model_config = source.model_config
        may_be_tied = source.stored.tie_word_embeddings and not model_config.lora  # LoRA saves no output head
        if role == "critic" and "critic/weight/score.weight" in saved:
            model_config = replace(model_config, score_bias="critic/weight/score.bias" in saved)
        elif role == "policy" and not model_config.scalar and may_be_tied:
            model_config = replace(model_config, tie_word_embeddings=was_tied)
        elif role == "reference" and source.setting == "model.path" and may_be_tied and was_tied:
            model_config = replace(model_config, tie_word_embeddings=True)
        sources[role] = replace(source, model_config=model_config)
    description = replace(job.description, config_changes=sources["policy"].config_changes())
    setup = replace(job.setup, model_configs=_model_configs(sources))
    return replace(job, sources=sources, description=description, setup=setup)


def _open_trial(config: Config, ranks: Ranks, stack: contextlib.ExitStack) -> Job[Any]:
    """Return a job with made-up rows and rewards, in a temporary folder."""
    with ranks.together():
        config, warnings = with_limit_from_rows(config)
        config = stack.enter_context(trial.stand_ins(config))
    if ranks.is_rank0:
        for warning in warnings:
            say(f"warning: {warning}")
    job = _read_inputs(config, ranks, stack)
    ranks.on_rank0(_begin, job, None)
    return job


def _read_inputs(config: Config, ranks: Ranks, stack: contextlib.ExitStack) -> Job[Any]:
    """Read the models' small files and the rows, start the functions, and plan the memory. Every rank does so."""
    functions = objectives = None
    step_tokens = 0
    with ranks.together():
        check_loggers(config)
        ranks.num_shards(config.system.sharding)  # refuses nodes that cannot be sharded so
        sources = find_sources(config)
        policy = sources["policy"]
        files = policy.files()
        train: Any
        train, held_out = read_data(config, policy.tokenizer)
        end_ids = list(policy.tokenizer.end_ids)
        if isinstance(held_out, Prompts):
            steps_per_epoch = len(train) / config.rollout.prompts_per_step
            functions = start_functions(config, [train, held_out], sources, stack)
            objectives = stack.enter_context(open_objectives(config, ranks))
        else:
            steps_per_epoch = train.steps_per_epoch
            step_tokens = train.max_step_tokens
            end_ids += sorted({token for example in train.sample for token in example.end_ids} - set(end_ids))
    config = override(config, {limit_setting(config): train.limit})
    if policy.start_adapter:  # the stored settings say what it decided
        decided = {f"lora.{key}": value for key, value in vars(policy.start_adapter.spec).items()}
        config = override(config, {name: value for name, value in decided.items() if name not in config.given})
    if config.run.epochs:
        config = override(config, {"run.steps": math.ceil(round(config.run.epochs * steps_per_epoch, 9))})

    longest = longest_prompt(config, [train, held_out]) if functions else max(train.longest, held_out.longest)
    machine = Machine.of(ranks)
    setup = Setup(config, _model_configs(sources), machine, longest, step_tokens, train.median_read, len(held_out))
    facts = {
        "the hash of data.train": train.hash(),
        "the hash of data.eval": held_out.hash(),
        "the rows kept": [len(train), len(held_out)],
        "the longest episode": setup.longest,
        "the largest step": step_tokens,
        "the hash of the loss's code": code_hash([config.loss.advantage, config.loss.surrogate]),
        "torch": str(torch.__version__),
    }
    for role, source in sources.items():
        facts[f"the commit of {source.setting}"] = source.commit
        architecture = asdict(source.model_config) | {"layers": Counter(source.model_config.layers)}
        facts |= {f"the {role}'s {name}": value for name, value in architecture.items()}
    ranks.require_same(facts | (functions.code_hashes() if functions else {}))

    weights, layout = {}, Layout()
    with ranks.together():
        plan = _plan(setup)
        if not config.run.trial_steps:
            show_progress = ranks.is_rank0 and sys.stderr.isatty()
            weights = {role: source.weights(show_progress) for role, source in sources.items()}
            sources = {role: source.fitted_to(weights[role], role) for role, source in sources.items()}
            if ranks.is_rank0 and not config.lora.is_on:  # whose merge reads the source again
                layout = weights["policy"].read_layout()
        if _model_configs(sources) != setup.model_configs:
            setup = replace(setup, model_configs=_model_configs(sources))
            plan = _plan(setup)
    heads = {f"the {role}'s head": (x.tie_word_embeddings, x.score_bias) for role, x in setup.model_configs.items()}
    ranks.require_same(heads | asdict(plan))
    dtype = getattr(torch, plan.dtype if config.run.export_dtype == "auto" else config.run.export_dtype)
    config_changes, template = sources["policy"].config_changes(), policy.tokenizer.replaced_template
    description = Description(files, config_changes, end_ids, dtype, template, policy.pad_token, layout)
    if (lora := policy.model_config.lora) and weights:
        fingerprint, earlier = weights["policy"].base_fingerprint(), policy.merged().location.merged_adapters()
        adapter = AdapterDescription(lora, policy.path, fingerprint, earlier, policy.model_config.scalar)
        description = replace(description, adapter=replace(adapter, is_stacked=bool(policy.location.adapters)))
    folder = RunFolder(Path(config.run.dir))
    return Job(config, sources, weights, description, train, held_out, functions, objectives, setup, plan, folder)


def _model_configs(sources: Mapping[Role, Source]) -> dict[Role, Architecture]:
    return {role: source.model_config for role, source in sources.items()}


def _plan(setup: Setup) -> Plan:
    plan = search.make_plan(setup)
    if not search.fits(setup, plan):
        raise UserError(plans.refusal(setup, plan))
    plan.check_compiler()
    return plan


def _begin(job: Job[Data], stored: Config | None) -> None:
    """Make the last checks against the `stored` run, say what will be done, and only then change the folder."""
    config, folder = job.config, job.folder
    finished_at = stored.run.steps if stored and folder.model.exists() else None
    step = job.resumed.step if job.resumed else 0
    _check_can_go_on(job, step, finished_at)
    now: fingerprints.Fingerprints = {}
    changed: list[str] = []
    if not config.run.trial_steps:
        now = fingerprints.take(config, job.sources, job.weights, job.train, job.held_out, job.functions)
    if job.resumed:
        fingerprints.check_frozen(job.resumed, job.provenance, now, config)
    if stored:
        planned = override(config, {"system.dtype": job.plan.dtype})  # so that another automatic dtype is reported
        now, changed = fingerprints.check_resumed(stored, planned, job.sources, job.train, now, job.resumed)
    if config.run.hub_repo:
        prepare_upload(config)
    _introduce(job, changed)

    choices = {f"system.{name}": x for name, x in asdict(job.plan).items() if getattr(config.system, name) == "auto"}
    choices |= {name: flatten(config)[name] for name in LIMITS if not config.is_set(name)}
    issued = collectives.everything(job.setup, job.plan, job.description.dtype)
    schedule = collectives.describe(issued, job.setup.machine.world_size)
    was_evaluated = job.resumed is not None and "eval_reward" in job.resumed.metrics
    folder.begin(config, choices, now, schedule, step, finished_at, was_evaluated)


def _introduce(job: Job[Data], changed: list[str]) -> None:
    config, resumed = job.config, job.resumed
    warnings = job.tokenizer.warnings(config.data) + (job.functions.warnings if job.functions else [])
    if not config.run.trial_steps:
        warnings += overlap_warnings(job.train.rows, job.held_out.rows, config.data)
    if job.plan.attention == "flash" and any(x.state_bytes(1) for x in job.setup.model_configs.values()):
        warnings += slow_scan_warnings()
    start = f"resuming from step {resumed.step}" if resumed else ""
    if job.branch:
        start = f"branching at step {job.branch.step} from {config.run.resume_from}"
    say(introduction(job.setup, job.plan, job.train, job.held_out, start, warnings))
    for line in merged_lines(job.sources):
        say(f"merged  {line}")
    if not config.is_set(limit_setting(config)):
        say(f"limit   {limit_setting(config)} = {job.train.limit}, chosen from the rows")
    for line in kept_lines(config):
        say(f"kept    {line}")
    for line in changed:
        say(f"changed {line}")
    for line in job.branch.lines if job.branch else []:
        say(line)
    if resumed and job.provenance.reward_version > resumed.reward_version and job.held_out and config.run.keep_best:
        say("The rewards or `eval` have changed, so the best checkpoint is chosen anew. The earlier best is kept too.")


def _check_can_go_on(job: Job[Data], step: int, finished_at: int | None) -> None:
    config, folder = job.config, job.folder
    if config.run.steps < (done := max(step, finished_at or 0)):
        raise UserError(
            f"run.steps is {config.run.steps}, but the run in {folder.path} has already done {done}. "
            f"Raise --run.{'epochs' if config.run.epochs else 'steps'}."
        )
    if finished_at and not job.resumed:
        raise UserError(
            f"The run in {folder.path} has finished, and has no checkpoint to go on from. "
            f"To train {folder.model} further, give it as --model.path, with another --run.dir."
            + without_start_adapter(config)
        )
    if config.lora.is_on and (folder.adapter / NOTES_FILE).exists() and not job.resumed:
        raise UserError(
            f"The run in {folder.path} has trained its adapter, and lacks only the merge. {how_to_merge(folder.path)}"
        )
