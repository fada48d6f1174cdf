"""GRPO written the slow, obvious way on transformers, to replay a run from its `samples.jsonl`."""

import statistics

import torch

from minirl import recipe
from tests import tiny


def replay(run, folder):
    """Each step's loss and gradient norm, and the whole change in the weights."""
    config = recipe.parse([str(run.path / "config.toml")])
    model, reference = tiny.load_reference(folder), tiny.load_reference(folder).requires_grad_(False)
    model.model.embed_tokens.padding_idx = None  # transformers would not learn the end token's embedding
    groups = [{"params": [p], "weight_decay": config.optim.weight_decay * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=config.optim.lr, betas=config.optim.betas)

    losses, norms = [], []
    for step in range(1, config.run.steps + 1):
        samples = [sample for sample in run.samples if sample["step"] == step and sample["reward"] is not None]
        by_token = [
            _token_losses(model, reference, sample, _advantage(sample, samples, config), config)
            for sample in samples
            if config.loss.truncated == "keep" or sample["finish"] == "stop"
        ]
        loss = {
            "token": torch.cat(by_token).mean(),
            "sequence": torch.stack([tokens.mean() for tokens in by_token]).mean(),
            "constant": torch.cat(by_token).sum() / (len(by_token) * config.rollout.max_new_tokens),
        }[config.loss.average]
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), config.optim.max_grad_norm).item())
        losses.append(loss.item())
        optimizer.step()
    start = tiny.weights_of(folder)
    return losses, norms, torch.cat([(model.get_parameter(name) - start[name]).flatten() for name in start])


def _advantage(sample, samples, config):
    def penalised(sample):
        return sample["reward"] - config.reward.truncation_penalty * (sample["finish"] == "length")

    peers = [penalised(other) for other in samples if other["group"] == sample["group"]]
    if len(set(peers)) == 1:
        return 0.0
    return (penalised(sample) - statistics.mean(peers)) / (statistics.stdev(peers) + 1e-4)


def _token_losses(model, reference, sample, advantage, config):
    arguments = sample["prompt_ids"], sample["completion_ids"], config.rollout.temperature
    logprobs = tiny.reference_logprobs(model, *arguments)
    correction = (logprobs.detach() - torch.tensor(sample["logprobs"])).exp().clamp(max=2)
    difference = tiny.reference_logprobs(reference, *arguments) - logprobs
    kl = (difference.exp() - difference - 1).clamp(max=10)
    return -advantage * (logprobs - logprobs.detach()).exp() * correction + config.loss.kl_coef * kl
