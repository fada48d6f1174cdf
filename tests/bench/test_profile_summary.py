import json


def test_kernels_that_overlap_count_once_in_the_busy_share(run_script, tmp_path):
    events = [  # category, name, start and length in seconds
        ("user_annotation", "step", 0, 10),
        ("cpu_op", "aten::mm", 0, 9),
        ("kernel", "gemm", 6, 1),
        ("kernel", "gemm", 1, 3),
        ("gpu_memcpy", "copy", 3, 2),
        ("kernel", "norm", 2, 1),
    ]
    trace = [{"cat": kind, "name": name, "ts": start * 1e6, "dur": span * 1e6} for kind, name, start, span in events]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": trace}))
    summary = json.loads(run_script("profile_summary", tmp_path / "trace.json").stdout)
    assert summary == {"traced_seconds": 10, "busy": 0.5, "kernels": {"gemm": 4, "copy": 2, "norm": 1}}
