import dataclasses

import pytest

pytestmark = pytest.mark.usefixtures("trl_on_cpu")
FLAGS = "--steps", 2, "--dtype", "float32"


def test_grpo_counts_the_tokens_that_it_samples(load_script, run_script, workloads):
    known = load_script("workload").WORKLOADS
    known["tiny"] = dataclasses.replace(known["tiny"], max_completion=2)
    [result] = run_script("trl_baseline", "tiny", workloads / "tiny", *FLAGS).lines
    assert 16 < result["tokens_per_step"] <= 32  # a step has 16 completions, and few end at their first token
    assert result["seconds_per_step"] > 0


def test_sft_counts_the_packed_tokens(load_script, run_script, workloads, tmp_path):
    workload = load_script("workload")
    (tmp_path / "model").symlink_to(workloads / "tiny/model")
    workload.write_data("sft", workload.Workload("tiny", 1, 1, (4, 6), 2, 4, 0.0), tmp_path / "train.jsonl")
    [result] = run_script("trl_baseline", "sft", tmp_path, *FLAGS, "--micro-batch", 3, SFT_SEQUENCE_TOKENS=16).lines
    assert result["tokens_per_step"] == 3 * result["accumulation"] * 16
    assert result["seconds_per_step"] > 0
