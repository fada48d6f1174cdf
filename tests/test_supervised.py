"""Whole runs of SFT and of reward models, on one rank."""

import json
import logging
import shutil

import pytest
import torch
import transformers

from minirl.cli import main
from minirl.data import dataset
from minirl.data.examples import Examples
from tests import plain, tiny


@pytest.fixture
def drawn(monkeypatch):
    """The rows of each step."""
    steps, read = [], Examples.read

    def recording(*arguments):
        steps.append([example.row.columns for example in read(*arguments)])
        return read(*arguments)

    monkeypatch.setattr(Examples, "read", recording)
    return steps


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("algorithm", ["sft", "reward_model"])
def test_a_run_equals_the_plain_loop_on_transformers(train, folder, tmp_path, drawn, device, algorithm):
    flags = "--system.micro-batch-tokens 45 --optim.schedule cosine --run.export-dtype float32"
    run = train(*tiny.supervised(algorithm, tmp_path).split(), *flags.split(), device=device)
    held_out = read_rows(tmp_path / f"{algorithm}-eval.jsonl")
    run.assert_follows(plain.replay_supervised(run, folder, drawn, held_out), folder, device)
    assert min(line["micro_batches"] for line in run.steps) > 1


@pytest.mark.parametrize("algorithm", ["sft", "reward_model"])
def test_a_step_whose_rows_are_all_dropped_makes_no_update(train, tmp_path, monkeypatch, algorithm):
    monkeypatch.setattr(dataset, "READ_WHOLE_UP_TO", 0)
    kept = {"prompt": "w1", "completion": "w2", "chosen": "w20", "rejected": "w30"}
    dropped = {"messages": [{"role": "user", "content": "w1"}], "chosen": "w2", "rejected": "w2"}
    rows = tmp_path / "mostly-dropped.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in [kept, dropped, dropped, dropped]))
    run = train(*f"--algorithm {algorithm} --data.train {rows} --data.eval --data.tokens-per-step 1".split())
    assert [line["loss"] is None for line in run.steps] == [not line["tokens"] for line in run.steps]
    assert 0 < sum(line["loss"] is None for line in run.steps) < len(run.steps)
    assert all(weight.isfinite().all() for weight in tiny.weights_of(run.path / "model").values())


def test_sft_learns_a_toy_task(train, tmp_path):
    flags = "--run.epochs 3 --optim.lr 3e-3 --run.eval-every 5 --run.keep-best 1 --run.keep-checkpoints 1"
    run = train(*tiny.supervised("sft", tmp_path).split(), *flags.split())
    assert run.metrics[0]["eval_loss"] > 3.5
    assert run.metrics[-1]["eval_loss"] < 1.8  # the five words that the assistant says, guessed evenly, give 1.61
    best = min((line for line in run.steps if "eval_loss" in line), key=lambda line: line["eval_loss"])
    main(["export", str(run.path), "--step", "best"])
    assert (run.path / f"model-step-{best['step']}").exists()


@pytest.mark.parametrize("pad", [tiny.END, None])
def test_a_reward_model_learns_and_scores_the_same_in_transformers(train, tmp_path, monkeypatch, caplog, pad):
    source = tiny.write_model(tmp_path / "source", "llama", pad_token_id=pad)
    run = train(*tiny.supervised("reward_model", tmp_path).split(), "--run.epochs", 3, "--model.path", source)
    assert run.metrics[0]["eval_accuracy"] < 0.8
    assert run.metrics[-1]["eval_accuracy"] == 1

    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model, report = load(run.path / "model", output_loading_info=True)
    assert not any(report.values())
    assert not caplog.records
    conversations = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[column]}]
        for row in read_rows(tmp_path / "reward_model-eval.jsonl")
        for column in ("chosen", "rejected")
    ]
    batch = tiny.tokenizer_of(run.path / "model").apply_chat_template(conversations, padding=True, return_tensors="pt")
    chosen, rejected = model(**batch).logits.view(-1, 2).T
    assert run.metrics[-1]["eval_loss"] == pytest.approx(-(chosen - rejected).sigmoid().log().mean().item(), rel=1e-4)

    main(["export", str(run.path), "--output", str(tmp_path / "out")])
    files = [
        {file.name: file.read_bytes() for file in path.iterdir()} for path in (tmp_path / "out", run.path / "model")
    ]
    assert files[0] == files[1]


def test_the_whole_pipeline_raises_the_reward_that_it_learned(train, tmp_path):
    sft = train(*tiny.supervised("sft", tmp_path).split(), "--run.steps", 1, name="sft").path / "model"
    judge = train(
        *tiny.supervised("reward_model", tmp_path).split(), "--run.epochs", 3, "--model.path", sft, name="judge"
    )
    flags = f"""--algorithm ppo --model.path {sft} --reward.model {judge.path}/model --reward.functions --run.steps 15
        --critic.path reward_model --critic.lr 1e-3 --rollout.group-size 8 --rollout.max-new-tokens 8 --optim.lr 3e-3"""
    run = train(*flags.split())

    def even(step):
        ids = [token for sample in run.samples if sample["step"] == step for token in sample["completion_ids"]]
        words = [token for token in ids if token != tiny.END]  # or the share would follow the completions' length
        return sum(token % 2 == 0 for token in words) / len(words)

    assert run.steps[-1]["reward"] > run.steps[0]["reward"] + 1
    assert even(15) > even(1) + 0.2  # which is what the pairs prefer


def test_epochs_show_each_row_so_many_times_and_a_fraction_is_held_out(train, tmp_path, drawn, capsys):
    flags = *tiny.supervised("sft", tmp_path).split(), "--data.eval", "--data.eval-fraction", 0.25
    run = train(*flags, "--run.epochs", 2)
    seen = [json.dumps(row) for step in drawn for row in step]
    assert (len(seen), len(set(seen))) == (60, 30)
    held_out = [row for row in read_rows(tmp_path / "sft.jsonl") if json.dumps(row) not in seen]
    expected = plain.likelihood(tiny.load_reference(run.path / "model"), None, held_out)["loss"].item()
    assert (run.steps[-1]["epoch"], run.steps[-1]["eval_loss"]) == (2, pytest.approx(expected, rel=1e-4))

    train(*flags, "--run.epochs", 2)
    assert "already finished" in capsys.readouterr().out
    assert train(*flags, "--run.epochs", 3).steps[-1]["epoch"] == 3
    assert len(train("--run.epochs", 1.5, name="rl").steps) == 4  # 15 prompts, at 4 a step


def test_a_base_model_learns_to_stop_at_the_templates_end_of_turn(train, folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "source")
    (source / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{{ eos_token }}", "</think>"))
    run = train(*tiny.supervised("sft", tmp_path).split(), "--model.path", source)
    output = tiny.load_reference(run.path / "model").generate(
        torch.tensor([[0]]), max_new_tokens=5, sequence_bias=[[[4], 100.0]]
    )
    assert output.tolist() == [[0, 4]]
