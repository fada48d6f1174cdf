"""Passes of a model over sequences that every rank holds in the same order: to score them, or to learn from them.

Each rank balances the sequences in the same way and keeps its share. So the ranks agree on the number of
micro-batches, and with it on every collective, without another word. `schedule.py` lists those collectives.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from minirl.algorithms import UPDATE_PHASES, Role
from minirl.engine.optimizer import Optimizer
from minirl.engine.ranks import Ranks, raise_together
from minirl.engine.sharded import ShardedModel
from minirl.episode import MicroBatch, Ragged, Sequences
from minirl.objectives.losses import Objective, Terms
from minirl.routes import with_routing_mismatch
from minirl.utils.errors import UserError
from minirl.utils.memory import to_host
from minirl.utils.phases import phase


class Scorer(Protocol):
    """A model that can run with no gradient: a `ShardedModel`, or an `UnshardedModel`."""

    role: Role
    ranks: Ranks

    def micro_batches(self, sequences: Sequences, rows: Sequence[int]) -> Iterator[MicroBatch]: ...

    def run(self, batch: MicroBatch) -> tuple[Tensor, ...]: ...


@torch.no_grad()
def score(model: Scorer, sequences: Sequences, rows: Sequence[int] | None = None) -> Ragged:
    """Return, on every rank, the model's output for each sampled token: its log-probability, or a scalar head's value.

    If only some `rows` are asked for, the others are 0.
    """
    with phase(model.role):
        batches = model.micro_batches(sequences, range(len(sequences)) if rows is None else rows)
        pending = [(batch.rows, to_host(model.run(batch)[0])) for batch in batches]
        local_outputs = [(packed, wait().numpy()) for packed, wait in pending if packed]

        outputs = Ragged.zeros(sequences.lengths, np.float32)
        for packed, values in model.ranks.all_gather_lists(local_outputs):
            by_row = Ragged.from_lengths(values, sequences.lengths[packed])
            for place, row in enumerate(packed):
                outputs[row][:] = by_row[place]
        return outputs


class Learner:
    """A model that learns, with its optimizer."""

    def __init__(self, model: ShardedModel, optimizer: Optimizer) -> None:
        self.model, self.optimizer = model, optimizer

    def update(self, objective: Objective, step: int) -> dict[str, float]:
        """Take one optimizer step on the objective, and return its terms and the gradient's norm."""
        optimizer = self.optimizer
        with phase(UPDATE_PHASES[self.model.role]):
            while True:
                with phase("backward"):
                    local_terms, error = self._backward(objective)
                with phase("optimizer"):
                    grad_norm, terms = optimizer.gradient_norm(), self._sum_over_ranks(local_terms, error)
                    loss = next(iter(terms.values()))
                    if math.isfinite(loss) and not math.isfinite(grad_norm) and optimizer.lower_loss_scale():
                        continue  # only fp16's backward pass overflowed, so it is done again and no update is lost
                    optimizer.step(step, grad_norm)
                prefix = optimizer.prefix
                counts = {f"{prefix}grad_norm": grad_norm, f"{prefix}micro_batches": len(local_terms)}
                return objective.metrics(with_routing_mismatch(terms)) | counts

    def metrics(self, updates: Sequence[dict[str, float]], step: int) -> dict[str, Any]:
        """Return the means over a step's updates, with the learning rate. In a step with none, they are None."""
        if not updates:
            return dict.fromkeys(["loss", "grad_norm", "lr", "logprob_gap"])
        names = dict.fromkeys(name for update in updates for name in update)
        means = {name: statistics.mean(update[name] for update in updates if name in update) for name in names}
        return means | self.optimizer.metrics(step)

    @torch.no_grad()
    def evaluate(self, objective: Objective) -> dict[str, float]:
        """Return the objective's terms, with no update."""
        with phase(self.model.role):
            batches = self.model.micro_batches(objective.sequences, objective.rows, objective.whole_groups)
            local_terms = [_terms(objective, batch, self.model.run(batch)) for batch in batches]
            return objective.metrics(self._sum_over_ranks(local_terms))

    def _backward(self, objective: Objective) -> tuple[list[Terms], UserError | None]:
        """Add up the gradient. Nothing waits for the GPU, so the host packs a micro-batch while the last runs.

        An error of the objective's is returned at the end, since the other ranks count on this one's collectives.
        """
        local_terms, error = [], None
        for batch in self.model.micro_batches(objective.sequences, objective.rows, objective.whole_groups, learns=True):
            outputs = self.model.run(batch)
            try:
                terms = {} if error else _terms(objective, batch, outputs)
            except UserError as raised:
                terms, error = {}, raised
            terms = terms or {"loss": 0 * outputs[0].sum()}
            loss = next(iter(terms.values()))
            with torch.autograd.set_multithreading_enabled(False):  # with one GPU, another thread only costs time
                (loss * self.optimizer.loss_scale).backward()
            terms |= batch.routing.counts() if batch.routing else {}
            local_terms.append({name: term.detach() for name, term in terms.items()})
        return local_terms, error

    def _sum_over_ranks(self, local_terms: list[Terms], error: UserError | None = None) -> dict[str, float]:
        """Add up each term over the micro-batches that have it. An `error` of any rank is raised on all."""
        names = dict.fromkeys(name for terms in local_terms for name in terms)
        sums = [torch.stack([terms[name] for terms in local_terms if name in terms]).sum() for name in names]
        local_sums = dict(zip(names, torch.stack(sums).tolist(), strict=True))
        by_rank, errors = zip(*self.model.ranks.all_gather((local_sums, error)), strict=True)
        raise_together(errors)
        names = dict.fromkeys(name for sums in by_rank for name in sums)
        return {name: sum(sums.get(name, 0.0) for sums in by_rank) for name in names}


def _terms(objective: Objective, batch: MicroBatch, outputs: Sequence[Tensor]) -> Terms:
    terms = objective(batch, outputs)
    return terms if batch.rows else {name: 0 * term for name, term in terms.items()}  # filler counts for nothing
