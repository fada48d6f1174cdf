import multiprocessing.dummy
from types import SimpleNamespace


def test_prompts_are_drawn_from_every_format(run_script, folder):
    threads = SimpleNamespace(get_context=lambda method: multiprocessing.dummy)  # a new process would import torch
    outcome = run_script("large_data", "--rows", 50, "--model", folder, multiprocessing=threads)
    formats = ["csv", "json", "jsonl", "jsonl.gz", "parquet"]
    assert [line["file"] for line in outcome.lines] == [f"rows.{suffix}" for suffix in formats]
    assert all(line.keys() == {"file", "file_mib", "seconds", "memory_mib"} for line in outcome.lines)
