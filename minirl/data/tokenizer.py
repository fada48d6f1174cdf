"""A Hugging Face folder's tokenizer, exactly as in `tokenizer.json`, and its chat template."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import numpy as np
import tokenizers

from minirl.errors import UserError
from minirl.files import read_json, read_text

Messages = list[dict[str, Any]]
_ENCODE_BATCH = 1024  # an encoding is many times larger than its ids
CHARACTERS_PER_TOKEN = 256  # no real token is longer, so text beyond this many for each allowed token is not read


class Encoding(NamedTuple):
    """Tokens, and the characters that each stands for."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


class Tokenizer:
    def __init__(self, folder: Path, classifier: bool = False) -> None:
        def optional(name: str) -> dict[str, Any]:
            return read_json(folder / name) if (folder / name).exists() else {}

        settings = optional("special_tokens_map.json") | optional("chat_template.json")
        settings |= {key: value for key, value in optional("tokenizer_config.json").items() if value is not None}
        self._core = _load_core(folder / "tokenizer.json", settings.get("added_tokens_decoder", {}))
        self._folder, self._template = folder, _load_template(folder, settings.get("chat_template"))
        self._special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.vocabulary: dict[str, int] = self._core.get_vocab()

        ends = [self._core.token_to_id(self._special.get("eos_token", ""))]
        for name in ("generation_config.json", "config.json"):
            listed = optional(name).get("eos_token_id")
            ends += listed if isinstance(listed, list) else [listed]
        self.end_ids: list[int] = [token for token in dict.fromkeys(ends) if token is not None]
        if not self.end_ids:
            raise UserError(f"{folder} names no end token. Set eos_token_id in generation_config.json.")
        added = self._core.get_added_tokens_decoder()
        self.special_ids = {token for token in added if added[token].special} | set(self.end_ids)

        # A classifier goes by config.json alone. One that is trained here gets the tokenizer's, if that has none.
        self.pad_id: int | None = optional("config.json").get("pad_token_id")
        if self.pad_id is None and not classifier:
            self.pad_id = self._core.token_to_id(self._special.get("pad_token", ""))
        probe = self._core.encode("a")
        self._opening_ids = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]

    def render(self, messages: Messages, *, finished: bool = False) -> str:
        """The conversation. Unless it is `finished`, up to the point where the assistant speaks."""
        if self._template is None:
            raise UserError(f"{self._folder} has no chat template. Use an instruct model, or add chat_template.jinja.")
        return self._template.render(
            messages=messages, add_generation_prompt=not finished, tools=None, documents=None, **self._special
        )

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Adds no special token: the template has written those that it wants."""
        return [
            each.ids for part in _parts(texts) for each in self._core.encode_batch_fast(part, add_special_tokens=False)
        ]

    def encode_with_places(self, texts: list[str]) -> Iterator[Encoding]:
        for part in _parts(texts):
            for each in self._core.encode_batch(part, add_special_tokens=False):
                yield Encoding(np.array(each.ids, np.int32), *np.array(each.offsets, np.int64).reshape(-1, 2).T)

    def as_document(self, ids: list[int]) -> list[int]:
        """Plain text has no template to write its BOS, if the tokenizer uses one, or its end token."""
        opening = [] if ids[: len(self._opening_ids)] == self._opening_ids else self._opening_ids
        return opening + ids + ([] if ids and ids[-1] in self.end_ids else self.end_ids[:1])

    def up_to_scored_token(self, ids: list[int]) -> list[int]:
        """transformers' classifiers score the last token that is not the padding id, even where that is the end id."""
        return ids[: 1 + next((n for n in reversed(range(len(ids))) if ids[n] != self.pad_id), 0)]

    def text(self, ids: Sequence[int]) -> str:
        return self._core.decode(ids, skip_special_tokens=False)

    def completion_text(self, ids: Sequence[int]) -> str:
        """Leaves out the end token and keeps other special ones, since `<think>` can be among them."""
        return self.text(ids[:-1] if ids[-1] in self.end_ids else ids)


def _parts(texts: list[str]) -> Iterator[list[str]]:
    return (texts[first : first + _ENCODE_BATCH] for first in range(0, len(texts), _ENCODE_BATCH))


def _load_core(path: Path, added_tokens: dict[str, dict[str, Any]]) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        core = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a tokenizer: {error}.") from None
    core.no_truncation()
    core.no_padding()
    for number in sorted(added_tokens, key=int):  # tokenizer_config.json can list more than tokenizer.json
        if core.token_to_id(added_tokens[number]["content"]) is None:
            core.add_tokens([tokenizers.AddedToken(**added_tokens[number])])
    return core


def _load_template(folder: Path, source: str | list[dict[str, str]] | None) -> jinja2.Template | None:
    if (folder / "chat_template.jinja").exists():
        source = read_text(folder / "chat_template.jinja")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if not source:
        return None

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    # jinja's own `tojson` escapes for HTML and sorts keys.
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=raise_exception, strftime_now=datetime.now().strftime)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"The chat template in {folder}, line {error.lineno}: {error.message}") from None


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark the assistant's text with `{% generation %}`. The tag itself prints nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))
