import json
import re

from minirl.config import Config, flatten
from tests import tiny


def test_the_settings_page_has_every_setting_and_its_default():
    listed = re.findall(r"^\| `([\w.]+)` \| `(.*?)` \|", (tiny.ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert listed == [(name, json.dumps(value)) for name, value in flatten(Config()).items()]


def test_every_field_of_the_run_folder_is_explained(train, folder, tmp_path):
    kinds = [
        "--algorithm ppo",
        f"--algorithm distill --model.teacher {folder}",
        tiny.supervised("reward_model", tmp_path),
    ]
    runs = [train(*flags.split(), "--run.steps", 1, name=str(number)) for number, flags in enumerate(kinds)]
    fields = {re.sub("/.*", "/NAME", name) for run in runs for line in run.metrics + run.samples for name in line}
    assert {name for name in fields if f"`{name}`" not in (tiny.ROOT / "docs/run-folder.md").read_text()} == set()
