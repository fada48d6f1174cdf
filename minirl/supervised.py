"""The loop for SFT, reward models and DPO. Every rank holds all of a step's examples."""

from dataclasses import dataclass, replace

from minirl.config import Config
from minirl.data.examples import Example, Examples, as_sequences
from minirl.data.rows import Row
from minirl.engine.learner import Learner, Scorer, score
from minirl.engine.ranks import Ranks
from minirl.objectives.losses import SUPERVISED_LOSSES, Objective
from minirl.run import Run
from minirl.utils.phases import phase


@dataclass(frozen=True)
class State:
    """What a step hands to the next, as in `rl.State`. The step's number decides its rows, so no field is needed."""


def train(
    run: Run, learner: Learner, reference: Scorer | None, data: Examples, eval_examples: list[Example], config: Config
) -> None:
    def loss(examples: list[Example]) -> Objective:
        sequences = as_sequences(examples)
        ref_logprobs = score(reference, sequences) if reference else None
        return SUPERVISED_LOSSES[config.method.loss](sequences, ref_logprobs, config.loss)

    state = run.restore(State())
    # On a signal or a `UserError`, this saves the last step that was finished.
    with run.steps(evaluate=lambda step: learner.evaluate(loss(eval_examples))) as steps:
        for step in steps:
            with phase("data"):
                examples = _read_together(data, data.rows_in_step(step, config.run.seed), learner.model.ranks)
            # In a large data set, every row of a step can turn out to be dropped.
            updates = [learner.update(loss(examples), step)] if examples else []

            metrics = learner.metrics(updates, step)
            metrics |= {"tokens": sum(example.tokens for example in examples), "epoch": step / data.steps_per_epoch}
            run.finish_step(state, metrics)  # log, evaluate, save


def _read_together(data: Examples, numbers: list[int], ranks: Ranks) -> list[Example]:
    """Return these rows' examples on every rank. Only one tokenises each, and the others need none of its columns."""
    with ranks.together():
        local_examples = [replace(x, row=Row({}, x.row.place)) for x in data.read(ranks.share(numbers))]
    return ranks.all_gather_lists(local_examples)
