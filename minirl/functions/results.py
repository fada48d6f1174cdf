"""What a reward function or an environment returns, checked and made plain before it leaves its worker."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from minirl.base.errors import UserError
from minirl.base.text import as_text


@dataclass(frozen=True)
class Failure:
    """A call gave nothing usable."""

    reason: str


@dataclass(frozen=True)
class Score:
    value: float | None
    """None if the function does not apply."""
    metrics: dict[str, float] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    messages: list[dict[str, Any]]
    """None at all end the episode."""
    reward: float = 0.0
    state: Any = None


class Log:
    """What TRL's `log_metric` and `log_extra` are told in one call."""

    def __init__(self) -> None:
        self._metrics, self._extras = dict[str, list[float]](), dict[str, list[Any]]()

    def log_metric(self, name: str, value: float) -> None:
        self._metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: list[Any]) -> None:
        self._extras.setdefault(str(column), []).extend(values.tolist() if hasattr(values, "tolist") else values)

    def scores(self, results: list[Any]) -> list[Score | Failure]:
        """A dict, as verl's functions give, has the score under "score", and other things to log."""
        scores: list[Score | Failure] = []
        for number, result in enumerate(results):
            fields = dict(result) if isinstance(result, dict) else {"score": result}
            if (value := fields.pop("score", ...)) is not None and not _is_finite(value):
                scores.append(
                    Failure(f'It returned {result!r:.60}, which is not a finite number, alone or as "score".')
                )
                continue
            metrics = {name: sum(values) / len(values) for name, values in self._metrics.items()} | fields
            extras = fields | {name: values[number] for name, values in self._extras.items() if number < len(values)}
            scores.append(
                Score(
                    None if value is None else float(value),
                    {str(name): float(each) for name, each in metrics.items() if _is_finite(each)},
                    json.loads(json.dumps(extras, default=str, skipkeys=True)) if extras else {},
                )
            )
        return scores


def as_list(spec: str, result: Any, count: int) -> list[Any]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(values, list | tuple) and len(values) == count:
        return list(values)
    given = f"a list of length {len(values)}" if isinstance(values, list | tuple) else f"{values!r:.60}"
    raise UserError(
        f"The reward function {spec} was given {count} completions and returned {given}. It must return "
        "a list with a score for each. To score one at a time, name a parameter `completion`."
    )


def as_reply(result: Any, most_characters: int) -> Reply | Failure:
    fields = result if isinstance(result, dict) else {"messages": result}
    messages, reward = as_text(fields.get("messages")), fields.get("reward")
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages or []
    if not (fields.keys() <= {"messages", "reward", "state"} and _are_observations(messages)) or _is_finite(result):
        return Failure(
            f"It returned {result!r:.100}. An environment returns text, a list of messages that are not the "
            'assistant\'s, None for the end, or a dict with those as "messages", and maybe "reward" and "state".'
        )
    if reward is not None and not _is_finite(reward):
        return Failure(f"Its reward is {reward!r:.60}, which is not a finite number.")
    messages = [message | {"content": _cut(message["content"], most_characters)} for message in messages]
    try:  # a checkpoint may have to hold them
        messages, state = json.loads(json.dumps([messages, fields.get("state")]))
    except (TypeError, ValueError) as error:
        return Failure(f"Its messages and its state have to be plain JSON: {error}.")
    return Reply(messages, float(reward or 0), state)


def _are_observations(messages: Any) -> bool:
    return isinstance(messages, list) and all(
        isinstance(message, dict)
        and isinstance(message.get("content"), str)
        and isinstance(message.get("role"), str)
        and message["role"] != "assistant"
        for message in messages
    )


def _cut(text: str, most: int) -> str:
    kept = text[:most].encode(errors="replace").decode()  # half of a character cannot be tokenised
    return kept if len(text) <= most else f"{kept}\n[{len(text) - most} more characters were cut]"


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except Exception:  # whatever else it is, it is not a number
        return False
