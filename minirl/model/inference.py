"""The sampler's copy of the policy: fused, maybe in 8 bits, and with LoRA on the trainer's own base."""

from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from minirl.model.architecture import Architecture
from minirl.model.fusing import fuse_layers
from minirl.model.int8 import quantise
from minirl.model.mixing import Mixing
from minirl.model.rounding import copy_rounded
from minirl.model.small_batch import SmallBatchDecoder, largest_small_batch
from minirl.model.transformer import LanguageModel, layer_matrices, on_meta, set_parameters
from minirl.routes import Routing


class InferenceModel:
    def __init__(
        self,
        model_config: Architecture,
        dtype: torch.dtype,
        device: torch.device,
        int8: bool = False,
        shared: Mapping[str, nn.Parameter] | None = None,
    ) -> None:
        """It starts as zeros, but for the `shared` parameters. Those are a frozen base that the trainer holds too."""
        self.model_config = model_config
        self.module = cast(LanguageModel, on_meta(model_config))
        self._shared = shared or {}
        self._quantised = set(layer_matrices(self.module)) if int8 else set()
        own = {
            name: nn.Parameter(torch.zeros(parameter.shape, dtype=dtype, device=device), requires_grad=False)
            for name, parameter in self.module.named_parameters()
            if name not in self._shared and name not in self._quantised
        }
        set_parameters(self.module, {**own, **self._shared})
        fuse_layers(self.module.model, int8)
        self._largest_small_batch = 0 if int8 else largest_small_batch(model_config, dtype, device)
        self._small_batch_decoder = SmallBatchDecoder(self.module.model) if self._largest_small_batch else None

    def decode(self, tokens: Tensor, positions: Tensor, attentions: Sequence[Mixing], routing: Routing) -> Tensor:
        """Return the hidden states [B, D] for one new token of each sequence."""
        if self._small_batch_decoder and len(tokens) <= self._largest_small_batch:
            return self._small_batch_decoder(tokens, positions, attentions)
        return self.module.model(tokens, positions, attentions, routing)

    def own_tensors(self) -> list[Tensor]:
        """Return those whose memory is the sampler's alone."""
        return [parameter for name, parameter in self.module.named_parameters() if name not in self._shared]

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Copy the weights in place. Each is quantised as it comes, so the whole model is never held in 16 bits."""
        parameters = dict(self.module.named_parameters())
        for name, weight in weights:
            if name in self._quantised:
                linear = name.removesuffix(".weight")
                quantise(weight.detach(), parameters[f"{linear}.codes"], parameters[f"{linear}.scales"])
            elif name not in self._shared:
                copy_rounded(parameters[name], weight.detach(), name)
