"""Time a decode step of Qwen2.5-7B's shape with 16-bit and with 8-bit weights, and print a JSON line for each batch.

    python bench/int8_decode.py

Weights are random, and each sequence has about 600 keys. It exits with 1 if 8 bits gain less than `LEAST_GAIN` asks.
"""

import json
import sys

import picking
import torch

ARCHITECTURE = "Qwen2.5-7B"
LEAST_GAIN = {16: 1.4, 64: 1.1}  # by batch size


def main() -> None:
    times: dict[int, dict[str, float]] = {batch: {} for batch in LEAST_GAIN}
    for weights in ("exact", "int8"):
        runner = picking.make_runner(ARCHITECTURE, max(LEAST_GAIN), {"weights": weights})
        for batch in LEAST_GAIN:
            times[batch][weights] = picking.milliseconds(runner, batch)
    gains = {batch: own["exact"] / own["int8"] for batch, own in times.items()}
    device = torch.cuda.get_device_name() if picking.DEVICE == "cuda" else "cpu"
    for batch, gain in gains.items():
        print(json.dumps({"device": device, "batch": batch, "milliseconds": times[batch], "gain": round(gain, 3)}))
    if missed := [batch for batch, gain in gains.items() if gain < LEAST_GAIN[batch]]:
        sys.exit(f"8 bits gain too little at the batch sizes {missed}.")


if __name__ == "__main__":
    main()
