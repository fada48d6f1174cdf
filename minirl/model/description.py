"""All of a model's folder but its weights: the configs, the tokenizer, the templates and the folder's own Python.

They are copied from the source to each checkpoint and export. The Python is read as text, and is never run.
"""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from minirl.data.tokenizer_files import TEMPLATES_FOLDER, place_of
from minirl.model.adapter import AdapterDescription
from minirl.model.architecture import Architecture
from minirl.model.families import FAMILIES, Family
from minirl.model.layout import Layout
from minirl.model.rope import older_rope_keys
from minirl.model.weight_files import NAMED_FILE_KEY
from minirl.utils.errors import UserError
from minirl.utils.files import disk_errors, read_json, write_json

DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),  # a multimodal model's
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATES_FOLDER}/tool_use.jinja",
    f"{TEMPLATES_FOLDER}/rag.jinja",
    "tokenizer.json",  # last, since every model needs it: a download that has it has finished
)
# transformers takes these from `config.json` for as long as a folder has no `generation_config.json`.
_GENERATION_KEYS = (
    *("bos_token_id", "pad_token_id", "forced_bos_token_id", "forced_eos_token_id", "bad_words_ids", "suppress_tokens"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "num_beams", "length_penalty", "early_stopping"),
)
_TEXT_KEYS = ("pad_token_id", "tie_word_embeddings", "id2label", "label2id")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+(\.+)([\w.]*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)


def description_files(folder: Path) -> list[str]:
    """Return the names of the files that describe the folder's model."""
    templates = [f"{TEMPLATES_FOLDER}/{path.name}" for path in sorted(folder.glob(f"{TEMPLATES_FOLDER}/*.jinja"))]
    names = [*DESCRIPTION_FILES, *templates, *code_files(folder, lambda name: (folder / name).is_file())]
    return [name for name in dict.fromkeys(names) if (folder / name).exists()]


def read_description_files(folder: Path, model_folder: Path | None = None) -> dict[str, bytes]:
    """Return the contents of the files that describe the folder's model, by name.

    An adapter's folder has at most a tokenizer, and the rest is then in the `model_folder`.
    """
    model_folder = model_folder or folder
    paths = {name: place_of(name, folder, model_folder) for name in [*description_files(folder), *DESCRIPTION_FILES]}
    paths |= {name: model_folder / name for name in description_files(model_folder) if name.endswith(".py")}
    with disk_errors(f"Cannot read {folder}"):
        return {name: path.read_bytes() for name, path in paths.items() if path.exists()}


def code_files(folder: Path, is_there: Callable[[str], bool]) -> list[str]:
    """Return the Python files that an `auto_map` names, and those that they import. `is_there` may download one."""
    pending = []
    for name in ("config.json", "tokenizer_config.json"):
        with contextlib.suppress(UserError):  # a file that is absent or torn names no code
            # A class in another repository is named as `owner/name--module.Class`, which this does not match.
            modules = re.findall(r'"(\w+(?:[-./]\w+)*)\.\w+"', json.dumps(read_json(folder / name).get("auto_map")))
            pending += [module.replace(".", "/") + ".py" for module in modules]
    found, tried = [], set()
    while pending:
        if (name := pending.pop()) not in tried and is_there(name):
            found.append(name)
            pending += _imported_files(PurePosixPath(name), (folder / name).read_text("utf-8", errors="replace"))
        tried.add(name)
    return sorted(found)


def _imported_files(file: PurePosixPath, code: str) -> list[str]:
    """Return the files inside the model's folder that the code's relative imports may mean."""
    modules = []
    for dots, module, names in _RELATIVE_IMPORT.findall(code):
        if len(dots) <= len(file.parents):
            package = file.parents[len(dots) - 1]
            modules += [package.joinpath(*x.split(".")) for x in ([module] if module else re.findall(r"\w+", names))]
    return [name for module in modules for name in (f"{module}.py", f"{module}/__init__.py")]


@dataclass(frozen=True)
class Description:
    """All of a trained model's folder but its weights."""

    files: dict[str, bytes]
    """The source's small files. They are held in memory, because its folder may move during a run."""
    config_changes: dict[str, Any]
    end_ids: list[int]
    dtype: torch.dtype
    template: str = ""
    """The chat template that it was trained with, if that is not the source's."""
    pad_token: str = ""
    """The token that a classifier's batches must be padded with."""
    layout: Layout = field(default_factory=Layout)
    """The source's. Only the rank that writes has it."""
    adapter: AdapterDescription | None = None
    """It is set if the weights beside these files are only LoRA's."""

    @functools.cached_property
    def family(self) -> Family:
        return FAMILIES[json.loads(self.files["config.json"])["model_type"]]

    def write(self, folder: Path) -> None:
        """Write the source's files, with the configs brought up to date and readable by transformers 4 and 5."""
        files = self.files
        if self.template:  # it took the place of them all
            files = {name: content for name, content in files.items() if not name.startswith(TEMPLATES_FOLDER)}
            files["chat_template.jinja"] = self.template.encode()
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

        config = read_json(folder / "config.json") | self.config_changes
        config.pop(NAMED_FILE_KEY, None)
        dtype = str(self.dtype).removeprefix("torch.")
        dtypes = {"dtype": dtype, "torch_dtype": dtype}
        if text := config.get("text_config"):  # transformers reads some keys at each level
            changes = {key: value for key, value in self.config_changes.items() if key in _TEXT_KEYS}
            config["text_config"] = text | changes | older_rope_keys(text) | dtypes
        write_json(folder / "config.json", config | older_rope_keys(config) | dtypes)
        if self.adapter:
            self.adapter.write(folder, dtype, Architecture.read(folder / "config.json"))

        path = folder / "generation_config.json"
        implied = {key: config[key] for key in _GENERATION_KEYS if config.get(key) is not None}
        generation = read_json(path) if path.exists() else implied
        generation.pop("_from_model_config", None)  # or transformers may prefer config.json's end ids
        write_json(path, generation | {"eos_token_id": self.end_ids})

        for path in (folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
            if path.exists() or path.name == "tokenizer_config.json":
                before = read_json(path) if path.exists() else {}
                if (after := self._tokenizer_settings(before)) != before:
                    write_json(path, after)

    def _tokenizer_settings(self, source: dict[str, Any]) -> dict[str, Any]:
        settings = source | ({"pad_token": self.pad_token} if self.pad_token else {})
        # transformers 4 fails on these two as 5 writes them, while 5 reads both spellings.
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(settings.get("extra_special_tokens"), list):
            extra = settings.pop("extra_special_tokens")
            settings["additional_special_tokens"] = extra or settings.get("additional_special_tokens", [])
        return settings
