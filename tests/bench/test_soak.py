import math
import time
from types import SimpleNamespace


def test_a_job_outlives_a_kill_and_logs_each_step_once(run_script, workloads):
    # The kill comes at step 11, with no delay. So few steps say nothing about the growth of memory.
    no_delay = SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: None)
    flags = "--steps", 18, "--ranks", 2, "--kill-every", 8, "--folder", workloads
    outcome = run_script("soak", *flags, WINDOW=2, MOST_GROWTH=math.inf, time=no_delay)
    [result] = outcome.lines
    assert result["kills"] == 1
    assert result["finished"] and result["each_step_logged_once"] and result["one_verdict_and_restart_for_each_kill"]
    assert min(result["resident_mib_first_and_last"]) > 0
    assert not outcome.exit


def test_a_run_too_short_to_judge_memory_says_so(run_script, workloads):
    assert "raise --steps" in run_script("soak", "--steps", 1, "--ranks", 1, "--folder", workloads).exit
