"""The benchmarks' reward, in TRL's form. It has a file of its own so that reward workers need not import torch."""


def parity_reward(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """1 for an even number of characters: free to compute, and it varies within every group."""
    return [float(len(completion[-1]["content"]) % 2 == 0) for completion in completions]
