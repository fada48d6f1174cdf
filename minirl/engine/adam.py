"""AdamW's moments for one rank's rows: on the GPU or on the host, in fp32 or in 8 bits.

A chunk of rows at a time is brought to the GPU as fp32, updated by torch's fused kernel, and put back.
For fp32 on the GPU there is nothing to bring, and so all rows go at once.
"""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from minirl.config import OptimConfig, Place
from minirl.utils.memory import host_zeros
from minirl.utils.phases import phase
from minirl.utils.private_torch import fused_adamw_

CHUNK_ELEMENTS = 2**24
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples fall evenly between 0 and 1
Stored = dict[str, Tensor]  # a weight's moments, each with a row for each of the weight's
FLOAT_KINDS = ("exp_avg", "exp_avg_sq")
EIGHT_BIT_KINDS = ("exp_avg_codes", "exp_avg_scales", "exp_avg_sq_codes", "exp_avg_sq_scales")


class Adam:
    def __init__(self, weights: Mapping[str, Tensor], config: OptimConfig, place: Place, device: torch.device) -> None:
        """The moments are made now: a checkpoint loads into them, and step 1 needs the memory that step 2 does."""
        self._config = config
        self._device = device
        self._in_place = place == "card" and config.state == "float32"
        self._streams = []
        if place == "host" and device.type == "cuda":  # one chunk comes in while the last goes out
            self._streams = [torch.cuda.Stream(device), torch.cuda.Stream(device)]

        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            if place == "host":
                return host_zeros(shape, dtype, device)
            return torch.zeros(shape, dtype=dtype, device=device)

        def stored(weight: Tensor) -> Stored:
            if config.state == "float32" or weight.ndim != 2:
                return {name: zeros(torch.float32, *weight.shape) for name in FLOAT_KINDS}
            return {
                "exp_avg_codes": zeros(torch.int8, *weight.shape),
                "exp_avg_scales": zeros(torch.float32, len(weight), 1),
                "exp_avg_sq_codes": zeros(torch.uint8, *weight.shape),
                "exp_avg_sq_scales": zeros(torch.float32, len(weight), 1),
            }

        self.state: dict[str, Stored] = {}
        with phase("allocating") as allocating:  # page-locking the host's memory is slow
            for name, weight in weights.items():
                self.state[name] = stored(weight)
                allocating.tick()

    def update(self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor], lr: float, number: int) -> None:
        """Update the weights in place. `number` counts the updates, from 1."""
        step = torch.full((), number, dtype=torch.float32, device=self._device)
        if self._in_place:
            for matrices in (True, False):
                names = [name for name in weights if (weights[name].ndim > 1) == matrices]
                self._apply([(weights[name], gradients[name], *self.state[name].values()) for name in names], lr, step)
            return
        streams = itertools.cycle(self._streams)
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream())
        for name, weight in weights.items():
            chunk_rows = math.ceil(CHUNK_ELEMENTS / math.prod(weight.shape[1:]))
            for first in range(0, len(weight), chunk_rows):
                rows = slice(first, first + chunk_rows)
                with torch.cuda.stream(next(streams)) if self._streams else contextlib.nullcontext():
                    stored = {kind: tensor[rows] for kind, tensor in self.state[name].items()}
                    self._update_chunk(weight[rows], gradients[name][rows], stored, lr, step, number * _GOLDEN % 1)
        for stream in self._streams:
            torch.cuda.current_stream().wait_stream(stream)

    def convert(self, name: str, saved: Mapping[str, Any], first_row: int) -> None:
        """Set a weight's moments from those of the other `optim.state`, a chunk at a time.

        Each of the `saved` ones gives a tensor for a slice of the whole weight's rows. Ours begin at `first_row`.
        """
        moments = list(self.state[name].values())
        num_rows, chunk_rows = len(moments[0]), math.ceil(CHUNK_ELEMENTS / math.prod(moments[0].shape[1:]))
        for first in range(0, num_rows, chunk_rows):
            end = min(first + chunk_rows, num_rows)
            parts = {kind: tensor[first_row + first : first_row + end] for kind, tensor in saved.items()}
            if "exp_avg" in parts:
                converted = list(quantize(parts["exp_avg"], parts["exp_avg_sq"], dither=0.5))
            else:
                converted = dequantize(*(parts[kind] for kind in EIGHT_BIT_KINDS))
            for moment, values in zip(moments, converted, strict=True):
                moment[first:end].copy_(values)

    def _update_chunk(
        self, weight: Tensor, gradient: Tensor, stored: Stored, lr: float, step: Tensor, dither: float
    ) -> None:
        parts = [tensor.to(self._device, non_blocking=True) for tensor in stored.values()]
        exp_avg, exp_avg_sq = parts if "exp_avg" in stored else dequantize(*parts)
        self._apply([(weight, gradient, exp_avg, exp_avg_sq)], lr, step)
        updated = parts if "exp_avg" in stored else quantize(exp_avg, exp_avg_sq, dither)
        for tensor, part in zip(stored.values(), updated, strict=True):
            tensor.copy_(part, non_blocking=True)

    def _apply(self, entries: Sequence[tuple[Tensor, ...]], lr: float, step: Tensor) -> None:
        """Run AdamW on each (weight, gradient, exp_avg, exp_avg_sq). The weights are all matrices, or none is."""
        entries = [entry for entry in entries if entry[0].numel()]
        if not entries:
            return
        weights, gradients, exp_avgs, exp_avg_sqs = map(list, zip(*entries, strict=True))
        fused_adamw_(
            weights,
            gradients,
            exp_avgs,
            exp_avg_sqs,
            [],
            [step] * len(weights),
            lr=lr,
            beta1=self._config.betas[0],
            beta2=self._config.betas[1],
            weight_decay=self._config.weight_decay if weights[0].ndim > 1 else 0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


def quantize(exp_avg: Tensor, exp_avg_sq: Tensor, dither: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each moment [rows, columns] as 8-bit codes and each row's largest magnitude (after Dettmers et al., 2022).

    Ranks divide a weight by rows, so the result does not depend on their number. The codes are the square
    root of `exp_avg` and the eighth root of `exp_avg_sq`, which gives small values finer steps.
    """
    avg_scales, sq_scales = (x.abs().amax(dim=1, keepdim=True).clamp_(min=1e-30) for x in (exp_avg, exp_avg_sq))
    avg_codes = _root((exp_avg / avg_scales).abs_(), 2, 127, dither).copysign_(exp_avg).to(torch.int8)
    # The update divides by it. Any lower, and `exp_avg`'s smallest step would be a huge one for the weight.
    sq_codes = _root(exp_avg_sq / sq_scales, 8, 255, dither).clamp_(min=16)
    return avg_codes, avg_scales, sq_codes.to(torch.uint8), sq_scales


def _root(x: Tensor, power: int, max_code: int, dither: float) -> Tensor:
    """Return a whole number c up to `max_code` with (c / max_code)^power near x, which is overwritten.

    As `dither` varies from 0 to 1, c rounds up just so often that it is right on average. Rounding to the
    nearest would lose every change of less than half a step, and `exp_avg_sq` changes by a thousandth at a time.
    """
    below = x.mul_(float(max_code**power)).pow(1 / power).floor_().clamp_(max=max_code - 1)
    threshold = (below + 1).pow_(power).lerp_(below.pow(power), dither)
    return below.add_(x >= threshold)


def dequantize(avg_codes: Tensor, avg_scales: Tensor, sq_codes: Tensor, sq_scales: Tensor) -> list[Tensor]:
    exp_avg = (avg_codes / 127).square_().copysign_(avg_codes).mul_(avg_scales)
    return [exp_avg, (sq_codes / 255).pow_(8).mul_(sq_scales)]
