"""Times the phases of a step. A GPU runs behind the host, so each reading waits for it."""

import time

import torch


class Clock:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._laps: dict[str, float] = {}
        self._started = self._last = self._now()

    def lap(self, phase: str) -> None:
        now = self._now()
        self._laps[f"{phase}_seconds"], self._last = now - self._last, now

    def metrics(self) -> dict[str, float]:
        return {"seconds": self._now() - self._started, **self._laps}

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()
