"""Rows become prompts, and each step draws its own from them.

The order is a function of the seed and the number drawn so far, so there is no iterator whose place could be lost.
"""

import functools
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

from minirl.config import DataConfig
from minirl.data.messages import prompt_in, render
from minirl.data.rows import Row, shuffled
from minirl.data.tokenizer import CHARACTERS_PER_TOKEN, Tokenizer


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    row: Row

    @property
    def highest_id(self) -> int:
        return max(self.ids)


@dataclass(frozen=True)
class Prompts:
    kept: list[Prompt]
    notes: list[str]
    """On rows that were dropped."""

    @property
    def longest(self) -> int:
        return max((len(prompt.ids) for prompt in self.kept), default=0)

    def hash(self) -> int:
        """Of the rows' text and not of their ids, because some chat templates write today's date."""
        texts = (ascii(prompt.row.columns["prompt"]) + prompt.row.text("system") for prompt in self.kept)
        return functools.reduce(lambda crc, text: zlib.crc32(text.encode(errors="replace"), crc), texts, 0)

    def draw(self, numbers: Iterable[int], seed: int) -> dict[int, Prompt]:
        """The prompts at these places in the run's order. Each pass over the data has an order of its own."""
        total = len(self.kept)
        return {n: self.kept[shuffled(total, seed, n // total)[n % total]] for n in numbers}


def load_prompts(rows: list[Row], tokenizer: Tokenizer, config: DataConfig) -> Prompts:
    limit = config.max_prompt_tokens
    texts = [render(row, prompt_in(row), tokenizer) for row in rows]
    plausible = [number for number, text in enumerate(texts) if len(text) <= limit * CHARACTERS_PER_TOKEN]
    encoded = dict(zip(plausible, tokenizer.encode([texts[number] for number in plausible]), strict=True))

    kept = []
    for number, row in enumerate(rows):
        ids = encoded.get(number)
        if ids == []:
            raise row.error("the chat template turns this prompt into no tokens.")
        if ids and len(ids) <= limit:
            kept.append(Prompt(ids, row))
        elif config.long_prompts == "refuse":
            raise row.error(
                f"the prompt is longer than data.max_prompt_tokens = {limit}. "
                'Raise that, or set data.long_prompts = "drop".'
            )
    note = f"dropped {len(rows) - len(kept)} longer than data.max_prompt_tokens = {limit}"
    if encoded and not kept:
        note += f"; the shortest has {min(map(len, encoded.values()))} tokens"
    return Prompts(kept, [note] if len(kept) < len(rows) else [])
