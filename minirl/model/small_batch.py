"""A decode step of a small batch, in six kernels a layer. The `Decoder` with `fusing.py`'s layers is its plain twin.

At a small batch, a norm or an activation takes about two microseconds whatever its size, and they add up to a sixth of
a step. Here they happen inside the matrix products. An RMSNorm falls into two halves: the product before it applies
its weight and sums the squares, and the product after it divides by their root.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from minirl.model.architecture import Architecture, AttentionSpec, LayerSpec
from minirl.model.attention import uses_flash
from minirl.model.compiling import DECODING_OPTIONS
from minirl.model.fusing import FusedLayer
from minirl.model.mixing import Mixing
from minirl.model.transformer import Decoder

# Beyond either, cuBLAS's products win back what the small kernels cost.
_MAX_BATCH, _MAX_HIDDEN_VALUES = 128, 2**18


def largest_small_batch(model_config: Architecture, dtype: torch.dtype, device: torch.device) -> int:
    """Return the most sequences that `SmallBatchDecoder` should take, which is 0 for a model that it cannot run.

    In fp16, a value times a norm's weight could overflow before it is divided.
    """
    is_covered = dtype == torch.bfloat16 and not model_config.lora and all(map(_is_covered, model_config.layers))
    return min(_MAX_BATCH, _MAX_HIDDEN_VALUES // model_config.hidden_size) if is_covered and uses_flash(device) else 0


def _is_covered(layer: LayerSpec) -> bool:
    """Return whether the layer is Llama's, but for the fields named here. All others must have their defaults."""
    covered = LayerSpec(
        layer.hidden_size,
        layer.intermediate_size,
        mlp_bias=False,
        rms_norm_eps=layer.rms_norm_eps,
        mixer=layer.mixer,
        norm_adds_one=layer.norm_adds_one,
        fused_mlp=layer.fused_mlp,
        residual_multiplier=layer.residual_multiplier,
    )
    return layer == covered and not (isinstance(layer.mixer, AttentionSpec) and layer.mixer.output_bias)


class SmallBatchDecoder:
    def __init__(self, decoder: Decoder) -> None:
        """It runs on the weights of a decoder that has been fused."""
        self._decoder = decoder
        self._layers = cast(list[FusedLayer], list(decoder.layers))
        self._mix = torch.compile(FusedLayer.mix, dynamic=True, options=DECODING_OPTIONS)

    def __call__(self, tokens: Tensor, positions: Tensor, attentions: Sequence[Mixing]) -> Tensor:
        from minirl.model.small_batch_kernel import Normed, add_to_stream, project  # Triton comes with CUDA builds

        def add_output(inputs: Tensor, weight: Tensor, spec: LayerSpec, norm: nn.Module) -> Normed:
            norm_settings = cast(Tensor, norm.weight), spec.norm_adds_one, spec.rms_norm_eps
            return add_to_stream(x, inputs.contiguous(), weight, spec.residual_multiplier, *norm_settings)

        x, mixer_inputs = self._decoder.embed(tokens), self._decoder.mixer_inputs(positions, attentions)
        first_norm, *next_norms = *(layer.input_layernorm for layer in self._layers), self._decoder.norm
        normed, specs = Normed(first_norm(x)), self._decoder.model_config.layers
        for layer, spec, inputs, next_norm in zip(self._layers, specs, mixer_inputs, next_norms, strict=True):
            mixed = self._mix(layer, project(normed, layer.mixer_in.weight, layer.mixer_in.bias), *inputs)
            normed = add_output(mixed, layer.mixer_out.weight, spec, layer.post_attention_layernorm)
            activated = project(normed, layer.gate_up.weight, gated=True)
            normed = add_output(activated, layer.down.weight, spec, next_norm)
        return self._decoder.norm(x)
