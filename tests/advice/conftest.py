"""Commands run in a folder that has the tiny model and its recipe. `cases.py` says what a case is."""

import shlex
import shutil

import pytest
import torch

from minirl.cli import main
from tests import tiny
from tests.advice.cases import TOOLS_TEMPLATE, write


@pytest.fixture(scope="session")
def other_models(tmp_path_factory):
    path = tmp_path_factory.mktemp("others")
    for_tools = tiny.write_model(path / "for-tools")
    (for_tools / "chat_template.jinja").write_text(TOOLS_TEMPLATE)
    return {
        "for_tools": for_tools,
        "mistral": tiny.write_model(path / "mistral", "mistral"),
        "judge": tiny.write_reward_model(path / "judge"),
        "other": tiny.write_model(path / "other", spread=0.2),
        "foreign": tiny.write_model(path / "foreign", words=tiny.WORDS[::-1]),
    }


@pytest.fixture
def run(folder, other_models, tmp_path, monkeypatch):
    """Runs a command line in a folder that has the tiny model and its recipe."""
    shutil.copytree(folder, tmp_path / "model")
    tiny.write_recipe(tmp_path, "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    return lambda line: main(shlex.split(line.format(**other_models)))


@pytest.fixture
def refusal(run, capsys):
    """Runs a command line that has to fail, and gives its error."""

    def refusal(line):
        with pytest.raises(SystemExit, match=r"^1$"):
            run(line)
        return capsys.readouterr().err

    return refusal


@pytest.fixture
def follow(run, refusal, capsys):
    """Provokes a case's advice, makes the change, runs the command again, and gives what it printed."""

    def follow(line, files, advice, change):
        write(files)
        assert advice in refusal(line)
        for part in change if isinstance(change, list) else [change]:
            if isinstance(part, dict):
                write(part)
            elif isinstance(part, tuple):
                assert part[0] in line
                line = line.replace(*part)
            else:
                line += f" {part}"
        run(line)
        return capsys.readouterr().out

    return follow
