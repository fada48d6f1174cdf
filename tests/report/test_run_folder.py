import json

from minirl.report.console import say
from minirl.report.run_folder import RunFolder

AWKWARD = 'é字 "\\ \n\r\x00\x1b[2J\x85\u2028\u2029\ud83d'


def test_any_text_stays_one_line_of_strict_json(tmp_path):
    RunFolder(tmp_path).log_samples([{"text": AWKWARD, "values": [float("nan"), 1.5]}])
    [line] = (tmp_path / "samples.jsonl").read_text(encoding="utf-8").splitlines()
    assert json.loads(line) == {"text": AWKWARD, "values": [None, 1.5]}
    assert "é字" in line


def test_text_cannot_drive_the_terminal(capsys):
    say("é\x1b[2J\r\x9b\ud83d\nnext")
    assert capsys.readouterr().out == "é\\x1b[2J\\r\\x9b\\ud83d\nnext\n"
