"""The prompts of an RL run.

Their order is a function of the seed and the number drawn so far, so there is no iterator whose place could be lost.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from minirl.data.dataset import Dataset, PreparedRow
from minirl.data.rows import PROMPT_COLUMNS, Messages, Row, has_bare_question, prompt_in, with_settings
from minirl.data.unseen import refuse_lost_parts, unseen_columns
from minirl.episode import Episode


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    row: Row
    messages: Messages = field(default_factory=list)

    @property
    def sequences(self) -> list[np.ndarray]:
        return [np.array(self.ids)]

    @property
    def identity(self) -> object:
        return self.messages

    def as_seen_in(self, episode: Episode) -> "Prompt":
        """Return the prompt with what an environment's `reset` added to it in this episode."""
        if not episode.first_observation:
            return self
        return Prompt(episode.prompt_ids, self.row, with_first_observation(self.messages, episode.first_observation))


def with_first_observation(messages: Messages, observation: str) -> Messages:
    """Append text to the last message from the user, with nothing between, as TRL does."""
    if not observation:
        return messages
    questions = [number for number, message in enumerate(messages) if message["role"] == "user"]
    if not questions:
        return [*messages, {"role": "user", "content": observation}]
    last = messages[questions[-1]]
    return [each | {"content": each["content"] + observation} if each is last else each for each in messages]


class Prompts(Dataset[Prompt]):
    noun = "prompts"
    limit_name = "max_prompt_tokens"

    def prepare(self, rows: list[Row]) -> list[PreparedRow[Prompt]]:
        conversations = [self._messages(row) for row in rows]
        texts = [self.tokenizer.render_row(row, messages) for row, messages in zip(rows, conversations, strict=True)]
        encoded = self.tokenizer.encode([self.tokenizer.head(text, self.limit) for text in texts])
        return [self._check_length(Prompt(*parts)) for parts in zip(encoded, rows, conversations, strict=True)]

    def _messages(self, row: Row) -> Messages:
        messages = prompt_in(row)
        self.tokenizer.refuse_if_formatted(row, messages)
        messages = with_settings(row, messages, self.config)
        if has_bare_question(row):  # beside a complete prompt, other columns are for the functions
            refuse_lost_parts(row, messages)
        return messages

    def unseen_columns(self, row: Row) -> list[str]:
        return unseen_columns(row, with_settings(row, prompt_in(row), self.config), [row.first_of(PROMPT_COLUMNS)])

    def ids_with(self, prompt: Prompt, first_observation: str) -> list[int]:
        if not first_observation:
            return prompt.ids
        messages = with_first_observation(prompt.messages, first_observation)
        return self.tokenizer.encode([self.tokenizer.render_row(prompt.row, messages)])[0]

    def _check_length(self, prompt: Prompt) -> PreparedRow[Prompt]:
        if not prompt.ids:
            raise prompt.row.error("the chat template turns this prompt into no tokens.")
        if len(prompt.ids) <= self.limit:
            return PreparedRow(prompt)
        if self.config.long_prompts == "refuse":
            raise prompt.row.error(
                f"the prompt is longer than data.max_prompt_tokens = {self.limit}. "
                'Set data.long_prompts = "drop", or raise that in a new run.'
            )
        return self._dropped_as_too_long()

    def draw(self, positions: Iterable[int], seed: int) -> dict[int, Prompt]:
        """Return the prompts at these positions in the run's order. Each epoch has an order of its own."""
        numbers = {position: self._order(seed, position // len(self))[position % len(self)] for position in positions}
        drawn = zip(numbers, self._items(list(numbers.values())), strict=True)
        return {position: prompt or self._substitute(position, seed) for position, prompt in drawn}

    def _substitute(self, position: int, seed: int) -> Prompt:
        """Return a random prompt for a row that turns out to be dropped. Taking the next would move all later ones."""
        generator = np.random.default_rng([seed, position, 4])
        order = self._order(seed, position // len(self))
        while True:
            if prompt := self._items([generator.choice(order)])[0]:
                return prompt
