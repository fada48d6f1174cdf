import json
import re

from minirl.config import Config, flatten
from tests import tiny


def test_the_settings_page_has_every_setting_and_its_default():
    listed = re.findall(r"^\| `([\w.]+)` \| `(.*?)` \|", (tiny.ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert listed == [(name, json.dumps(value)) for name, value in flatten(Config()).items()]


def test_every_field_of_the_run_folder_is_explained(train):
    run, page = train("--loss.kl-coef", 0.1), (tiny.ROOT / "docs/run-folder.md").read_text()
    assert [name for name in run.metrics[-1] | run.samples[0] if f"`{name}`" not in page] == []
