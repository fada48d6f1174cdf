"""Models that only sample or score, whole on each device: for `minirl eval`, `minirl generate` and the Python API."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from minirl.algorithms import Role
from minirl.config import RolloutConfig
from minirl.engine.packing import balance, pack
from minirl.engine.ranks import Ranks
from minirl.engine.sharded import forward
from minirl.episode import MicroBatch, Sequences
from minirl.model.head import Softmax
from minirl.model.mixing import copies_keys
from minirl.model.rounding import copy_rounded
from minirl.model.sources import Source
from minirl.model.transformer import LanguageModel, ScalarModel, on_meta
from minirl.model.weights import Weights
from minirl.sampler.scheduler import Capacity, Scheduler
from minirl.utils.phases import phase


@dataclass
class UnshardedModel:
    """It runs as a `ShardedModel` does, each rank on its share of the sequences, but has no weights to gather."""

    role: Role
    module: LanguageModel | ScalarModel
    softmax: Softmax
    ranks: Ranks
    micro_batch_tokens: int

    def micro_batches(self, sequences: Sequences, rows: Sequence[int]) -> Iterator[MicroBatch]:
        model_config = self.module.model.model_config
        costs = model_config.least_tokens, copies_keys(model_config, self.ranks.device)
        shares = balance(sequences, rows, self.ranks.world_size, self.micro_batch_tokens, False, *costs)
        for share in filter(None, shares[self.ranks.rank]):
            yield pack(sequences, share, self.ranks.device)

    def run(self, batch: MicroBatch) -> tuple[Tensor, ...]:
        outputs, _ = forward(self.module, batch, self.softmax)
        return outputs


def load_sampler(
    source: Source, config: RolloutConfig, capacity: Capacity, dtype: torch.dtype, device: torch.device
) -> Scheduler:
    softmax = source.softmax(config.temperature, device)
    weights = source.weights(show_progress=False)
    end_ids, decode = source.tokenizer.end_ids, source.tokenizer.text
    sampler = Scheduler(weights.model_config, config, softmax, end_ids, capacity, dtype, decode=decode)
    sampler.load(tensors(weights))
    return sampler


def load_module(source: Source, dtype: torch.dtype, device: torch.device) -> LanguageModel | ScalarModel:
    weights = source.weights(show_progress=False)
    module = on_meta(weights.model_config).to(dtype).to_empty(device=device)
    for name, weight in tensors(weights):
        copy_rounded(module.get_parameter(name).data, weight, name)
    return module


def tensors(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    names = [name for name, _ in on_meta(weights.model_config).named_parameters()]
    with phase("loading", total=len(names)) as loading:
        for name in names:
            yield name, weights.read(name)
            loading.tick()
