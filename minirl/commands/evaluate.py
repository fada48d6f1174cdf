"""`minirl eval`: a model's reward and pass@k on held-out rows. Each rank holds it whole, and samples its share."""

import contextlib
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from minirl import unsharded
from minirl.base.console import say
from minirl.base.errors import UserError
from minirl.base.files import disk_errors, unused_name
from minirl.base.progress import computing, progress
from minirl.config import Config, flatten, override
from minirl.data.episode import Episode, by_group
from minirl.engine import planner
from minirl.engine.plan import Plan, Setup
from minirl.engine.ranks import Ranks
from minirl.engine.run_folder import json_line
from minirl.report.episodes import sample_line
from minirl.rollout.roll_out import new_episodes, roll_out
from minirl.start.inputs import read_held_out, start_functions
from minirl.start.models import Source, find_sources


@dataclass(frozen=True)
class Options:
    samples: int
    """For each prompt."""
    pass_reward: float
    output: Path | None
    as_json: bool


def evaluate(options: Options, config: Config, ranks: Ranks) -> None:
    ranks.require_same(flatten(config) | vars(options))
    # Settings for training would bring models that have no part here.
    config = override(config, {"algorithm": "grpo", "loss.kl_coef": 0.0, "loss.advantage": "z_score"})
    with contextlib.ExitStack() as stack:
        with progress.shown_by(computing()), ranks.together():
            output = _claim_output(options, config, stack) if ranks.is_first else None
            sources = find_sources(config)
            data = read_held_out(config, sources["policy"].tokenizer)
            functions = start_functions(config, [data], sources, stack)
        prompts = dict(enumerate(data.sample))
        rollout = replace(config.rollout, prompts_per_step=len(prompts), group_size=options.samples, extra_groups=0)
        shapes = {role: source.shape for role, source in sources.items()}
        setup = Setup(replace(config, rollout=rollout), shapes, ranks.machine(), data.longest)
        commits = {f"the commit of {source.setting}": source.commit for source in sources.values()}
        ranks.require_same({"the hash of the rows": data.hash()} | commits)

        episodes = new_episodes(prompts, options.samples, config.run.seed, "eval", 0)  # as a run's at step 0
        with ranks.together(phase_after="exchange"), torch.no_grad():
            plan, own = planner.plan_to_sample(setup), ranks.share(episodes)
            plan.check_compiler()
            stack.enter_context(plan.kernels(ranks.device))
            with progress.shown_by(computing()):
                sampler = unsharded.load_sampler(sources["policy"], rollout, plan, ranks.device)
            progress.enter("evaluation")
            roll_out(sampler, functions, own, prompts)
            del sampler
            if model := functions.rewards.model:
                model.add_scores(own, lambda inputs: _score(inputs, sources["reward_model"], plan, ranks.device))
        episodes = ranks.concatenate(own)
        functions.rewards.check_some_worked(episodes)

        with ranks.together():
            if output:
                lines = ({"row": prompts[e.group].row.place} | sample_line(e, data.tokenizer) for e in episodes)
                with disk_errors(f"Cannot write {output}"):
                    output.write_text("".join(map(json_line, lines)), "utf-8", errors="backslashreplace")
                _report(summarise(episodes, options.pass_reward), [*data.notes, *functions.warnings], output, options)


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def summarise(episodes: Sequence[Episode], pass_reward: float) -> dict[str, Any]:
    """Means over the prompts, with their standard errors. An episode with no reward does not pass."""
    groups = [[each.reward for each in group if each.reward is not None] for group in by_group(episodes)]
    samples, rights = len(episodes) // len(groups), [sum(x >= pass_reward for x in group) for group in groups]
    values = {"reward": [statistics.fmean(group) for group in groups if group]}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        values[f"pass@{k}"] = [pass_at(k, samples, right) for right in rights]
    summary: dict[str, Any] = {"prompts": len(groups), "samples": samples}
    for name, each in values.items():
        summary[name] = statistics.fmean(each) if each else None
        summary[f"{name}_error"] = statistics.stdev(each) / math.sqrt(len(each)) if len(each) > 1 else None
    return summary | {
        "completion_length": statistics.fmean(episode.length for episode in episodes),
        "truncated_fraction": statistics.fmean(episode.finish == "length" for episode in episodes),
        "reward_failures": sum(bool(episode.failures) for episode in episodes),
    }


def _claim_output(options: Options, config: Config, stack: contextlib.ExitStack) -> Path:
    """Before the work, so that it is not done in vain. If that fails, the empty file goes again."""
    path = options.output or unused_name(Path(f"{config.run.dir}-eval")) / "completions.jsonl"
    if path.exists():
        raise UserError(f"{path} already exists. Give another --output.")
    with disk_errors(f"Cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def tidy() -> None:
        with contextlib.suppress(OSError):
            if not path.stat().st_size:
                path.unlink()
                if not options.output:
                    path.parent.rmdir()

    stack.callback(tidy)
    return path


def _score(episodes: list[Episode], source: Source, plan: Plan, device: torch.device) -> None:
    module = unsharded.load_module(source, plan.torch_dtype, device)
    scores = unsharded.outputs(module, episodes, source.softmax(1.0, device), plan.micro_batch_tokens)
    for episode, score in zip(episodes, scores, strict=True):
        episode.per_token["reward_model"] = score


def _report(summary: dict[str, Any], notes: list[str], output: Path, options: Options) -> None:
    if options.as_json:
        say(json.dumps(summary | {"notes": notes, "completions": str(output)}))
        return
    passing = f"A reward of {options.pass_reward:g} or more passes (--pass-reward)."
    lines = [f"{summary['prompts']} prompts x {summary['samples']} sampled. {passing}", *notes]
    for name in (name for name in summary if f"{name}_error" in summary and summary[name] is not None):
        error = summary[f"{name}_error"]
        lines.append(f"{name:<10}{summary[name]:.3f}" + ("" if error is None else f" ± {error:.3f}"))
    lines.append(
        f"{'length':<10}{summary['completion_length']:.1f} tokens, and {summary['truncated_fraction']:.0%} cut off"
    )
    if failures := summary["reward_failures"]:
        lines.append(f"warning: a function failed on {failures} completions. They do not pass, and have no reward.")
    say("\n".join([*lines, f"The completions are in {output}"]))
