"""Where an error advises a change, that change is made, and the same command then goes on.

A case is a command, the files that it finds, its advice, and the changes that follow the advice, each of which is
enough. A change is further flags, a pair of old and new text in the command, files to write, or a list of those.
For a file, a dict changes keys of its JSON, and None deletes it.
"""

import json
import re
from pathlib import Path

import pytest

from tests import tiny

PREVIEW = "preview --model.path model --data.train"
ROWS, CSV = f"{PREVIEW} a.jsonl", f"{PREVIEW} a.csv"
SFT = f"{ROWS} --algorithm sft"
PLAN = "plan --model.path model --data.max-prompt-tokens 20 --rollout.max-new-tokens 20"
SCORE = "score a.jsonl --reward.workers 1"
EVAL = "eval tiny.toml --rollout.max-new-tokens 2"
TRAIN = "train tiny.toml --run.steps 1 --rollout.max-new-tokens 2 --data.eval"
JUDGED = f"{TRAIN} --reward.functions --reward.model {{judge}}"  # with no function, no worker has to start
TEMPLATE = "model/chat_template.jinja"
TOOLS_TEMPLATE = (
    "{{ tools }} {% for m in messages %}{{ m.role }} w1{{ m.content }}" + tiny.CALLS + " <end> {% endfor %}"
)
TOOL = "def f(key: int): ..."


def rows(*lines):
    return {"a.jsonl": "".join(json.dumps(line) + "\n" for line in lines)}


def chat(*roles):
    return [{"role": role, "content": f"w{10 + place}"} for place, role in enumerate(roles)]


def only(role):
    """Return a template that leaves out the messages of every role that does not pass this test."""
    return TOOLS_TEMPLATE.replace("in messages", f"in messages if m.role {role}")


SHORT, LONG = {"prompt": "w9", "completion": "w10"}, {"prompt": "w9 " * 505, "completion": "w10 " * 9}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}


def write(files):
    for name, content in files.items():
        path = Path(name)
        path.parent.mkdir(exist_ok=True)
        if content is None:
            path.unlink()
        elif isinstance(content, dict):
            path.write_text(json.dumps(json.loads(path.read_text()) | content))
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())


def each_change(cases):
    """Give a test each change of each case."""
    params = [
        pytest.param(line, files, advice, change, id=re.sub(r"\W+", "-", advice)[:40])
        for line, files, advice, changes in cases
        for change in changes
    ]
    return pytest.mark.parametrize(("line", "files", "advice", "change"), params)
