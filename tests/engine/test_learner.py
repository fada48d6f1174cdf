"""The learner alone, with no run folder: it is held against transformers and torch's AdamW."""

import weakref

import pytest
import torch
import torch.distributed as dist

from minirl.config import LossConfig, OptimConfig
from minirl.engine import sharded
from minirl.engine.direct_linear import DirectLinear
from minirl.engine.learner import Learner, score
from minirl.engine.optimizer import Optimizer
from minirl.engine.ranks import Ranks
from minirl.engine.schedule import ParallelConfig
from minirl.engine.sharded import ShardedModel
from minirl.episode import Episode, Episodes
from minirl.model.head import Softmax
from minirl.model.start import Start
from minirl.model.weights import Weights
from minirl.objectives.losses import LikelihoodLoss
from tests import tiny

CPU = torch.device("cpu")
EPISODES = [
    Episode(group, 0, prompt, completion, [True] * len(completion))
    for group, prompt in enumerate([[8, 9, 10], [11]])
    for completion in ([12, 13, 14, 15], [16], [17, 18])
]


@pytest.fixture(params=[False, True], ids=["by hooks", "in products"])
def in_products(request):
    """The way in which the layers' gradients are added up. A GPU takes the second."""
    return request.param


@pytest.fixture(params=["update", "block"])
def model(folder, request, monkeypatch, in_products):
    monkeypatch.setattr(sharded, "compiles_on", lambda device: in_products)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model_config = tiny.model_config_of(folder)
    softmax = Softmax(1.0, range(len(tiny.WORDS)), model_config.vocab_size, CPU)
    config = ParallelConfig(gather=request.param, micro_batch_tokens=6, scoring_tokens=8, activation_checkpointing=1)
    model = ShardedModel("policy", model_config, softmax, config, Ranks(0, [0], CPU))
    model.load(Start(Weights(folder, model_config), seed=0))
    yield model
    dist.destroy_process_group()


def reference_logprobs(reference):
    return [tiny.reference_logprobs(reference, each.prompt_ids, each.completion_ids) for each in EPISODES]


def test_the_rows_that_are_asked_for_get_transformers_log_probabilities(model, folder):
    logprobs = score(model, Episodes.of(EPISODES), rows=[5, 0, 2, 3])
    for row, expected in enumerate(reference_logprobs(tiny.load_reference(folder))):
        assert logprobs[row].tolist() == pytest.approx((expected * (row not in (1, 4))).tolist(), abs=1e-5)


def test_updates_over_several_micro_batches_equal_adamw_on_transformers(model, folder):
    learner = Learner(model, Optimizer(model, OptimConfig(lr=1e-3), steps=range(1, 3)))
    reference = tiny.load_reference(folder).double()
    adam = torch.optim.AdamW(reference.parameters(), lr=1e-3, weight_decay=0)
    for step in (1, 2):
        metrics = learner.update(LikelihoodLoss(Episodes.of(EPISODES), None, LossConfig()), step)
        adam.zero_grad()
        (loss := -torch.cat(reference_logprobs(reference)).mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        adam.step()
        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        assert metrics["micro_batches"] > 1
    weights = {name: weight.clone() for name, weight in model.inference_weights()}
    assert max(tiny.error(weights[name], weight) for name, weight in reference.named_parameters()) < 1e-3


def test_only_the_layers_that_add_in_their_products_hold_a_gradient_and_none_does_after_the_pass(model, in_products):
    held = []
    for batch in model.micro_batches(Episodes.of(EPISODES), range(len(EPISODES)), learns=True):
        model.run(batch)[0].sum().backward()
        held = [weakref.ref(x.gradient_sum) for x in model.module.modules() if isinstance(x, DirectLinear)]
    assert len(held) == (7 * len(model.model_config.layers) if in_products else 0)
    assert not any(reference() is not None for reference in held)
