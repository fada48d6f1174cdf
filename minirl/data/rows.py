"""A row of data, and the formats in which it may hold a prompt, an answer or a conversation.

Every format becomes a list of messages with a `role` and a `content`. A row remembers where it came from, so that
whatever is wrong with it is told with its file and line.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minirl.config import DataConfig
from minirl.data.cells import MessageText, as_lines
from minirl.data.messages import as_function, as_message, why_not_a_message
from minirl.utils.errors import UserError
from minirl.utils.limits import TOO_DEEP
from minirl.utils.text import as_text, from_json, is_too_deep_json

Tools = list[dict[str, Any]]  # as JSON schemas
Messages = list[dict[str, Any]]

_CONVERSATIONS = ("messages", "conversations")
QUESTIONS = ("question", "problem", "instruction")  # these are bare, and the other prompt columns are complete
PROMPT_COLUMNS = ("prompt", *_CONVERSATIONS, *QUESTIONS)
SYSTEMS = ("system", "system_prompt")
_INPUTS = ("input", "context")
_PASSAGES = ("inputs", "contexts", "passage", "passages", "document", "documents", "article")
PROMPT_PARTS = ("history", *_INPUTS, *_PASSAGES, "choices", "options")  # their text has to reach the prompt
_TOOLS = ("tools", "functions")
_ANSWERS = ("reward_model.ground_truth", "ground_truth", "solution", "output")  # for a row with no "answer"
_COMPLETIONS = ("completion", "response", "output", "solution", "answer")  # a worked solution teaches more
SIDES = ("chosen", "rejected")
KNOWN_COLUMNS = (*PROMPT_COLUMNS, *SYSTEMS, "history", *_INPUTS, *_TOOLS, *_ANSWERS, *_COMPLETIONS, *SIDES, "text")
ROLES = ("system", "user", "assistant", "tool")
_SCHEMA_FIELD = re.compile(r"""["'](parameters|description)\\?["']\s*:""")
_SPELLED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


@dataclass(frozen=True)
class Row:
    columns: dict[str, Any]
    place: str
    """Its file and line, or its table and row number."""
    source: int = 0
    """Which entry of `data.train` or `data.eval` it is from."""
    number: int = 0
    """Its position among that source's rows, from 0. Empty rows do not count."""
    named: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each name that `data.columns` has given it, in lower case, the columns that this was made of."""
    hidden: frozenset[str] = frozenset()
    """The columns that `data.columns` keeps from the model, in lower case. The user's functions still get them."""

    def get(self, name: str) -> Any:
        """Return a column, in any letter case, or None. A name with dots reaches a field within a column."""
        found = [name] if name in self.columns else self._spellings.get(name.lower(), [])
        if len(found) > 1:
            raise self.error(f'both "{found[0]}" and "{found[1]}" could be "{name}". Choose with data.columns.')
        if found:
            value = self.columns[found[0]]
            return None if isinstance(value, float) and math.isnan(value) else value  # pandas' empty cell
        outer, dot, inner = name.partition(".")
        fields = self.structure(outer) if dot else None
        return Row(fields, self.place).get(inner) if isinstance(fields, dict) else None

    @functools.cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self.columns:
            spellings.setdefault(name.lower(), []).append(name)
        return spellings

    def has(self, name: str) -> bool:
        """Return whether a column has a value. Tables fill one that a row lacks with null."""
        return self.get(name) is not None

    def is_filled(self, name: str) -> bool:
        """Return whether a column has a value other than an empty text or list."""
        value = self.get(name)
        return bool(value) if isinstance(value, str | list | dict) else value is not None

    def first_of(self, names: Iterable[str]) -> str | None:
        """Return the first of these columns that has a value and is not hidden. One that the user named goes first."""
        found = [name for name in names if name not in self.hidden and self.has(name)]
        return min(found, key=lambda name: name not in self.named, default=None)

    def offers(self, name: str) -> bool:
        """Return whether a column holds something for the model, and the user has not given it another purpose."""
        if name in self.hidden or not self.is_filled(name):
            return False
        return name in self.named or name not in self.sources_of(KNOWN_COLUMNS)

    def sources_of(self, names: Iterable[str]) -> set[str]:
        """Return the columns, in lower case, of which `data.columns` has made any of these names."""
        columns = {column.lower() for name in names for column in self.named.get(name, ())}
        return columns | {column.partition(".")[0] for column in columns}

    def text(self, name: str) -> str:
        """Return a column as text, which is empty if the row lacks it."""
        value = as_text(self.get(name)) if self.has(name) else ""
        if not isinstance(value, str):
            raise self.error(f'"{name}" is {value!r:.60}, but must be text. {_how_to_hide(name)}')
        return value

    def structure(self, name: str) -> Any:
        """Return a column of lists or objects, which a table may hold as JSON."""
        return from_json(self.get(name))

    def lacks(self, problem: str, name: str) -> UserError:
        """Return the error for a missing column, with the way to give another column its `name`."""
        found = ", ".join(filter(self.has, self.columns)) or "(none)"
        remedy = f"To use another column, give --data.columns {name}=COLUMN."
        return self.error(f"{problem}. This row has: {found}. {remedy}")

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.place}: {problem}")


def _how_to_hide(column: str) -> str:
    return f"If it is not for the model, give --data.columns {column}= to hide it."


def prompt_in(row: Row, column: str | None = None) -> Messages:
    """Return the messages that the policy has to answer. They are in the row's first prompt column, or in this one."""
    if not (column := column or row.first_of(PROMPT_COLUMNS)):
        raise row.lacks(f"a prompt needs one of the columns {', '.join(PROMPT_COLUMNS)}", "prompt")
    messages = with_parts(row, column, prompt_as_written(row, column))
    while column in _CONVERSATIONS and messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]  # that is the answer
    if not any((message["content"] or "").strip() for message in messages):
        raise row.error(f'"{column}" is empty.')
    if messages[-1]["role"] == "assistant" and messages[-1].get("tool_calls"):
        raise row.error(f'"{column}" ends with a tool call, which cannot be continued. Add its result, or remove it.')
    return messages


def prompt_as_given(row: Row) -> Messages | str | None:
    """Return the prompt as reward functions get it, which is as text if the row has it as text."""
    if not (column := row.first_of(PROMPT_COLUMNS)):
        return None
    messages = prompt_in(row)
    is_text = column not in _CONVERSATIONS and len(messages) == 1 and not isinstance(row.get(column), list)
    return messages[0]["content"] if is_text else messages


def answer_in(row: Row) -> Any:
    """Return the answer that rewards compare a completion with, or None if the row has none."""
    for name in ("answer", *sorted(_ANSWERS, key=lambda name: name not in row.named)):
        if (answer := row.get(name)) not in (None, ""):
            return answer
    messages = prompt_as_written(row, column) if (column := row.first_of(_CONVERSATIONS)) else []
    if messages and messages[-1]["role"] == "assistant":
        return messages[-1]["content"] or None
    return None


class Conversation(NamedTuple):
    """What an SFT row holds."""

    prompt: Messages
    completion: Messages
    """The messages whose answers are learned."""
    columns: list[str]
    """The columns that the prompt and the completion are from."""


def conversation_in(row: Row) -> Conversation | str:
    """Return what an SFT row holds, which may be plain text. With an empty completion it has no messages."""
    column, answer = row.first_of((*_CONVERSATIONS, *PROMPT_COLUMNS)), _completion_column(row)
    is_named = column in row.named or answer in row.named
    if row.first_of(["text"]) and "text" in row.named and not is_named:
        return row.text("text")
    if column and column in _CONVERSATIONS:
        messages = prompt_as_written(row, column)
        is_answered = not messages or messages[-1]["role"] == "assistant"
        if not answer or (is_answered and answer not in row.named):
            return Conversation([], with_parts(row, column, messages), [column])
    if column and answer:
        prompt, completion = prompt_in(row, column), messages_in(row, answer, "assistant")
        if len(prompt) > 1 and _is_text(row, column):  # the answers in `history` are learned, as in LLaMA-Factory
            return Conversation([], prompt + completion, [column, answer])
        return Conversation(prompt, completion, [column, answer])
    if row.first_of(["text"]) and not is_named:
        return row.text("text")
    if column and any(name.lower() in _COMPLETIONS and name.lower() not in row.hidden for name in row.columns):
        return Conversation([], [], [column])
    forms = "" if is_named else "messages, conversations or text, or else "
    raise row.lacks(
        f"sft needs {forms}a prompt with one of {', '.join(_COMPLETIONS)}", "completion" if column else "prompt"
    )


def _completion_column(row: Row) -> str | None:
    """Return the column that answers an SFT row's prompt. In a run's sample, `answer` is only what was hoped for."""
    is_sample = "completion" in row.columns and (row.has("completion_ids") or row.has("finish"))
    names = [name for name in _COMPLETIONS if not is_sample or name == "completion" or name in row.named]
    return row.first_of(filter(row.is_filled, names))


def followed_by(prompt: Messages, messages: Messages) -> Messages:
    """Return a prompt with the messages after it. If it ends with the start of an answer, the first goes on with it."""
    if not prompt or not messages or not prompt[-1]["role"] == messages[0]["role"] == "assistant":
        return prompt + messages
    content = (prompt[-1]["content"] or "") + (messages[0]["content"] or "")
    return [*prompt[:-1], prompt[-1] | messages[0] | {"content": content}, *messages[1:]]


def prompt_as_written(row: Row, column: str) -> Messages:
    """Return the messages in one of the prompt columns, with nothing added or taken off."""
    return messages_in(row, column, None if column in _CONVERSATIONS else "user")


def _is_text(row: Row, column: str) -> bool:
    value = as_text(row.get(column))
    return column in PROMPT_COLUMNS and isinstance(value, str) and not _SPELLED_MESSAGES.match(value)


def has_bare_question(row: Row) -> bool:
    """Return whether the prompt is a bare question. A text that `data.columns` has made the `prompt` may be one too."""
    column = row.first_of(PROMPT_COLUMNS)
    return column in QUESTIONS or (column == "prompt" and column in row.named and _is_text(row, column))


def with_parts(row: Row, column: str, messages: Messages) -> Messages:
    """Return a column's messages with the row's `history` first, and its `input` and `context` after the question.

    A part that the user named is always added. Otherwise only a bare question takes a context, and only a text takes a
    history, unless it has that part's text already. Only an `instruction` takes an input: a problem's may be a test.
    """
    is_alpaca = column == "instruction"
    for name in filter(row.offers, _INPUTS):
        is_text = isinstance(as_text(row.get(name)), str)
        if name == "input":
            is_added = is_text and is_alpaca
        else:
            is_added = is_text and column in QUESTIONS and row.get(name) not in MessageText(messages)
        if is_added or name in row.named:
            messages = _after_question(messages, as_lines(row.get(name)))
    if not row.offers("history"):
        return messages
    history = _history_in(row)
    if is_alpaca or "history" in row.named:
        if history is None:
            form = "a list of messages, or of pairs of text: a question and its answer"
            raise row.error(f'"history" must be {form}. {_how_to_hide("history")}')
    elif not history or not _is_text(row, column) or history in MessageText(messages):
        return messages
    system = messages[:1] if messages and messages[0]["role"] == "system" else []
    return [*system, *history, *messages[len(system) :]]


def _history_in(row: Row) -> Messages | None:
    """Return the messages in `history`, or None if it holds something else."""
    if not isinstance(history := row.structure("history") or [], list):
        return None
    if all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in history):
        roles = "user", "assistant"
        return [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
    messages = list(map(as_message, history))
    return None if any(map(why_not_a_message, messages)) else messages


def _after_question(messages: Messages, text: str) -> Messages:
    """Return the messages with a text at the end of the user's last one, after a blank line."""
    messages = list(messages)
    for number in reversed(range(len(messages))):
        if messages[number]["role"] == "user":
            content = "\n\n".join(filter(None, [messages[number]["content"], text]))
            messages[number] = messages[number] | {"content": content}
            break
    return messages


def messages_in(row: Row, column: str, role: str | None) -> Messages:
    """Return a column's messages, from OpenAI's or ShareGPT's form. Given a `role`, text is one message from it."""
    if (value := as_text(row.get(column))) is None:
        raise row.lacks(f'the row has no "{column}"', column)
    if isinstance(value, str) and column in SIDES and not why_not_a_message(as_message(from_json(value))):
        value = from_json(value)
    elif isinstance(value, str) and _SPELLED_MESSAGES.match(value):  # a cell of a table can hold only text
        if isinstance(value := from_json(value), str):
            raise row.error(f'"{column}" looks like a list of messages, but is not JSON. Write it with json.dumps.')
    elif isinstance(value, str) and role:
        return [{"role": role, "content": value}]
    if role and isinstance(value, dict) and value.keys() & {"role", "from"}:  # LLaMA-Factory's sides of a pair
        value = [value]
    if not isinstance(value, list):
        expected = "text or a list of messages" if role else "a list of messages"
        raise row.error(f'"{column}" is {value!r:.60}, but must be {expected}.')
    messages = list(map(as_message, value))
    for number, message in enumerate(messages, 1):
        if problem := why_not_a_message(message):
            raise row.error(f'message {number} of "{column}" {problem}')
    return messages


def with_function(entry: dict[str, Any], change: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
    """Return a tool or a call with its function changed. The function's fields may be under `function`, or bare."""
    if isinstance(entry.get("function"), dict):
        return entry | {"function": change(entry["function"])}
    return change(entry)


def tools_in(row: Row) -> Tools | None:
    """Return the JSON schemas in `tools`, or in OpenAI's older `functions`."""
    return _schemas_in(row, column) if (column := tools_column(row)) else None


def tools_column(row: Row) -> str | None:
    """Return the column that describes tools. One that holds anything else is left to the user's functions."""
    return row.first_of(name for name in _TOOLS if row.offers(name) and _schemas_in(row, name))


def _schemas_in(row: Row, column: str) -> Tools:
    """Return the schemas in a column. Refuse one that seems to hold schemas, in a form that cannot be read."""
    value = row.structure(column)
    tools = list(map(from_json, value)) if isinstance(value, list) else [value]
    is_usual = column == "tools" and isinstance(value, list)  # there, any object is a tool
    if all(isinstance(tool, dict) and (is_usual or _is_schema(tool)) for tool in tools):
        return list(map(as_function, tools))
    if any(isinstance(tool, str) and is_too_deep_json(tool) for tool in tools):
        raise row.error(f'"{column}" is {TOO_DEEP}. {_how_to_hide(column)}')
    if _SCHEMA_FIELD.search(str(value)):
        remedy = f"Write it as such a list, with json.dumps. {_how_to_hide(column)}"
        raise row.error(f'"{column}" seems to describe tools, but is not a JSON list of their schemas. {remedy}')
    return []


def _is_schema(tool: dict[str, Any]) -> bool:
    is_described = "name" in tool and ("parameters" in tool or "description" in tool)
    return is_described or isinstance(tool.get("function"), dict)


def with_system(row: Row, messages: Messages, default: str = "") -> Messages:
    """Put the row's system message first, or else the `default`, unless the messages have their own."""
    column = row.first_of(filter(row.offers, SYSTEMS))
    text = row.text(column) if column else ""
    if column == "system_prompt" and column not in row.named and text in MessageText(messages):
        text = ""
    for number, message in enumerate(messages):
        if message["role"] == "system":
            if text and (column in row.named or not (message["content"] or "").strip()):
                return [*messages[:number], message | {"content": text}, *messages[number + 1 :]]
            return messages
    return [{"role": "system", "content": text or default}, *messages] if text or default else messages


def with_settings(row: Row, messages: Messages, config: DataConfig) -> Messages:
    """Put a system message first, unless there is one, and `data.instruction` after the last question."""
    messages = with_system(row, messages, config.system)
    return _after_question(messages, config.instruction) if config.instruction else messages


def whole_characters(row: Row, text: str) -> str:
    """Return the text, or refuse a lone surrogate in it, which JSON can spell and no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise row.error(f"the row holds {text[error.start]!r}, which is half of a character.") from None
    return text
