import ast
import re

import pytest

from tests import tiny

PACKAGE = tiny.ROOT / "minirl"
# The core below the loops. Each part may import those in the layers before its own.
LAYERS = [["routes"], ["episode"], ["model", "objectives"], ["sampler"], ["engine"], ["rollout"]]
HELPERS = {"config", "algorithms", "utils", "data", "functions"}  # which any of them may import
SURROUNDINGS = {"planner", "checkpoint", "watchdog", "report", "cli", "inputs", "prepare", "build", "run", "launch"}


def imports_of(part):
    """The top-level names in the package that a file or folder imports, also inside functions."""
    found = set()
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                found |= {start + alias.name for alias in node.names}
    assert found
    return {name.split(".")[1] for name in found if name.startswith("minirl.")}


@pytest.mark.parametrize(("depth", "part"), [(depth, part) for depth, layer in enumerate(LAYERS) for part in layer])
def test_the_core_imports_only_what_lies_below_it(depth, part):
    assert imports_of(part) <= {part, *HELPERS, *(below for layer in LAYERS[:depth] for below in layer)}


@pytest.mark.parametrize("part", sorted(HELPERS))
def test_nor_do_its_helpers_bring_in_what_surrounds_it(part):
    assert not imports_of(part) & SURROUNDINGS


@pytest.mark.parametrize("loop", ["rl", "supervised"])
def test_the_loops_know_only_the_run_and_its_log(loop):
    assert imports_of(loop) & SURROUNDINGS <= {"run", "report"}


def test_only_one_file_uses_private_names_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._[a-z]|\._local_tensor\b|\._spec\b")
    assert [path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text())] == ["private_torch.py"]
