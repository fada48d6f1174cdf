"""Rows become the examples that SFT and reward models learn from, and each step draws its own.

An epoch is the examples end to end, in an order of its own, cut into steps of equal tokens. An example
belongs to the step in which it starts, so none is padded, divided or left over.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from minirl.config import DataConfig
from minirl.data.episode import Episode, to_score
from minirl.data.messages import ROLES, conversation_in, messages_in, prompt_in, render, whole_characters, with_system
from minirl.data.rows import Row, shuffled
from minirl.data.tokenizer import CHARACTERS_PER_TOKEN, Tokenizer
from minirl.data.turns import Span, assistant_spans, mark_turns, render_to_learn

_SIDES = ("chosen", "rejected")
_LIKE_PROMPTS = ("question", "problem", "instruction", "input", "messages", "conversations", "system")


@dataclass(frozen=True)
class Example:
    row: Row
    sequences: list[np.ndarray]
    """One for SFT. For a reward model, the chosen one and the rejected one."""
    targets: np.ndarray | None = None
    """For SFT, whether each token is trained on."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def highest_id(self) -> int:
        return max(int(ids.max()) for ids in self.sequences)

    def episodes(self, group: int) -> list[Episode]:
        sequences = [ids.tolist() for ids in self.sequences]
        if self.targets is None:
            return to_score(group, sequences)
        return [Episode(group, 0, sequences[0][:1], sequences[0][1:], sampled=self.targets[1:].tolist())]


def as_episodes(examples: Sequence[Example]) -> list[Episode]:
    return [episode for group, example in enumerate(examples) for episode in example.episodes(group)]


@dataclass
class Examples:
    tokens_per_step: int
    kept: list[Example] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """On rows that were dropped or cut."""
    end_ids: set[int] = field(default_factory=set)
    """Tokens that the model learns to end its turn with."""

    @property
    def longest(self) -> int:
        return max((len(ids) for example in self.kept for ids in example.sequences), default=0)

    def hash(self) -> int:
        return functools.reduce(lambda crc, example: zlib.crc32(ascii(example.row.columns).encode(), crc), self.kept, 0)

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        return np.array([example.tokens for example in self.kept])

    @property
    def steps_per_epoch(self) -> int:
        """No step is shorter than the largest example, or one could be empty."""
        total = int(self._sizes.sum())
        return max(1, min(round(total / self.tokens_per_step), total // int(self._sizes.max())))

    @property
    def most_step_tokens(self) -> int:
        return min(total := int(self._sizes.sum()), math.ceil(total / self.steps_per_epoch) + int(self._sizes.max()))

    def for_step(self, step: int, seed: int) -> list[Example]:
        steps = self.steps_per_epoch
        epoch, part = divmod(step - 1, steps)
        order = shuffled(len(self.kept), seed, epoch)
        starts = np.concatenate([[0], self._sizes[order].cumsum()])
        first, last = starts.searchsorted([math.ceil(int(starts[-1]) * n / steps) for n in (part, part + 1)])
        return [self.kept[number] for number in order[first:last]]

    def note(self, verb: str, rows: list[Row], reason: str) -> None:
        if rows:
            self.notes.append(f"{verb} {len(rows)} {reason}, first at {rows[0].place}")


def load_conversations(rows: list[Row], tokenizer: Tokenizer, config: DataConfig) -> Examples:
    """For SFT. The targets are the assistant's turns, or all of a plain text."""
    limit, examples, dropped, cut = config.max_tokens, Examples(config.tokens_per_step), [], []
    rendered = [_text_and_turns(row, tokenizer) for row in rows]
    encodings = tokenizer.encode_with_places([text[: limit * CHARACTERS_PER_TOKEN] for text, _ in rendered])
    for row, (text, spans), encoding in zip(rows, rendered, encodings, strict=True):
        if spans is None:
            ids = np.array(tokenizer.as_document(encoding.ids.tolist()), np.int32)
            targets = np.full(len(ids), bool(text.strip()))
        else:
            ids, (targets, closers) = encoding.ids, mark_turns(text, encoding, spans, tokenizer)
            examples.end_ids |= closers
            if spans and not closers:  # with a template that closes no turn, the model would never learn to stop
                ids, targets = (
                    np.append(ids[: _end(targets)], tokenizer.end_ids[0]),
                    np.append(targets[: _end(targets)], True),
                )
        if (end := _end(targets[:limit])) < 2:  # nothing predicts the first token
            dropped.append(row)
            continue
        if end < _end(targets):
            cut.append(row)
        examples.kept.append(Example(row, [ids[:end].copy()], targets[:end].copy()))
    examples.note("cut", cut, f"at data.max_tokens = {limit}")
    examples.note("dropped", dropped, f"with nothing of the assistant's within data.max_tokens = {limit}")
    return examples


def _end(targets: np.ndarray) -> int:
    """Tokens after the last target teach nothing."""
    return int(np.flatnonzero(targets).max(initial=-1)) + 1


def _text_and_turns(row: Row, tokenizer: Tokenizer) -> tuple[str, list[Span] | None]:
    messages = conversation_in(row)
    if isinstance(messages, str):
        return whole_characters(row, messages), None
    for message in messages:
        if message["role"] not in ROLES:  # it may be the assistant under another name, and would not be learned
            raise row.error(f"the role {message['role']!r} is not known. Use {', '.join(ROLES)}.")
    while messages and messages[-1]["role"] != "assistant":  # or the last answer would be rendered as history
        messages = messages[:-1]
    text = render_to_learn(row, messages, tokenizer) if messages else ""
    return text, assistant_spans(row, messages, text, tokenizer)


def load_pairs(rows: list[Row], tokenizer: Tokenizer, config: DataConfig) -> Examples:
    """For a reward model. A sequence is scored at its end, so a long one is dropped and never cut."""
    limit, examples, long, same = config.max_tokens, Examples(config.tokens_per_step), [], []
    rendered = [_candidate(row, column, tokenizer) for row in rows for column in _SIDES]
    encoded = tokenizer.encode([text[: (limit + 1) * CHARACTERS_PER_TOKEN] for text, _ in rendered])
    sequences = [
        tokenizer.up_to_scored_token(tokenizer.as_document(ids) if plain else ids)
        for ids, (_, plain) in zip(encoded, rendered, strict=True)
    ]
    for row, chosen, rejected in zip(rows, sequences[::2], sequences[1::2], strict=True):
        if max(len(chosen), len(rejected)) > limit:
            long.append(row)
        elif chosen == rejected:
            same.append(row)
        else:
            examples.kept.append(Example(row, [np.array(ids, np.int32) for ids in (chosen, rejected)]))
    plain = [row for row, (_, is_plain) in zip(rows, rendered[::2], strict=True) if is_plain]
    examples.note("read", plain, "with no prompt as plain text, without the chat template")
    examples.note("dropped", long, f"longer than data.max_tokens = {limit}")
    examples.note("dropped", same, "whose chosen and rejected are the same tokens")
    return examples


def _candidate(row: Row, column: str, tokenizer: Tokenizer) -> tuple[str, bool]:
    """Its text, and whether that is plain: text with no prompt does not go through the template."""
    messages = messages_in(row, column, "assistant")
    if not row.has("prompt") and all(isinstance(row.columns.get(side), str) for side in _SIDES):
        if other := next(filter(row.has, _LIKE_PROMPTS), None):
            raise row.error(
                f'the row has "{other}", but no "prompt", so its question would be lost. Give it as "prompt".'
            )
        return whole_characters(row, row.text(column)), True
    if not messages:
        raise row.error(f'"{column}" is empty.')
    if messages[0]["role"] == "assistant":  # or else it repeats the prompt, as in many data sets
        messages = prompt_in(row) + messages
    if not any(message["role"] == "assistant" for message in messages):
        raise row.error(f'"{column}" has no message from the assistant.')
    return render(row, with_system(row, messages), tokenizer, finished=True), False
