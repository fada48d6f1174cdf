"""A trial proves a setup on real GPUs from `config.json` alone.

It writes stand-ins for the tokenizers, the rows and the rewards to a temporary folder, and the run then goes
its usual way: with random weights, no end token, and every sequence as long as the settings allow.
"""

import contextlib
import json
import random
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

from minirl.algorithms import model_settings
from minirl.config import LIMITS, Config, flatten, override
from minirl.model.location import find_model
from minirl.model.sources import find_model_configs
from minirl.utils.errors import UserError
from minirl.utils.limits import MAX_TRIAL_TOKENS

_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
_ABOUT_REAL_ROWS = ("weights", "eval_fraction", "columns", "system", "instruction", "template", "template_options")
_REWARD = "def reward(completion, completion_ids):\n    return sum(completion_ids) % 1000 / 1000\n"


@contextlib.contextmanager
def stand_ins(config: Config) -> Iterator[Config]:
    """Yield the settings of the trial. Each rank has its own folder, with the same content."""
    _check_size(config)
    with tempfile.TemporaryDirectory(prefix="minirl-trial-") as name:
        folder = Path(name)
        vocab_size = min(model_config.vocab_size for model_config in find_model_configs(config).values())
        changes: dict[str, Any] = {}
        for setting in set(model_settings(config).values()):
            source = find_model(setting, flatten(config)[setting], ["config.json"]).folder_with("config.json")
            changes[setting] = _write_model(folder / setting, source / "config.json", vocab_size)

        rows = [json.dumps(row) + "\n" for row in _rows(config, vocab_size)]
        (folder / "train.jsonl").write_text("".join(rows))
        (folder / "eval.jsonl").write_text(rows[0])
        (folder / "reward.py").write_text(_REWARD)
        blank = flatten(Config())
        changes |= {f"data.{key}": blank[f"data.{key}"] for key in _ABOUT_REAL_ROWS}
        changes |= {
            "data.train": (f"{folder}/train.jsonl",),
            "data.eval": (f"{folder}/eval.jsonl",) if config.data.holds_out else (),
            "rollout.stop": (),
            "environment.function": "",
            "environment.tools": (),
            "environment.factory": "",
            "reward.functions": () if config.method.is_supervised else (f"{folder}/reward.py:reward",),
            "reward.weights": (),
            "loss.truncated": "keep",
            "critic.solo_steps": 0,
            "run.loggers": (),
            "run.hub_repo": "",
            "run.dir": name,
            "run.steps": config.run.trial_steps,
            "run.epochs": 0.0,
        }
        yield replace(override(config, changes), given=(*config.given, *LIMITS))


def _check_size(config: Config) -> None:
    """Refuse to make up more rows than any step has. They are written before the plan could refuse them."""
    data = config.data
    if config.method.is_supervised:
        tokens = max(data.tokens_per_step, data.max_tokens)
        settings = "data.tokens_per_step or data.max_tokens"
    else:
        tokens = config.rollout.prompts_per_step * data.max_prompt_tokens
        settings = "rollout.prompts_per_step or data.max_prompt_tokens"
    if tokens > MAX_TRIAL_TOKENS:
        raise UserError(
            f"A trial would make up {tokens:,} tokens of rows for a step, and the limit is {MAX_TRIAL_TOKENS:,}. "
            f"Lower {settings}."
        )


def _write_model(folder: Path, config_file: Path, vocab_size: int) -> str:
    """Write a model's folder without weights, in whose tokenizer each token's text is its id. The last one pads."""
    folder.mkdir()
    shutil.copyfile(config_file, folder / "config.json")
    words = [*map(str, range(vocab_size - 1)), "<pad>"]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="0"))
    core.add_special_tokens(words[-1:])
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 0}))
    return str(folder)


def _rows(config: Config, vocab_size: int) -> list[dict[str, str]]:
    data, generator = config.data, random.Random(0)

    def text(tokens: int) -> str:
        return " ".join(map(str, generator.choices(range(1, vocab_size - 1), k=tokens)))

    if config.method.rows == "conversations":  # an odd number, so that every other step is a row over
        return [{"text": text(data.max_tokens - 1)} for _ in range(2 * (data.tokens_per_step // data.max_tokens) + 1)]
    if config.method.rows == "pairs":
        pairs = range(2 * (data.tokens_per_step // (2 * data.max_tokens)) + 1)
        return [{"chosen": text(data.max_tokens - 1), "rejected": text(data.max_tokens - 1)} for _ in pairs]
    return [{"prompt": text(data.max_prompt_tokens)} for _ in range(config.rollout.prompts_per_step)]
