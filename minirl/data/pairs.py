"""Rows with a chosen and a rejected answer, as a reward model reads them and as DPO does.

A pair that is too long is dropped and never cut, since a cut could remove what tells its sides apart.
"""

import itertools

import numpy as np

from minirl.data.cells import MessageText, texts_in
from minirl.data.dataset import PreparedRow
from minirl.data.examples import Conversations, Example, Examples, end_of_targets
from minirl.data.rows import (
    PROMPT_COLUMNS,
    SIDES,
    Messages,
    Row,
    followed_by,
    messages_in,
    prompt_as_written,
    prompt_in,
    whole_characters,
    with_parts,
    with_settings,
    with_system,
)
from minirl.data.turns import Span
from minirl.data.unseen import refuse_lost_parts, unseen_columns
from minirl.episode import shared_length
from minirl.utils.errors import UserError
from minirl.utils.text import as_text

_SAME_SIDES = "dropped {} whose chosen and rejected are the same tokens"
_PLAIN = "read {} with no prompt as plain text, without the chat template"


class Pairs(Examples):
    """The examples of a reward model, which scores each side at its end."""

    def prepare(self, rows: list[Row]) -> list[PreparedRow[Example]]:
        texts = [self.tokenizer.head(self._text(row, side), self.limit) for row in rows for side in SIDES]
        encoded = self.tokenizer.encode(texts)
        return list(map(self._example, rows, encoded[::2], encoded[1::2]))

    def unseen_columns(self, row: Row) -> list[str]:
        return _unseen_columns(row)

    def _text(self, row: Row, side: str) -> str:
        if _is_plain(row):
            return whole_characters(row, row.text(side))
        messages = followed_by(*_side(row, side))
        self.tokenizer.refuse_if_formatted(row, messages)
        messages = with_settings(row, messages, self.config)
        refuse_lost_parts(row, messages[:-1])
        return self.tokenizer.render_row(row, messages, finished=True)

    def _example(self, row: Row, *sides: list[int]) -> PreparedRow[Example]:
        is_plain = _is_plain(row)
        texts = map(self.tokenizer.as_document, sides) if is_plain else sides
        chosen, rejected = map(self.tokenizer.up_to_scored_token, texts)
        if max(len(chosen), len(rejected)) > self.limit:
            return self._dropped_as_too_long()
        if chosen == rejected:
            return PreparedRow(None, _SAME_SIDES)
        sequences = [np.array(ids, np.int32) for ids in (chosen, rejected)]
        return PreparedRow(Example(row, sequences), _PLAIN if is_plain else "")


class AnswerPairs(Conversations):
    """The examples of DPO. Their targets are the tokens that SFT would learn in each side's answer."""

    def prepare(self, rows: list[Row]) -> list[PreparedRow[Example]]:
        return list(map(self._pair, rows))

    def unseen_columns(self, row: Row) -> list[str]:
        return _unseen_columns(row)

    def _pair(self, row: Row) -> PreparedRow[Example]:
        is_plain = _is_plain(row)
        texts, spans = zip(*self._texts_and_turns(row, is_plain), strict=True)
        if any(self.tokenizer.head(text, self.limit) != text for text in texts):
            return self._dropped_as_too_long()
        encodings = self.tokenizer.encode_with_offsets(list(texts))
        ids, targets, end_ids = zip(*map(self._with_targets, texts, spans, encodings), strict=True)
        if np.array_equal(*ids):
            return PreparedRow(None, _SAME_SIDES)
        for mask in targets:  # nothing predicts the first token, and what two plain texts share is their prompt
            mask[: max(shared_length(ids) if is_plain else 0, 1)] = False
        ends = list(map(end_of_targets, targets))
        if max(ends) > self.limit:
            return self._dropped_as_too_long()
        if not all(ends):
            return PreparedRow(None, "dropped {} with a side that has nothing of the assistant's to learn")
        sequences = [side[:end].astype(np.int32) for side, end in zip(ids, ends, strict=True)]
        masks = np.concatenate([mask[:end] for mask, end in zip(targets, ends, strict=True)])
        return PreparedRow(Example(row, sequences, masks, frozenset().union(*end_ids)), _PLAIN if is_plain else "")

    def _texts_and_turns(self, row: Row, is_plain: bool) -> list[tuple[str, list[Span] | None]]:
        if is_plain:
            return [(whole_characters(row, row.text(side)), None) for side in SIDES]
        sides = [_side(row, side) for side in SIDES]
        if not any(prompt for prompt, _ in sides):  # the prompt is the messages with which both sides begin
            chosen, rejected = (messages for _, messages in sides)
            alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(chosen, rejected, strict=False))
            count = min(len(list(alike)), len(chosen) - 1, len(rejected) - 1)
            while count and chosen[count - 1]["role"] == "assistant":  # or it would be read as a prefill
                count -= 1
            sides = [(messages[:count], messages[count:]) for _, messages in sides]
        return [self._rendered(row, prompt, answer) for prompt, answer in sides]


def _side(row: Row, side: str) -> tuple[Messages, Messages]:
    """Return the row's prompt and the side's answer. A side with questions of its own is one whole conversation."""
    if not (messages := messages_in(row, side, "assistant")):
        raise row.error(f'"{side}" is empty.')
    if messages[0]["role"] == "assistant":
        return prompt_in(row), messages
    if not any(message["role"] == "assistant" for message in messages):
        raise row.error(f'"{side}" has no message from the assistant.')
    if not (column := row.first_of(PROMPT_COLUMNS)):
        return [], with_parts(row, side, messages)
    if [message["content"] for message in prompt_in(row)] in MessageText(messages[:-1]):
        return [], messages
    return [], with_parts(row, column, _lead_in(row, column, messages) + messages)


def _lead_in(row: Row, column: str, side: Messages) -> Messages:
    """Return the messages of the prompt that come before a side, which may repeat the last of them."""
    prompt, text = prompt_as_written(row, column), MessageText(side[:-1])
    last_question = max((number for number, message in enumerate(prompt) if message["role"] == "user"), default=0)
    lacking = [number for number, message in enumerate(prompt[: last_question + 1]) if message["content"] not in text]
    if not lacking:
        return []
    later_questions = (number for number in range(lacking[-1] + 1, len(prompt)) if prompt[number]["role"] == "user")
    lead_in = prompt[: next(later_questions, len(prompt))]
    if lead_in[-1]["role"] == "user" or side[0]["role"] == "system":
        raise row.error(
            f'the sides open a conversation of their own, which lacks the text in "{column}". '
            f"Write it into both, or give --data.columns {column}= if it is not for the model."
        )
    return lead_in


def _is_plain(row: Row) -> bool:
    """Return whether a pair is two texts with no prompt. Refuse it if another column has text that could be one."""
    if row.first_of(PROMPT_COLUMNS):
        return False
    for side in SIDES:
        if messages_in(row, side, "assistant") != [{"role": "assistant", "content": as_text(row.get(side))}]:
            return False
    if "prompt" in row.hidden:
        return True
    values = {name: row.structure(name) for name in unseen_columns(row, [], SIDES) if name.lower() not in row.hidden}
    if names := [f'"{name}"' for name, x in values.items() if not isinstance(x, int | float) and texts_in(x)]:
        problem = (
            f"a prompt needs one of the columns {', '.join(PROMPT_COLUMNS)}, and {' or '.join(names)} may hold one"
        )
        plain = "If chosen and rejected are whole texts, give --data.columns prompt= to say that there is none."
        raise UserError(f"{row.lacks(problem, 'prompt')} {plain}")
    return True


def _unseen_columns(row: Row) -> list[str]:
    if _is_plain(row):
        return unseen_columns(row, [], SIDES)
    messages = with_system(row, followed_by(*_side(row, "chosen")))
    return unseen_columns(row, messages, [row.first_of(PROMPT_COLUMNS), *SIDES])
