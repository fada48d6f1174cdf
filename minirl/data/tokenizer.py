"""A Hugging Face folder's tokenizer, exactly as in `tokenizer.json`, and its chat template."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minirl.config import DataConfig
from minirl.data.chat import ChatFormat
from minirl.data.left_out import Tags, first_left_out
from minirl.data.markers import honour_breaks
from minirl.data.rows import Messages, Row, Tools, tools_column, tools_in, whole_characters
from minirl.data.sandbox import OTHER_TEMPLATE, ChatTemplate
from minirl.data.tokenizer_files import read_tokenizer_files
from minirl.utils.errors import UserError
from minirl.utils.files import read_text
from minirl.utils.text import json_pairs

_TAG_TOKENS = 32  # enough to hold the tag with which a template opens the reasoning, and the space after it
_BATCH_CHARACTERS = 2**20  # that are encoded at once, since an encoding is many times larger than its ids
_HEAD_CHARACTERS = 8  # for each token of a limit. Most texts that fit are shorter, and are encoded only once
_HEAD_MARGIN = 256  # tokens, since a cut may break a long token into that many
# For a base model: the texts alone. The assistant's goes straight on from the one before, and has the end token.
PLAIN_TEMPLATE = (
    "{{ opening }}{% for m in messages %}"
    "{{ '\\n\\n' if not loop.first and 'assistant' not in (m.role, loop.previtem.role) }}"
    "{{ m.content or '' }}{{ closing if m.role == 'assistant' }}{% endfor %}"
)


class Encoding(NamedTuple):
    """A text's tokens, with the offsets of the characters that each stands for."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


class Tokenizer:
    def __init__(self, folder: Path, classifier: bool = False, model_folder: Path | None = None) -> None:
        """`config.json` is in the `model_folder`, which is another one only if the tokenizer is an adapter's."""
        self.folder, self.model_folder = folder, model_folder or folder
        files = read_tokenizer_files(folder, self.model_folder, classifier)
        self.end_ids, self.pad_id, self.model_vocab_size = files.end_ids, files.pad_id, files.model_vocab_size
        self._backend = files.backend
        honour_breaks(self._backend)
        self._is_classifier = classifier
        self.replaced_template = ""  # the text of `data.template`, if that is a file
        self.tools: Tools | None = None
        self.vocabulary: dict[str, int] = self._backend.get_vocab()
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = {token for token in added if added[token].special} | set(self.end_ids)
        probe = self._backend.encode("a")
        self._bos_ids = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        added_tokens = {token.content: token.special for token in added.values()}
        end_tokens = [self._backend.id_to_token(token) or "" for token in self.end_ids]
        self._chat = ChatFormat({}, files.named_tokens, added_tokens, list(filter(None, end_tokens)))
        self._own_templates = files.templates
        self._template_remedy = OTHER_TEMPLATE
        self._use_templates(files.templates, folder)

    def configure(self, config: DataConfig, tools: Tools | None = None) -> None:
        """From now on, render as the settings say, and describe these `tools`."""
        variables = {**self._chat.variables, **json_pairs(config.template_options)}
        self.tools = tools or None
        if config.template == "none":
            variables |= {"opening": self.text(self._bos_ids), "closing": self.text(self.end_ids[:1])}
            self._use_templates({"default": PLAIN_TEMPLATE}, "minirl")
        elif config.template:
            self.replaced_template = read_text(Path(config.template))
            if "messages" not in self.replaced_template:
                raise UserError(f"data.template: {config.template} never uses `messages`, so it is no chat template.")
            self._use_templates({"default": self.replaced_template}, config.template)
        self._chat = replace(self._chat, variables=variables, keeps_text=config.template != "none")

    def use_for_rewards(self) -> None:
        """From now on, advise as befits `reward.model`, whose template `data.template` does not replace."""
        self._template_remedy = "put another template in the reward model's folder, as chat_template.jinja"
        self._use_templates(self._own_templates, self.folder)
        if "default" not in self._own_templates:
            raise UserError(f"{self.folder} has no chat template. Put one in that folder, as chat_template.jinja.")

    def _use_templates(self, texts: dict[str, str], place: object) -> None:
        self.chat_template = "".join(texts.values())
        templates = {name: ChatTemplate(text, place, self._template_remedy) for name, text in texts.items()}
        self._chat = replace(self._chat, templates=templates)

    def warnings(self, config: DataConfig) -> list[str]:
        words = re.findall(r"\w+", self.chat_template)
        unused = [name for name in json_pairs(config.template_options) if name not in words]
        return [f"the chat template never uses {name}, which data.template_options sets." for name in unused]

    @property
    def chat(self) -> ChatFormat:
        if "default" not in self._chat.templates:
            raise UserError(
                f"{self.folder} has no chat template. Set data.template to a file with one, or to none for plain text."
            )
        return self._chat

    def render(self, messages: Messages, *, finished: bool = False, tools: Tools | None = None) -> str:
        """Return the conversation as the model reads it. Unless it is `finished`, the assistant speaks next."""
        return self.chat.render(messages, finished, self.tools or tools)

    def render_row(self, row: Row, messages: Messages, *, finished: bool = False, to_learn: bool = False) -> str:
        """Render messages with their row's tools. Refuse the row if the template fails or leaves something out."""

        def render_tagged(tagged: Messages, tools: Tools | None) -> str:
            return self.chat.render(tagged, finished, self.tools or tools, to_learn)

        text = self.render_unchecked(row, messages, finished=finished, to_learn=to_learn)
        # A reward model judges the conversation, and its template need not know of tools.
        tools = None if self.tools or self._is_classifier else tools_in(row)
        with _template_errors(row):
            tags = Tags(self._template_remedy, tools_column(row) if tools else None)
            left_out = first_left_out(render_tagged, messages, tools, tags, needs_reasoning=to_learn or not finished)
        if left_out:
            raise row.error(f"the chat template leaves out {left_out}")
        return whole_characters(row, text)

    def render_unchecked(self, row: Row, messages: Messages, *, finished: bool, to_learn: bool = False) -> str:
        """Render messages with their row's tools. Refuse the row only if the template fails."""
        with _template_errors(row):
            return self.chat.render(messages, finished, self.tools or tools_in(row), to_learn)

    def refuse_if_formatted(self, row: Row, messages: Messages) -> None:
        """Refuse a prompt that has been through the template already, as those in a run's samples.jsonl have."""
        question = next((message["content"] for message in messages if message["role"] == "user"), None)
        if question and self.chat.keeps_text and self.chat.traits.is_formatted(question):
            raise row.error(
                "the prompt is already in the form of the chat template, which would be applied twice. "
                'Set data.template = "none" to read such rows as they are.'
            )

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Return each text's ids. No special token is added, since the template has written those that it wants."""
        ids = []
        for batch in _batches(texts):
            ids += [encoding.ids for encoding in self._backend.encode_batch_fast(batch, add_special_tokens=False)]
        return ids

    def head(self, text: str, limit: int) -> str:
        """Return a text, or only its start if that has well over `limit` tokens. A huge text is never encoded whole."""
        length = (limit + _HEAD_MARGIN) * _HEAD_CHARACTERS
        while length < len(text):
            if len(self.encode([text[:length]])[0]) > limit + _HEAD_MARGIN:
                return text[:length]
            length *= 2
        return text

    def encode_with_offsets(self, texts: list[str]) -> Iterator[Encoding]:
        for batch in _batches(texts):
            for encoding in self._backend.encode_batch(batch, add_special_tokens=False):
                starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
                yield Encoding(np.array(encoding.ids, np.int32), starts, ends)

    def as_document(self, ids: list[int]) -> list[int]:
        """Add any BOS token and the end token to plain text, which has no template to write them."""
        opening = [] if ids[: len(self._bos_ids)] == self._bos_ids else self._bos_ids
        return opening + ids + ([] if ids and ids[-1] in self.end_ids else self.end_ids[:1])

    def up_to_scored_token(self, ids: list[int]) -> list[int]:
        """Drop padding ids from the end, as transformers' classifiers do, even where that id is the end token's."""
        return ids[: 1 + next((n for n in reversed(range(len(ids))) if ids[n] != self.pad_id), 0)]

    def text(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def text_before_answer(self, context: Sequence[int], prefill: str = "") -> str:
        """Return the end of the text that an answer follows, in which the template may have opened the reasoning.

        If `context` ends with a `prefill`, that is the start of the answer, and is left out.
        """
        before = self.text(context[-_TAG_TOKENS - len(prefill.encode()) :])
        return before.rstrip().removesuffix(prefill.strip()) if prefill else before

    def completion_text(self, ids: Sequence[int]) -> str:
        """Return the text without its end token. Other special tokens stay, since `<think>` can be among them."""
        return self.text(ids[:-1] if ids and ids[-1] in self.end_ids else ids)


def _batches(texts: list[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for text in texts:
        if batch and characters + len(text) > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
        batch.append(text)
        characters += len(text)
    yield batch


@contextlib.contextmanager
def _template_errors(row: Row) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise row.error(f"the chat template refuses these messages: {error}") from None
