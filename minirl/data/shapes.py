"""The shapes that rows come in, and the conversation or the answer that each holds."""

from typing import Any

from minirl.data.messages import messages_in
from minirl.data.rows import Row
from minirl.data.tokenizer import Messages

_CONVERSATIONS = ("messages", "conversations")
_QUESTIONS = ("question", "problem")
PROMPT_COLUMNS = ("prompt", *_CONVERSATIONS, *_QUESTIONS, "instruction")
_ANSWERS = ("answer", "reward_model.ground_truth", "ground_truth", "solution", "output")
_COMPLETIONS = ("completion", "response", "output", "solution", "answer")  # a worked solution teaches more


def prompt_in(row: Row) -> Messages:
    if not (column := _first(row, PROMPT_COLUMNS)):
        raise row.lacks(f"a prompt needs one of the columns {', '.join(PROMPT_COLUMNS)}", "prompt")
    messages = _from_alpaca(row) if column == "instruction" else _listed(row, column)
    while column in _CONVERSATIONS and messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]  # that is the answer
    if not any((message["content"] or "").strip() for message in messages):
        raise row.error(f'"{column}" is empty.')
    return messages


def prompt_as_given(row: Row) -> Messages | str | None:
    """For reward functions: text if the row has it as text."""
    if not (column := _first(row, PROMPT_COLUMNS)):
        return None
    messages = prompt_in(row)
    is_text = column not in _CONVERSATIONS and len(messages) == 1 and not isinstance(row.get(column), list)
    return messages[0]["content"] if is_text else messages


def answer_in(row: Row) -> Any:
    """What a completion is held against. None if the row has nothing."""
    for answer in map(row.get, _ANSWERS):
        if answer not in (None, ""):
            return answer
    messages = _listed(row, column) if (column := _first(row, _CONVERSATIONS)) else []
    return (messages[-1]["content"] or None) if messages and messages[-1]["role"] == "assistant" else None


def conversation_in(row: Row) -> Messages | str:
    """What an SFT row holds: messages, or plain text."""
    if column := _first(row, _CONVERSATIONS):
        return _listed(row, column)
    if _first(row, PROMPT_COLUMNS) and (column := _first(row, _COMPLETIONS)):
        return prompt_in(row) + messages_in(row, column, "assistant")
    if row.has("text"):
        return row.text("text")
    raise row.lacks(
        f"sft needs messages, conversations or text, or else a prompt with one of {', '.join(_COMPLETIONS)}",
        "completion" if _first(row, PROMPT_COLUMNS) else "prompt",
    )


def _first(row: Row, columns: tuple[str, ...]) -> str | None:
    return next(filter(row.has, columns), None)


def _listed(row: Row, column: str) -> Messages:
    return messages_in(row, column, None if column in _CONVERSATIONS else "user")


def _from_alpaca(row: Row) -> Messages:
    history = row.structure("history") or []
    if not isinstance(history, list) or any(
        not isinstance(pair, list) or list(map(type, pair)) != [str, str] for pair in history
    ):
        raise row.error('"history" must be a list of pairs of text: a question and its answer.')
    question = "\n\n".join(filter(None, [row.text("instruction"), row.text("input")]))
    contents = [*(content for pair in history for content in pair), question]
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(contents)]
