import re

import pytest

from tests import tiny

# Each folder may import those in the layers before its own.
LAYERS = [["base"], ["data", "model", "functions"], ["objectives"], ["rollout"], ["engine"], ["report"], ["start"]]


@pytest.mark.parametrize(("depth", "folder"), [(n, folder) for n, layer in enumerate(LAYERS) for folder in layer])
def test_imports_point_one_way(depth, folder):
    allowed = {folder, "config", "algorithms", "checks", "recipe", *(x for layer in LAYERS[:depth] for x in layer)}
    source = "".join(path.read_text() for path in (tiny.ROOT / "minirl" / folder).glob("*.py"))
    assert set() < set(re.findall(r"^ *from minirl(?:\.| import )(\w+)", source, re.MULTILINE)) <= allowed
