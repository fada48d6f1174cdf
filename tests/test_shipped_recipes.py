"""Every shipped recipe runs, shrunk to a tiny model. Those in configs/reported do so in `test_levers.py`."""

import http.server
import json
import runpy
import shutil
import threading

import pytest
import torch

from minirl.cli import main
from tests import tiny
from tests.rollout.test_environment import parts_of

CONFIGS = tiny.ROOT / "configs"
SHRUNK = "--run.steps 2 --rollout.prompts-per-step 4 --rollout.max-new-tokens 12 --reward.workers 1"
RECIPES = {path.stem for path in CONFIGS.rglob("*.toml") if path.parent.name != "reported"}
TESTED_BELOW = {"countdown", "search-r1", "judge", "sentiment", "guess"}
KEY = "sk-0123456789abcdefghij"


@pytest.fixture
def shipped(folder, tmp_path, monkeypatch):
    def run(name, *flags, model=folder):
        main(["train", name, "--model.path", str(model), *SHRUNK.split(), *map(str, flags)])
        return tiny.Run(tmp_path / "runs" / name)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.chdir(tmp_path)
    return run


def model_with(words, path):
    """The tiny model, in which these words replace others."""
    return tiny.write_model(path, words=tiny.WORDS[: -len(words)] + words)


@pytest.mark.parametrize("name", sorted(RECIPES - TESTED_BELOW))
def test_a_recipe_runs(shipped, folder, tmp_path, name):
    model = shutil.copytree(folder, tmp_path / "model")
    flags = []
    if (CONFIGS / "gsm8k" / f"{name}.toml").exists():
        tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "w10", "answer": "6 * 3 = 18\n#### 18"}] * 4)
        flags = ["--data.train", "rows.jsonl", "--data.eval", "rows.jsonl"]
    if name == "calculator":
        (model / "chat_template.jinja").write_text("{{ tools }} " + tiny.TEMPLATE_WITH_CALLS)
        flags = ["--environment.workers", 1]
    run = shipped(name, *flags, model=model)
    assert len(run.steps) == 2 and all(step["loss"] is not None for step in run.steps)
    assert not any(step.get("reward_failures") for step in run.steps)


def test_sentiment_runs(shipped, tmp_path):
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}, "num_labels": 2}
    tiny.write_reward_model(tmp_path / "distilbert/distilbert-base-uncased-finetuned-sst-2-english", **labels)
    assert all(0 < step["reward"] < 1 and not step["reward_failures"] for step in shipped("sentiment").steps)


def test_countdown_goes_on_from_its_prefill_and_stops_at_the_answers_end(shipped, tmp_path):
    run = shipped("countdown", "--data.eval", model=model_with(["<answer>", "</answer>"], tmp_path / "model"))
    assert all(sample["prompt"].endswith("<unk> <think>") for sample in run.samples)
    stopped = [sample for sample in run.samples if "</answer>" in sample["completion"]]
    assert stopped and all(x["completion"].endswith("</answer>") and x["finish"] == "stop" for x in stopped)
    assert not any(step["reward_failures"] for step in run.steps)


def test_countdowns_puzzles_and_rewards():
    task = runpy.run_path(CONFIGS / "countdown/countdown.py")
    train, held_out = ({tuple(sorted(row["numbers"])) for row in task[name]()} for name in ("train_rows", "eval_rows"))
    assert train.isdisjoint(held_out) and len(held_out) > 200
    answers = {"6 / (1 - 3 / 4)": 1, "6 * 4": 0, "6 * 4 * 1 ** 3": 0, "24": 0, "6 / (4 - 3 - 1)": 0, "6 * 4 * (1": 0}
    for answer, reward in answers.items():
        completion = f"So.</think>\n<answer> {answer} </answer>"
        assert (task["solved"](completion, [1, 3, 4, 6], 24), task["well_formed"](completion)) == (reward, 1)
    assert task["solved"]("<answer>6 / (1 - 3 / 4)</answer>", [1, 3, 4, 6], 24) == 0  # its reasoning is still open


def test_search_r1_takes_no_text_of_the_models_for_a_passage_and_trains_on_none(shipped, tmp_path):
    words = ["<search>", "</search>", "<information>", "</information>", "<answer>", "</answer>", "river"]
    words.append("<search>Ulmere</search>")  # so that a random model often searches
    model = model_with(words, tmp_path / "model")
    flags = "--rollout.max-new-tokens 300 --environment.workers 1 --run.steps 1 --run.log-samples 99 --data.eval"
    run, tokenizer = shipped("search-r1", *flags.split(), model=model), tiny.tokenizer_of(model)
    passages, forged, searches = runpy.run_path(CONFIGS / "search-r1/search.py")["PASSAGES"], 0, 0
    for sample in run.samples:
        parts, turns = parts_of(sample), [message["content"] for message in sample["turns"]]
        for turn, reply, ids in zip(turns[::2], turns[1::2], parts[1::2], strict=False):
            found = reply.strip().removeprefix("<information>").removesuffix("</information>").split("\n")
            assert turn.endswith("</search>") and len(found) == 3 and set(found) <= set(passages)
            assert ids == tokenizer.encode(reply, add_special_tokens=False)
            searches += 1
        written = " ".join(turns[::2])
        assert not written.partition("<information>")[2]  # the model never gets to write a passage of its own
        forged += written.endswith("<information>")
    assert forged and searches
    trained = sum(len(turn) for sample in run.samples for turn in parts_of(sample)[::2])
    assert run.steps[0]["completion_tokens"] == trained and run.steps[0]["logprob_gap"] < 1e-5


def test_search_r1s_questions_can_be_answered_from_its_corpus():
    task = runpy.run_path(CONFIGS / "search-r1/search.py")
    for row in map(json.loads, (CONFIGS / "search-r1/eval.jsonl").read_text().splitlines()):
        found = task["search"](f"<search>{row['question']}</search>")
        river = found.partition("on the river ")[2].partition(".")[0]
        assert row["answer"] in found + task["search"](f"<search>{river} flows</search>")
        assert task["exact_match"](f"<answer> The {row['answer'].upper()}. </answer>", row["answer"]) == 1
        assert task["exact_match"](f"<answer>{row['answer']} or 5</answer>", row["answer"]) == 0


class Judge(http.server.BaseHTTPRequestHandler):
    """It rates an answer by its words. It refuses one of twelve words, with a message that quotes the key."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        words = len(json.loads(request["messages"][1]["content"])["answer"].split())
        reply = {"choices": [{"message": {"content": f"{min(words, 10) or 'No rating'}."}}]}
        is_allowed = words != 12 and self.headers["Authorization"] == f"Bearer {KEY}"
        body = json.dumps(reply if is_allowed else {"error": self.headers["Authorization"]}).encode()
        self.send_response(200 if is_allowed else 401)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def test_the_judge_is_asked_over_http_and_its_key_is_stored_nowhere(shipped, monkeypatch, capsys):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(SystemExit):
        shipped("judge")
    assert "Set OPENAI_BASE_URL" in capsys.readouterr().err

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        run = shipped("judge", "--run.steps", 1, "--data.eval")
        server.shutdown()
    for sample in run.samples:
        words = len(sample["completion"].split())
        assert sample["reward"] == (None if words == 12 else pytest.approx((min(max(words, 1), 10) - 1) / 9))
    assert 0 < run.steps[0]["reward_failures"] < len(run.samples)
    stored = b"".join(path.read_bytes() for path in run.path.rglob("*") if path.is_file())
    assert b"the status 401" in stored and KEY.encode() not in stored and KEY not in "".join(capsys.readouterr())


def test_a_tiny_model_learns_to_guess_from_the_hints(shipped, tmp_path):
    model = tiny.write_model(tmp_path / "model", words=[*tiny.SPECIALS, "1", "2", "3", "higher", "lower"])
    tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Play.", "highest": 3, "tries": 2}] * 100)
    flags = "--data.train rows.jsonl --data.eval rows.jsonl --optim.lr 1e-3 --run.steps 60 --environment.workers 1"
    run = shipped(
        "guess", *flags.split(), "--rollout.prompts-per-step", 16, "--rollout.max-new-tokens", 16, model=model
    )
    assert run.metrics[0]["eval_reward"] < 0.5
    assert run.metrics[-1]["eval_reward"] > 0.9  # with no use of the hint, two tries win two games in three
