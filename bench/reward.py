"""The benchmarks' rewards. They have a file of their own so that reward workers need not import torch."""

import time


def parity_reward(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """1 for an even number of characters: free to compute, and it varies within every group."""
    return [float(len(completion[-1]["content"]) % 2 == 0) for completion in completions]


def slow_parity(completion: str) -> float:
    """The same, at 50 ms for each completion."""
    time.sleep(0.05)
    return float(len(completion) % 2 == 0)


def right_sum(completion: str, answer: str) -> float:
    """For `arithmetic.py`: 1 if the working ends with the right total."""
    return float(completion.endswith(f"#{answer}"))


def reply(completion: str, words: int) -> str:
    return " ".join(["w9"] * int(words))
