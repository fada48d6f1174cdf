import re

import pytest

from tests import tiny

# Each folder may import those in the layers before its own.
LAYERS = [["base"], ["data", "model", "functions"], ["objectives"], ["rollout"], ["engine"], ["report"], ["start"]]
SETTINGS = {"config", "algorithms"}
RECIPES = {"checks", "recipe"}  # these import `data`


@pytest.mark.parametrize(("depth", "folder"), [(n, folder) for n, layer in enumerate(LAYERS) for folder in layer])
def test_imports_point_one_way(depth, folder):
    allowed = {folder, *SETTINGS, *(x for layer in LAYERS[:depth] for x in layer)}
    allowed |= RECIPES if "data" in allowed - {folder} else set()
    source = "".join(path.read_text() for path in (tiny.ROOT / "minirl" / folder).glob("*.py"))
    assert set() < set(re.findall(r"^ *from minirl(?:\.| import )(\w+)", source, re.MULTILINE)) <= allowed
