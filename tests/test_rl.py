"""Whole runs on one rank."""

import gc
import json
import shutil
import weakref

import pytest
import torch

from minirl.engine.ranks import Ranks
from minirl.engine.sharded import ShardedModel
from minirl.watchdog.progress import progress
from tests import plain, tiny


@pytest.mark.parametrize(
    "flags",
    [
        "--reward.functions {here}/reward.py:by_row --system.micro-batch-tokens 40",
        "--loss.kl-coef 0.5 --rollout.temperature 0.7 --rollout.top-k 20 --system.activation-checkpointing 1",
        "--loss.average sequence --reward.truncation-penalty 0.3 --optim.weight-decay 0.5 --optim.betas 0.8 0.9",
        "--loss.average constant --loss.truncated drop --optim.max-grad-norm 0.01",
    ],
)
def test_a_run_equals_the_plain_loop_on_transformers(train, folder, tmp_path, flags):
    run = train(*flags.format(here=tmp_path).split())
    run.assert_follows(plain.replay(run, folder), folder)
    assert max(line["logprob_gap"] for line in run.steps) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        "--system.gather update --system.reduce update --system.micro-batch-tokens 60",
        "--system.gather block --system.reduce micro_batch --system.micro-batch-tokens 60",
        "--system.gather block --system.reduce update --system.activation-checkpointing all",
        "--system.gather update --system.reduce micro_batch --system.micro-batch-tokens 1",
    ],
)
def test_a_run_on_the_gpu_equals_the_plain_loop_on_transformers(train, folder, flags):
    torch.compiler.reset()
    common = "--loss.kl-coef 0.1 --rollout.temperature 0.7 --run.export-dtype float32"
    run = train(*f"{common} {flags}".split(), device="cuda")
    run.assert_follows(plain.replay(run, folder), folder, "cuda")
    assert max(line["logprob_gap"] for line in run.steps) < 5e-2


def test_a_toy_reward_is_learned(train, device):
    flags = "--run.steps 25 --rollout.group-size 8 --rollout.max-new-tokens 10 --optim.lr 3e-3"
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):  # decoding, and training
        run = train(*flags.split(), device=device)
    assert run.steps[0]["reward"] < 0.65
    assert min(run.steps[-1]["reward"], run.steps[-1]["eval_reward"]) > 0.9


def test_the_run_folder(train, capsys):
    run = train("--run.eval-every", 2, "--run.log-samples", 5)
    names = ".lock checkpoints config.toml eval_samples.jsonl metrics.jsonl model samples.jsonl schedule.txt"
    assert sorted(path.name for path in run.path.iterdir()) == names.split()
    assert [(line["step"], "eval_reward" in line) for line in run.metrics] == [(0, 1), (1, 0), (2, 1), (3, 1)]
    promised = {"loss", "grad_norm", "lr", "seconds", "reward", "entropy", "completion_tokens", "logprob_gap"}
    assert all(promised <= line.keys() for line in run.steps)
    assert [sample["step"] for sample in run.samples] == [1] * 5 + [2] * 5 + [3] * 5
    for sample in run.samples:
        ids = sample["completion_ids"]
        assert sample["prompt"].split() == [tiny.WORDS[token] for token in sample["prompt_ids"]]
        assert sample["completion"].split() == [tiny.WORDS[token] for token in ids if token != tiny.END]
        assert sample["reward"] == sum(token % 2 == 0 for token in ids) / len(ids)
    assert f"step 3/3  reward {run.steps[-1]['reward']:.3f}" in capsys.readouterr().out


def test_config_toml_repeats_the_run_and_another_seed_does_not(train, recipe, folder):
    first = train("--rollout.top-p", 0.9, "--run.seed", 5)
    shutil.copy(first.path / "config.toml", recipe)
    again, other = train(name="again"), train("--run.seed", 6, name="other")
    assert again.samples == first.samples != other.samples
    assert torch.equal(again.change_from(folder), first.change_from(folder))


def test_evaluation_scores_each_held_out_row_once(train, tmp_path):
    rows = [{"prompt": "w9", "kind": value} for value in (1, 20, 300)]
    held_out = tiny.write_rows(tmp_path / "held.jsonl", rows)
    run = train(*write_reward(tmp_path, "kind if isinstance(kind, int) else 0"), "--data.eval", held_out)
    assert (run.metrics[0]["eval_reward"], run.metrics[-1]["eval_reward"]) == (107, 107)


def test_a_model_that_diverged_stops_the_run(train, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        train("--optim.lr", 1e30)
    assert "not finite" in capsys.readouterr().err


def test_evaluating_does_not_change_training(train):
    assert train("--run.eval-every", 1).samples == train("--data.eval", name="without").samples


def test_sampling_settings_in_the_models_folder_are_ignored(train, unbroken, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    settings = {"do_sample": True, "top_k": 1, "repetition_penalty": 3.0, "temperature": 0.1}
    (copy / "generation_config.json").write_text(json.dumps(settings))
    assert train("--model.path", copy).samples == unbroken().samples


def test_sampled_ids_are_trained_on_though_their_text_encodes_to_others(train, unbroken, folder, tmp_path, edit_json):
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit_json(copy / "tokenizer.json", decoder={"type": "Fuse"})  # "w9" and "w10" now decode to "w9w10"
    run = train("--model.path", copy)
    assert " " not in run.samples[0]["completion"]
    assert torch.equal(run.change_from(folder), unbroken().change_from(folder))


def test_small_updates_to_a_bf16_checkpoint_accumulate(train, tmp_path, device):
    start = tiny.write_model(tmp_path / "bf16", dtype=torch.bfloat16)
    flags = "--model.path", start, "--optim.lr", 1e-6, "--run.export-dtype", "float32"
    change = train(*flags, device=device).change_from(start).abs()
    assert (change > 0).float().mean() > 0.9
    assert 2.5e-6 < change.max() < 3.5e-6


def write_reward(tmp_path, body):
    (tmp_path / "other.py").write_text(f"def f(completion, kind):\n    return {body}\n")
    return "--reward.functions", f"{tmp_path}/other.py:f"


@pytest.mark.parametrize(
    ("body", "said"),
    [("0.1", "scored 0.1, so every group is flat"), ("None", "no episode has a reward"), ("0", "Every reward is 0")],
)
def test_a_step_with_nothing_to_learn_completes_and_says_why(train, folder, tmp_path, capsys, body, said):
    run = train(*write_reward(tmp_path, body))
    assert len(run.steps) == 3
    assert not run.change_from(folder).any()
    output = capsys.readouterr().out
    assert said in output
    assert "every gradient was 0" in output and "waste" not in output
    assert (f"completion = {run.samples[0]['completion']!r}" in output and "kind = '" in output) == (body != "0.1")


def test_dropped_failures_are_counted_and_the_first_traceback_is_shown(train, tmp_path, capsys):
    run = train(*write_reward(tmp_path, "1 / (len(completion) % 3)"), "--reward.on-failure", "drop")
    failed = [sample for sample in run.samples if len(sample["completion"]) % 3 == 0]
    assert sum(line["reward_failures"] for line in run.steps) == len(failed) > 1
    assert {(sample["reward"], sample["advantage"]) for sample in failed} == {(None, None)}
    assert capsys.readouterr().out.count("ZeroDivisionError") == 1


def test_a_function_that_always_fails_stops_the_run(train, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        train(*write_reward(tmp_path, "1 / 0"))
    message = capsys.readouterr().err
    assert "other.py:f failed on all" in message
    assert 'other.py", line 2' in message
    assert len(train().steps) == 3  # it left nothing to protect, so the folder can be used


def test_several_non_finite_gradients_in_a_row_stop_the_run(train, monkeypatch, capsys):
    run = ShardedModel.run
    monkeypatch.setattr(ShardedModel, "run", lambda *arguments: [run(*arguments)[0] * torch.nan])
    with pytest.raises(SystemExit, match=r"^1$"):
        train("--run.steps", 10)
    assert "not finite in 3 updates in a row" in capsys.readouterr().err


def test_old_garbage_is_collected_only_in_steps_that_all_ranks_know(train, monkeypatch, request):
    def note(phase, info):
        if (phase, info["generation"]) == ("start", 2) and progress.step and progress.phase != "finish":
            steps.append(progress.step)

    steps, usual = [], gc.get_threshold()
    monkeypatch.setattr("minirl.run._COLLECT_GARBAGE_EVERY", 2)
    request.addfinalizer(lambda: (gc.callbacks.remove(note), gc.set_threshold(*usual)))
    gc.freeze()
    gc.collect()  # with so few old objects, Python would look at them all the time
    gc.set_threshold(100, 1, 1)
    gc.callbacks.append(note)
    train("--run.steps", 5)
    assert steps == [2, 4]
    assert gc.get_threshold() == (100, 1, 1)


def test_a_steps_tokens_are_freed_before_the_next_steps_arrive(train, monkeypatch):
    earlier, still_held, exchange = [], [], Ranks.exchange

    def noting(ranks, episodes):
        still_held.append(sum(reference() is not None for reference in earlier))
        episodes = exchange(ranks, episodes)
        earlier.append(weakref.ref(episodes.logprobs))
        return episodes

    monkeypatch.setattr(Ranks, "exchange", noting)
    train("--data.eval")
    assert still_held == [0, 0, 0]


def test_on_one_rank_a_gradient_that_goes_astray_is_an_error(train, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "register_post_accumulate_grad_hook", lambda *_: None)
    with pytest.raises(AssertionError, match="No gradient reached"):
        train("--run.steps", 1, "--data.eval")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_that_has_ended_leaves_no_weights_in_memory(train, dtype):
    counts = []
    for name in "ab":
        train("--run.steps", 1, "--data.eval", "--system.dtype", dtype, name=name)
        gc.collect()
        counts.append(sum(type(thing) is torch.nn.Parameter for thing in gc.get_objects()))
    assert counts[1] <= counts[0]
