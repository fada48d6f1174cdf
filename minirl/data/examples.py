"""The examples that the supervised methods learn from, and each step's share of them.

An epoch is the examples end to end, in an order of its own, cut into steps of equal tokens. An example belongs to
the step in which it starts, so none is padded, divided or left over. Where the tokens of an epoch are not known
beforehand, in a large or a weighted data set, its steps have equal numbers of rows.
"""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from minirl.data.dataset import Dataset, PreparedRow
from minirl.data.rows import (
    ROLES,
    Messages,
    Row,
    conversation_in,
    followed_by,
    whole_characters,
    with_settings,
)
from minirl.data.samples import EPISODE_COLUMNS, episode_in, has_replies
from minirl.data.tokenizer import Encoding
from minirl.data.turns import Span, assistant_spans, mark_turns
from minirl.data.unseen import refuse_lost_parts, unseen_columns
from minirl.episode import Ragged, Sequences, shared_length


@dataclass(frozen=True)
class Example:
    row: Row
    sequences: list[np.ndarray]
    """SFT has one. A pair has the chosen one and the rejected one."""
    targets: np.ndarray | None = None
    """Whether each token of the sequences, end to end, is trained on. A reward model has none."""
    end_ids: frozenset[int] = frozenset()
    """The tokens that close the assistant's turns."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def identity(self) -> object:
        return self.row.columns

    @property
    def targets_by_sequence(self) -> list[np.ndarray]:
        assert self.targets is not None
        return np.split(self.targets, np.cumsum([len(ids) for ids in self.sequences[:-1]], dtype=int))


def as_sequences(examples: Sequence[Example]) -> Sequences:
    """Return a group for each example. A pair's prompt is what its sides share, up to the first target."""
    if all(example.targets is None for example in examples):
        return Sequences.scored_at_end(example.sequences for example in examples)
    groups, prompts, completions, sampled = [], [], [], []
    for group, example in enumerate(examples):
        targets, length = example.targets_by_sequence, 1  # nothing predicts the first token
        if len(targets) > 1:
            length = min([shared_length(example.sequences) + 1, *(int(mask.argmax()) for mask in targets)])
        groups += [group] * len(targets)
        prompts += [ids[:length] for ids in example.sequences]
        completions += [ids[length:] for ids in example.sequences]
        sampled += [mask[length:] for mask in targets]
    return Sequences(groups, Ragged.of(prompts, np.int32), Ragged.of(completions, np.int32), Ragged.of(sampled, bool))


class Examples(Dataset[Example]):
    noun = "examples"
    limit_name = "max_tokens"

    @functools.cached_property
    def steps_per_epoch(self) -> int:
        """The steps in an epoch. None is shorter than the largest example, or one could be empty."""
        steps = round(self._mean_tokens() * len(self) / self.config.tokens_per_step)
        sizes = self._sizes(self.rows.numbers)
        return max(1, min(steps, int(sizes.sum() // sizes.max())))

    @property
    def max_step_tokens(self) -> int:
        if not self._cut_by_tokens:
            return math.ceil(len(self) / self.steps_per_epoch) * self.longest * len(self.sample[0].sequences)
        sizes = self._sizes(self.rows.numbers)
        total = int(sizes.sum())
        return min(total, math.ceil(total / self.steps_per_epoch) + int(sizes.max()))

    def read(self, numbers: Sequence[int]) -> list[Example]:
        """Return the examples that these rows become, without those that are dropped."""
        return list(filter(None, self._items(numbers)))

    def rows_in_step(self, step: int, seed: int) -> list[int]:
        steps = self.steps_per_epoch
        epoch, part = divmod(step - 1, steps)
        order = self._order(seed, epoch)
        starts = np.concatenate([[0], self._sizes(order).cumsum()])
        first, last = starts.searchsorted([math.ceil(int(starts[-1]) * n / steps) for n in (part, part + 1)])
        return order[first:last].tolist()

    @property
    def _cut_by_tokens(self) -> bool:
        return self.is_whole and not self._weights

    def _sizes(self, numbers: np.ndarray) -> np.ndarray:
        """Return how much of a step each row takes: its tokens if those are known, and otherwise 1."""
        return self._tokens[self.rows.numbers.searchsorted(numbers)] if self._cut_by_tokens else np.ones_like(numbers)

    @functools.cached_property
    def _tokens(self) -> np.ndarray:
        return np.array([example.tokens for example in self.sample])

    def _mean_tokens(self) -> float:
        """Return the mean tokens of a row in an epoch, going by each source's sample."""
        sample = self._sample_by_number
        means = []
        for numbers in (self.rows if self.is_whole else self.rows_read).by_source():
            tokens = sum(sample[number].tokens for number in numbers.tolist() if number in sample)
            means.append(tokens / max(len(numbers), 1))
        return statistics.fmean(means, self._weights or list(map(len, self.rows.by_source())))


class Conversations(Examples):
    """The examples of SFT. Their targets are the assistant's turns, or all of a plain text."""

    def prepare(self, rows: list[Row]) -> list[PreparedRow[Example]]:
        texts, spans = zip(*map(self._text_and_turns, rows), strict=True)
        heads = [self.tokenizer.head(text, self.limit) for text in texts]
        prepared = []
        for row, text, turns, head, encoding in zip(
            rows, texts, spans, heads, self.tokenizer.encode_with_offsets(heads), strict=True
        ):
            if has_replies(row):
                prepared.append(self._example(row, *episode_in(row, self.tokenizer, self.config), set()))
            elif turns == []:
                prepared.append(PreparedRow(None, "dropped {} with no answer to learn"))
            else:
                ids, targets, turn_end_ids = self._with_targets(text, turns, encoding)
                prepared.append(self._example(row, ids, targets, turn_end_ids, is_whole=len(head) == len(text)))
        return prepared

    def unseen_columns(self, row: Row) -> list[str]:
        if has_replies(row):
            return unseen_columns(row, [], EPISODE_COLUMNS)
        if isinstance(conversation := conversation_in(row), str):
            return unseen_columns(row, [{"content": conversation}], ["text"])
        messages = with_settings(row, conversation.prompt + conversation.completion, self.config)
        return unseen_columns(row, messages, conversation.columns)

    def _text_and_turns(self, row: Row) -> tuple[str, list[Span] | None]:
        """Return a row's text and the turns to learn, which are None in plain text. An episode's ids need neither."""
        if has_replies(row):
            return "", []
        conversation = conversation_in(row)
        if isinstance(conversation, str):
            return whole_characters(row, conversation), None
        return self._rendered(row, conversation.prompt, conversation.completion)

    def _rendered(self, row: Row, prompt: Messages, completion: Messages) -> tuple[str, list[Span]]:
        """Return a conversation's text, and where the completion's turns lie in it."""
        for message in prompt + completion:
            if message["role"] not in ROLES:  # it may be the assistant under another name, and would not be learned
                raise row.error(f"the role {message['role']!r} is not known. Use {', '.join(ROLES)}.")
        while completion and completion[-1]["role"] != "assistant":  # or the last answer would be rendered as history
            completion.pop()
        if not completion:
            return "", []
        self.tokenizer.refuse_if_formatted(row, prompt + completion)
        messages = with_settings(row, followed_by(prompt, completion), self.config)
        refuse_lost_parts(row, messages[:-1])
        text = self.tokenizer.render_row(row, messages, finished=True, to_learn=True)
        is_prefilled = bool(prompt) and prompt[-1]["role"] == completion[0]["role"] == "assistant"
        prefill = prompt[-1]["content"] if is_prefilled else ""
        return text, assistant_spans(row, messages, text, self.tokenizer, len(messages) - len(completion), prefill)

    def _with_targets(
        self, text: str, spans: list[Span] | None, encoding: Encoding
    ) -> tuple[np.ndarray, np.ndarray, set[int]]:
        """Return a text's ids, whether each is learned, and the ids that close the assistant's turns."""
        turn_end_ids: set[int] = set()
        if spans is None:
            ids = np.array(self.tokenizer.as_document(encoding.ids.tolist()), np.int32)
            targets = np.full(len(ids), bool(text.strip()))
        else:
            ids = encoding.ids
            targets, turn_end_ids = mark_turns(text, encoding, spans, self.tokenizer)
            if spans and not turn_end_ids:  # with no token to close a turn, the model would never learn to stop
                end = end_of_targets(targets)
                ids = np.append(ids[:end], self.tokenizer.end_ids[0])
                targets = np.append(targets[:end], True)
        return ids, targets, turn_end_ids

    def _example(
        self, row: Row, ids: np.ndarray, targets: np.ndarray, turn_end_ids: set[int], is_whole: bool = True
    ) -> PreparedRow[Example]:
        """Fit a row's ids to the limit. Unless it `is_whole`, they are only those of its head."""
        is_cut = not is_whole or end_of_targets(targets) > self.limit
        if is_cut and not self._limit_is_set:
            return self._dropped_as_too_long()
        limit = f"data.max_tokens = {self.limit}"
        if (end := end_of_targets(targets[: self.limit])) < 2:  # nothing predicts the first token
            return PreparedRow(None, "dropped {} with nothing of the assistant's within " + limit)
        example = Example(row, [ids[:end].copy()], targets[:end].copy(), frozenset(turn_end_ids))
        return PreparedRow(example, "cut {} at " + limit if is_cut else "")


def end_of_targets(targets: np.ndarray) -> int:
    """Return the position after the last target. The tokens from there on teach nothing."""
    return int(np.flatnonzero(targets).max(initial=-1)) + 1
