"""Reads what the files of a Hugging Face folder say of its tokenizer, as transformers reads them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from minirl.utils.errors import UserError
from minirl.utils.files import read_json, read_text

TEMPLATES_FOLDER = "additional_chat_templates"
_TEMPLATE_NAMES = ("default", "tool_use")
_CONVERTIBLE_FILES = ("tokenizer.model", "vocab.json", "tekken.json")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_Token = str | dict[str, Any]  # its text, or its `content` and flags


@dataclass(frozen=True)
class TokenizerFiles:
    backend: tokenizers.Tokenizer
    templates: dict[str, str]
    """The chat templates by name: `default`, and perhaps `tool_use`."""
    named_tokens: dict[str, str]
    """The text of `bos_token`, `eos_token` and the like, which templates use."""
    end_ids: list[int]
    pad_id: int | None
    """The id that a classifier skips at the end of a text. A model that names none gets one, for its export."""
    model_vocab_size: float


def place_of(name: str, folder: Path, model_folder: Path) -> Path:
    """Return the path of a small file. The tokenizer's `folder` may be an adapter's, which lacks the model's own."""
    is_the_models = name == "config.json" or (name == "generation_config.json" and not (folder / name).exists())
    return (model_folder if is_the_models else folder) / name


def read_tokenizer_files(folder: Path, model_folder: Path, classifier: bool) -> TokenizerFiles:
    def optional(name: str) -> dict[str, Any]:
        path = place_of(name, folder, model_folder)
        return read_json(path) if path.exists() else {}

    whole = {key: value for key, value in optional("config.json").items() if value is not None}
    model_config = whole.get("text_config", {}) | whole  # a multimodal model has its text model's inside
    tokenizer_config = {key: value for key, value in optional("tokenizer_config.json").items() if value is not None}
    token_map = {key: value for key, value in optional("special_tokens_map.json").items() if value is not None}
    settings = token_map | optional("chat_template.json") | tokenizer_config
    backend = _load_backend(folder)
    if "added_tokens_decoder" in settings:  # it replaces the two older files
        listed = settings["added_tokens_decoder"]
        _add_tokens(backend, [listed[number] for number in sorted(listed, key=int)])
        older_ids = {}
    else:
        settings |= token_map
        older_ids = optional("added_tokens.json")
    _add_missing_tokens(backend, older_ids, _special_tokens(settings))
    named_tokens = {name: _content(token) for name, token in _named_tokens(settings).items()}
    vocab_size = model_config.get("vocab_size", float("inf"))

    # transformers stops by generation_config.json if there is one, so a stale id in config.json does no harm there.
    stated = optional("generation_config.json").get("eos_token_id")
    if stated in (None, []):
        stated = model_config.get("eos_token_id")
    ends = [backend.token_to_id(named_tokens.get("eos_token", "")), *(stated if isinstance(stated, list) else [stated])]
    end_ids = [token for token in dict.fromkeys(ends) if token is not None and token < vocab_size]
    if not end_ids:
        raise UserError(f"{folder} names no end token. Set eos_token_id in generation_config.json.")

    pad_id = model_config.get("pad_token_id")
    if pad_id is None or not classifier:  # a classifier goes by config.json alone
        stated_ids = [] if classifier else [pad_id, backend.token_to_id(named_tokens.get("pad_token", ""))]
        candidates = stated_ids + [token for token in _spare_ids(backend, named_tokens) if token not in end_ids]
        special = {number for number, token in backend.get_added_tokens_decoder().items() if token.special}
        last_resort = None if classifier else end_ids[0]
        pad_id = next((token for token in candidates if token in special and token < vocab_size), last_resort)
    templates = _read_templates(folder, settings.get("chat_template"))
    return TokenizerFiles(backend, templates, named_tokens, end_ids, pad_id, vocab_size)


def _load_backend(folder: Path) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        if not any((folder / name).exists() for name in _CONVERTIBLE_FILES):
            raise UserError(
                f"{folder} has no tokenizer.json. Copy in the tokenizer files of the model that it is from."
            )
        program = (
            "from transformers import AutoTokenizer; "
            f"AutoTokenizer.from_pretrained({str(folder)!r}).backend_tokenizer.save({str(path)!r})"
        )
        raise UserError(
            f"{folder} has its tokenizer in an older form, with no tokenizer.json. "
            f'With transformers, sentencepiece and protobuf installed, this converts it:\n  python -c "{program}"'
        )
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a tokenizer: {error}.") from None
    backend.no_truncation()
    backend.no_padding()
    return backend


def _content(token: _Token) -> str:
    return token["content"] if isinstance(token, dict) else token


def _named_tokens(settings: dict[str, Any]) -> dict[str, _Token]:
    extra = settings.get("extra_special_tokens")
    named = {name: x for name, x in settings.items() if name.endswith("_token") and isinstance(x, str | dict)}
    return named | (extra if isinstance(extra, dict) else {})


def _special_tokens(settings: dict[str, Any]) -> list[_Token]:
    """Return the special tokens, in the order in which transformers gives ids to new ones."""
    named = _named_tokens(settings)
    usual = [named.pop(name) for name in _USUAL_NAMES if name in named]
    lists = [settings.get(key) for key in ("extra_special_tokens", "additional_special_tokens")]
    return [*usual, *named.values(), *next((listed for listed in lists if isinstance(listed, list) and listed), [])]


def _add_tokens(backend: tokenizers.Tokenizer, tokens: list[dict[str, Any]]) -> None:
    """Make each token one that is never split. One that the vocabulary lacks gets the next id."""
    flags = [{name: token[name] for name in _TOKEN_FLAGS if name in token} for token in tokens]
    backend.add_tokens([tokenizers.AddedToken(x["content"], **given) for x, given in zip(tokens, flags, strict=True)])


def _add_missing_tokens(backend: tokenizers.Tokenizer, older_ids: dict[str, int], special: list[_Token]) -> None:
    """Add the tokens of `added_tokens.json`, and then the special ones, unless `tokenizer.json` has added them."""
    special_texts = set(map(_content, special))
    tokens = {
        text: {"content": text, "special": text in special_texts}
        for text in sorted(older_ids, key=older_ids.__getitem__)
    }
    for token in special:
        tokens.setdefault(
            _content(token), (token if isinstance(token, dict) else {"content": token}) | {"special": True}
        )
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    _add_tokens(backend, [token for text, token in tokens.items() if text and text not in known])


def _spare_ids(backend: tokenizers.Tokenizer, named_tokens: dict[str, str]) -> list[int | None]:
    """Return tokens that can pad a classifier's batch without moving its score, because no text ends with them."""
    added = sorted(backend.get_added_tokens_decoder().items())
    unused = [number for number, token in added if token.special and re.search("(?i)pad", token.content)]
    return [*unused, *(backend.token_to_id(named_tokens.get(name, "")) for name in ("bos_token", "unk_token"))]


def _read_templates(folder: Path, configured: str | list[dict[str, str]] | None) -> dict[str, str]:
    """Return a folder's chat templates by name. Any Jinja file wins over all that its JSON files have `configured`."""
    files = {"default": folder / "chat_template.jinja"} if (folder / "chat_template.jinja").exists() else {}
    files |= {path.stem: path for path in folder.glob(f"{TEMPLATES_FOLDER}/*.jinja")}
    if files:
        return {name: read_text(files[name]) for name in _TEMPLATE_NAMES if name in files}
    if isinstance(configured, list):
        return {entry["name"]: entry["template"] for entry in configured if entry["name"] in _TEMPLATE_NAMES}
    return {"default": configured} if configured else {}
