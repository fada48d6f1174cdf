"""Rewards for `questions.jsonl`, which asks for an answer in JSON."""

import json


def valid_json(completion: str) -> float:
    return float(_read(completion) is not None)


def right_answer(completion: str, answer: int) -> float:
    return float((_read(completion) or {}).get("answer") == answer)


def _read(completion: str) -> dict | None:
    try:
        value = json.loads(completion)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
