"""For mixtures of experts: a sampler whose routers disagree with the trainer's, and transformers on given routes."""

import contextlib
import os
from unittest import mock

import numpy as np
import torch

from minirl import rl
from minirl.model.experts import Router
from minirl.model.inference import InferenceModel
from minirl.routes import Routes


@contextlib.contextmanager
def erratic_sampler(*_):
    """Its routers choose with fresh noise in each pass, as rounding makes them do on a GPU, only far more often."""
    build, generator = InferenceModel.__init__, torch.Generator().manual_seed(int(os.environ.get("RANK", 0)))

    def building(self, *arguments, **options):
        build(self, *arguments, **options)
        for router in (module for module in self.module.modules() if isinstance(module, Router)):
            router.choose = lambda x, own=router.choose: own(x + torch.randn(x.shape, generator=generator))

    with mock.patch.object(InferenceModel, "__init__", building):
        yield


@contextlib.contextmanager
def sampled_routes():
    """Gives the routes of all that a run in this process samples, as bytes by step and token ids."""
    routes, collect = {}, rl.collect

    def collecting(parts, config, state, step):
        rollouts, state = collect(parts, config, state, step)
        for e in rollouts.episodes:
            if e.routes:
                routes[step, *e.prompt_ids, *e.completion_ids] = e.routes.prefix + e.routes.suffix
        return rollouts, state

    with mock.patch.object(rl, "collect", collecting):
        yield routes


def _routers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("TopKRouter")]


def _experts_in(outputs):
    """A router gives them first or last, by its family and transformers' version."""
    return next(output for output in outputs if not output.is_floating_point())


@contextlib.contextmanager
def following(model, routes):
    """Inside, a model of transformers takes one sequence by these routes, which lack its last token."""
    routers = _routers(model) if routes else []

    def forced(router, inputs, outputs):
        logits, own = inputs[0].flatten(0, -2) @ router.weight.T, _experts_in(outputs)
        given = np.frombuffer(routes, np.uint8).reshape(-1, len(routers), router.top_k)[:, routers.index(router)]
        experts = torch.cat([torch.tensor(given).long(), own[-1:]])
        weights = logits.softmax(dim=-1).gather(-1, experts)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / weights.sum(dim=-1, keepdim=True)
        return (logits, weights, experts) if outputs[2] is own else (experts, weights, logits)

    with contextlib.ExitStack() as hooks:
        for router in routers:
            hooks.enter_context(router.register_forward_hook(forced))
        yield


@torch.no_grad()
def routes_in_transformers(model, episode):
    chosen = []
    with contextlib.ExitStack() as hooks:
        for router in _routers(model):
            hooks.enter_context(
                router.register_forward_hook(lambda _, __, outputs: chosen.append(_experts_in(outputs)))
            )
        model(torch.tensor([episode.prompt_ids + episode.completion_ids[:-1]]))
    experts, shared = torch.stack(chosen, dim=1).byte().numpy(), len(episode.prompt_ids) - 1
    return Routes(experts[:shared].tobytes(), bytearray(experts[shared:].tobytes()))
