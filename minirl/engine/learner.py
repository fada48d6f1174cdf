"""Passes of a sharded model over episodes that every rank holds in the same order: to score them, or to learn.

Each rank deals the episodes out in the same way and keeps its share, so the ranks agree on the number of
micro-batches, and with it on every collective, without another word.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from minirl.algorithms import UPDATE_PHASES
from minirl.data.episode import Episode
from minirl.data.packing import MicroBatch, deal, pack
from minirl.engine.optimizer import Optimizer
from minirl.engine.schedule import Schedule
from minirl.engine.sharded import ShardedModel
from minirl.objectives.updates import Objective, Terms
from minirl.progress import progress


@torch.no_grad()
def score(model: ShardedModel, episodes: Sequence[Episode]) -> None:
    """On every rank, put the model's output for each sampled token in `episode.per_token`, under its role."""
    progress.enter(model.role)
    batches = _own_batches(model, episodes, model.plan.scoring_tokens, whole_groups=False)
    schedule = Schedule.for_scoring(model.plan.gather, len(batches))
    outputs = [model.run(batches[number])[0] for number in model.follow(schedule)]

    numbers, own = {id(episode): number for number, episode in enumerate(episodes)}, []
    for batch, output in zip(batches, outputs, strict=True):
        if batch.episodes:
            parts = output.cpu().split([episode.length for episode in batch.episodes])
            own += [(numbers[id(episode)], part.numpy()) for episode, part in zip(batch.episodes, parts, strict=True)]
    for number, values in model.ranks.concatenate(own):
        episodes[number].per_token[model.role] = torch.from_numpy(values)


class Learner:
    def __init__(self, model: ShardedModel, optimizer: Optimizer) -> None:
        self.model, self.optimizer = model, optimizer

    def learn(self, objectives: Sequence[Objective], step: int) -> dict[str, Any]:
        """An update for each objective. Gives the means of their terms, and what the optimizer has to report."""
        if step not in self.optimizer.steps:
            return dict.fromkeys(["loss", "grad_norm", "lr", "logprob_gap"])
        episodes = {id(episode): episode for objective in objectives for episode in objective.episodes}
        unscored = [episode for episode in episodes.values() if self.model.role not in episode.per_token]
        if unscored and len(objectives) > 1:
            score(self.model, unscored)  # later updates are held against the weights that began the step
        updates = [self._update(objective, step) for objective in objectives]
        metrics = {name: statistics.mean(update[name] for update in updates) for name in updates[0]}
        return metrics | self.optimizer.metrics(step)

    @torch.no_grad()
    def evaluate(self, objective: Objective) -> dict[str, float]:
        """The objective's terms, with no update."""
        model = self.model
        progress.enter(model.role)
        batches = _own_batches(model, objective.episodes, model.plan.scoring_tokens, objective.whole_groups)
        schedule = Schedule.for_scoring(model.plan.gather, len(batches))
        return self._total([self._terms(objective, batches[number]) for number in model.follow(schedule)])

    def _update(self, objective: Objective, step: int) -> dict[str, float]:
        model, optimizer, parts = self.model, self.optimizer, []
        progress.enter(UPDATE_PHASES[model.role])
        batches = _own_batches(model, objective.episodes, model.plan.micro_batch_tokens, objective.whole_groups)
        for number in model.follow(Schedule.for_update(model.plan.gather, model.plan.reduce, len(batches))):
            terms = self._terms(objective, batches[number])
            (next(iter(terms.values())) * optimizer.loss_scale).backward()
            parts.append({name: term.detach() for name, term in terms.items()})
        norm, totals = optimizer.gradient_norm(), self._total(parts)
        if not math.isfinite(norm) and math.isfinite(next(iter(totals.values()))) and optimizer.lower_loss_scale():
            return self._update(objective, step)  # only the backward pass overflowed, so no update need be lost
        optimizer.step(step, norm)
        return totals | {f"{optimizer.prefix}grad_norm": norm, f"{optimizer.prefix}micro_batches": len(batches)}

    def _terms(self, objective: Objective, batch: MicroBatch) -> Terms:
        terms = objective(batch, self.model.run(batch))
        return terms if batch.episodes else {name: 0 * term for name, term in terms.items()}

    def _total(self, parts: list[Terms]) -> dict[str, float]:
        """Over the micro-batches of all ranks."""
        own = torch.stack([torch.stack(list(terms.values())) for terms in parts]).sum(dim=0)
        return dict(zip(parts[0], map(sum, zip(*self.model.ranks.gather(own.tolist()), strict=True)), strict=True))


def _own_batches(model: ShardedModel, episodes: Sequence[Episode], budget: int, whole_groups: bool) -> list[MicroBatch]:
    ranks = model.ranks
    shares = deal(episodes, ranks.count, budget, whole_groups)[ranks.rank]
    return [pack(share, ranks.device) for share in shares]
