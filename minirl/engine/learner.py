"""One update of the policy, from episodes that every rank holds in the same order.

Each rank deals them out in the same way and keeps its share, so the ranks agree on the number of
micro-batches, and with it on every collective, without another word.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from minirl.config import OptimConfig
from minirl.data.episode import Episode
from minirl.data.packing import MicroBatch, deal, filler, pack
from minirl.engine.optimizer import Optimizer
from minirl.engine.plan import Plan
from minirl.engine.ranks import Ranks
from minirl.engine.schedule import Schedule
from minirl.engine.sharded import ShardedModel
from minirl.model.head import Softmax
from minirl.progress import progress

# From a micro-batch, the policy's log-probabilities and the reference's, if there is one, to named
# scalars that add up over micro-batches and ranks. The one called "loss" is minimised.
Objective = Callable[[MicroBatch, Tensor, Tensor | None], dict[str, Tensor]]


class Learner:
    def __init__(
        self,
        policy: ShardedModel,
        reference: ShardedModel | None,
        softmax: Softmax,
        config: OptimConfig,
        plan: Plan,
        ranks: Ranks,
    ) -> None:
        self.policy, self._reference, self._softmax = policy, reference, softmax
        self._plan, self._ranks = plan, ranks
        self.optimizer = Optimizer(policy.module, config, ranks, ranks.shards(plan.sharding))

    def update(self, episodes: Sequence[Episode], objective: Objective) -> dict[str, float]:
        """Gives the objective's sums over all ranks, and what the optimizer has to report."""
        plan, ranks = self._plan, self._ranks
        shares = deal(episodes, ranks.count, plan.micro_batch_tokens)[ranks.rank]
        batches = [pack(share or [filler()], ranks.device) for share in shares]
        references = self._score(self._reference, batches) if self._reference else [None] * len(batches)

        progress.enter("update")
        parts = []
        for number in self.policy.follow(Schedule.for_update(plan.gather, plan.reduce, len(batches))):
            batch = batches[number]
            terms = objective(batch, self.policy.logprobs(batch, self._softmax), references[number])
            terms["loss"].backward()
            parts.append(torch.stack(list(terms.values())).detach())
        stepped = self.optimizer.step()

        by_rank = ranks.gather(torch.stack(parts).sum(dim=0).tolist())
        sums = dict(zip(terms, map(sum, zip(*by_rank, strict=True)), strict=True))
        return sums | stepped | {"micro_batches": len(batches)}

    @torch.no_grad()
    def _score(self, model: ShardedModel, batches: list[MicroBatch]) -> list[Tensor | None]:
        progress.enter("reference")
        schedule = Schedule.for_scoring(self._plan.gather, len(batches))
        return [model.logprobs(batches[number], self._softmax) for number in model.follow(schedule)]
