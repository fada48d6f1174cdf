"""A row's conversation, checked and rendered. Whatever is wrong with it is told with the row's place."""

from typing import Any

from minirl.data.rows import Row
from minirl.data.tokenizer import Messages, Tokenizer
from minirl.errors import UserError

ROLES = ("system", "user", "assistant", "tool")
_SPEAKERS = {"human": "user", "gpt": "assistant"}  # ShareGPT's names
_SHAPES = "messages; conversations; instruction and output; prompt and completion; or text"


def messages_in(row: Row, column: str, role: str) -> Messages:
    """A column's list of messages, in ours or ShareGPT's form. Text becomes one message from `role`."""
    if column not in row.columns:
        raise row.error(f'the row has no "{column}". Its columns are: {", ".join(row.columns) or "(none)"}.')
    value = row.columns[column]
    if not isinstance(value, str | list):
        raise row.error(f'"{column}" is {value!r:.60}, but must be text or a list of messages.')
    messages = [{"role": role, "content": value}] if isinstance(value, str) else list(map(_from_sharegpt, value))
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise row.error(f'message {number} of "{column}" needs a "role" and a "content", both text.')
    return messages


def _from_sharegpt(message: Any) -> Any:
    if isinstance(message, dict) and "role" not in message and isinstance(speaker := message.get("from"), str):
        return {"role": _SPEAKERS.get(speaker, speaker), "content": message.get("value")}
    return message


def prompt_in(row: Row) -> Messages:
    messages = messages_in(row, "prompt", "user")
    if not any(message["content"].strip() for message in messages):
        raise row.error('"prompt" is empty.')
    return with_system(row, messages)


def conversation_in(row: Row) -> Messages | str:
    """What an SFT row holds: messages, or plain text."""
    if row.has("messages") or row.has("conversations"):
        column = "messages" if row.has("messages") else "conversations"
        if isinstance(row.columns[column], str):
            raise row.error(f'"{column}" is text, but must be a list of messages.')
        messages = messages_in(row, column, "user")
    elif row.has("instruction") and row.has("output"):
        messages = _from_alpaca(row)
    elif row.has("prompt") and row.has("completion"):
        messages = prompt_in(row) + messages_in(row, "completion", "assistant")
    elif row.has("text"):
        return row.text("text")
    else:
        found = ", ".join(filter(row.has, row.columns)) or "(none)"
        raise row.error(f"sft needs the columns {_SHAPES}. This row has: {found}.")
    return with_system(row, messages)


def _from_alpaca(row: Row) -> Messages:
    history = row.columns.get("history") or []
    if not isinstance(history, list) or any(
        not isinstance(pair, list) or list(map(type, pair)) != [str, str] for pair in history
    ):
        raise row.error('"history" must be a list of pairs of text: a question and its answer.')
    question = "\n\n".join(filter(None, [row.text("instruction"), row.text("input")]))
    return [
        {"role": role, "content": content}
        for pair in [*history, [question, row.text("output")]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def with_system(row: Row, messages: Messages) -> Messages:
    """Puts the row's `system` column first, unless the messages bring their own."""
    if row.text("system") and not any(message["role"] == "system" for message in messages):
        return [{"role": "system", "content": row.text("system")}, *messages]
    return messages


def render(row: Row, messages: Messages, tokenizer: Tokenizer, *, finished: bool = False) -> str:
    """The conversation as the model reads it. Unless it is `finished`, the assistant's turn is opened after it."""
    try:
        text = tokenizer.render(messages, finished=finished)
    except UserError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise row.error(f"the chat template refuses these messages: {error}") from None
    for message in messages:  # many templates pass over a role that they do not know
        if message["role"] not in ROLES and message["content"].strip() not in text:
            raise row.error(f"the chat template leaves out the role {message['role']!r}. Use {', '.join(ROLES)}.")
    return whole_characters(row, text)


def whole_characters(row: Row, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise row.error(f"the row holds {text[error.start]!r}, which is half of a character.") from None
    return text
