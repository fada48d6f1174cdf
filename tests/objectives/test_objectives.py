import math
import statistics

import pytest
import torch

from minirl.config import LossConfig
from minirl.data.episode import Episode
from minirl.data.packing import filler, pack
from minirl.objectives.grpo import PolicyLoss, set_advantages
from minirl.objectives.losses import clipped_surrogate, kl_estimate, sampler_correction


def advantages(rewards, finishes=None, penalty=0.0):
    finishes = finishes or ["stop"] * len(rewards)
    episodes = [Episode(0, 0, [], reward=r, finish=finish) for r, finish in zip(rewards, finishes, strict=True)]
    set_advantages(episodes, penalty)
    return [episode.advantage for episode in episodes]


def test_advantages_are_z_scores():
    rewards = [0.0, 1.0, 0.25, 3.0]
    expected = [(r - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4) for r in rewards]
    assert advantages(rewards) == pytest.approx(expected)


@pytest.mark.parametrize("size", [1, 3, 7, 10])
def test_a_flat_group_has_exactly_no_advantage(size):
    assert advantages([0.1] * size) == [0.0] * size


def test_an_episode_with_no_reward_is_left_out_of_its_group():
    low, high = advantages([0.0, 1.0])
    assert advantages([0.0, None, 1.0]) == [low, None, high]
    assert advantages([None, None]) == [None, None]


def test_an_episode_that_was_cut_off_can_be_penalised():
    assert advantages([1.0, 1.0, 0.0], ["stop", "length", "stop"], 0.5) == advantages([1.0, 0.5, 0.0])


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (0.5, 2, -1, -1), (0.5, -2, 1.6, 0), (1.5, -2, 3, 3), (1, 2, -2, -2)],
)
def test_clipped_surrogate(ratio, advantage, loss, gradient):
    logprob = torch.tensor(math.log(ratio) - 1, requires_grad=True)
    value = clipped_surrogate(logprob, torch.tensor(-1.0), torch.tensor(float(advantage)))
    value.backward()
    assert (value.item(), logprob.grad.item()) == pytest.approx((loss, gradient), abs=1e-5)


def test_sampler_correction_is_capped_and_has_no_gradient():
    old = torch.tensor([-1.0, -2.0, -1.0], requires_grad=True)
    correction = sampler_correction(old, torch.tensor([-1.5, -1.0, -300.0]))
    assert correction.tolist() == pytest.approx([math.exp(0.5), math.exp(-1), 2])
    assert not correction.requires_grad


def test_kl_is_finite_however_far_the_reference_is():
    logprobs = torch.tensor([-201.0, -1.0, -1.5], requires_grad=True)
    kl = kl_estimate(logprobs, torch.tensor([-1.0, -201.0, -1.0]))
    kl.sum().backward()
    assert kl.tolist() == pytest.approx([10, 10, math.exp(0.5) - 1.5])
    assert logprobs.grad.tolist() == pytest.approx([0, 0, 1 - math.exp(0.5)])


def test_the_loss_corrects_for_the_sampler_and_reports_the_gap():
    episode = Episode(1, 0, [5], [6, 7], [True, True], logprobs=[-1.5, -0.75], finish="stop", advantage=3.0)
    logprobs = torch.full((5,), -1.0, requires_grad=True)
    terms = PolicyLoss([episode], LossConfig(), 9)(pack([episode, filler()], torch.device("cpu")), logprobs, None)
    terms["loss"].backward()
    assert logprobs.grad.tolist() == pytest.approx([-1.5 * math.exp(0.5), -1.5 * math.exp(-0.25), 0, 0, 0])
    assert terms["logprob_gap"].item() == pytest.approx((0.5 + 0.25) / 2)
