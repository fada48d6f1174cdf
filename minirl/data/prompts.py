"""Rows become prompts, and each step draws its own from them.

The order is a function of the seed and the step, so there is no iterator whose place could be lost.
"""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from minirl.config import DataConfig
from minirl.data.rows import Row, read_rows
from minirl.data.tokenizer import Messages, Tokenizer
from minirl.errors import UserError

# No real token is longer. A text beyond this many characters for each allowed token is not even tokenised.
_CHARACTERS_PER_TOKEN = 256
_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    row: Row


@dataclass(frozen=True)
class Prompts:
    kept: list[Prompt]
    dropped: int

    def hash(self) -> int:
        """Of the rows' text and not of their ids, because some chat templates write today's date."""
        return functools.reduce(lambda crc, p: zlib.crc32(ascii(p.row.columns["prompt"]).encode(), crc), self.kept, 0)

    def for_step(self, step: int, count: int, seed: int) -> list[Prompt]:
        """The `count` prompts of a step (from 1). Each pass over the data has an order of its own."""
        total = len(self.kept)
        draws = range((step - 1) * count, step * count)
        return [self.kept[_order(seed, draw // total, total)[draw % total]] for draw in draws]


@functools.lru_cache(maxsize=1)
def _order(seed: int, epoch: int, total: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(total)


def load_prompts(files: Sequence[str], tokenizer: Tokenizer, config: DataConfig) -> Prompts:
    rows: list[Row] = []
    for file in files:
        if not (found := list(read_rows(Path(file)))):
            raise UserError(f"{file} has no rows.")
        rows += found
    limit = config.max_prompt_tokens
    texts = [_render(row, tokenizer) for row in rows]
    plausible = [number for number, text in enumerate(texts) if len(text) <= limit * _CHARACTERS_PER_TOKEN]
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
    if rows and not kept:
        shortest = f" The shortest has {min(map(len, encoded.values()))} tokens." if encoded else ""
        raise UserError(
            f"Every prompt in {', '.join(files)} is longer than data.max_prompt_tokens = {limit}.{shortest}"
        )
    return Prompts(kept, dropped=len(rows) - len(kept))


def _render(row: Row, tokenizer: Tokenizer) -> str:
    messages = _messages(row)
    try:
        text = tokenizer.render(messages)
    except Exception as error:  # a template is a program, and can fail in any way
        raise row.error(f"the chat template refuses this prompt: {error}") from None
    for message in messages:  # many templates pass over a role that they do not know
        if message["role"] not in _ROLES and message["content"].strip() not in text:
            raise row.error(f"the chat template leaves out the role {message['role']!r}. Use {', '.join(_ROLES)}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise row.error(f"the prompt holds {text[error.start]!r}, which is half of a character.") from None
    return text


def _messages(row: Row) -> Messages:
    if "prompt" not in row.columns:
        raise row.error(f'the row has no "prompt". Its columns are: {", ".join(row.columns) or "(none)"}.')
    prompt = row.columns["prompt"]
    if not isinstance(prompt, str | list):
        raise row.error(f'"prompt" is {prompt!r:.60}, but must be text or a list of messages.')
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise row.error(f'message {number} of "prompt" needs a "role" and a "content", both text.')
    if not any(message["content"].strip() for message in messages):
        raise row.error('"prompt" is empty.')
    return messages
