import os
import pty
import re
import subprocess
import sys
import termios
import threading
import time

import pytest

from minirl.report.bars import _draw
from minirl.report.reporter import Health
from minirl.report.step_line import step_lines
from minirl.utils.phases import phase, watched_by
from minirl.watchdog.progress import progress
from tests import tiny

FINE = {"flat_fraction": 0.5, "truncated_fraction": 0.5, "entropy": 1.0, "logprob_gap": 0.02, "staleness": 0}


@pytest.mark.parametrize(
    ("sign", "setting"),
    [
        ({"flat_fraction": 0.6}, "rollout.group_size"),
        ({"truncated_fraction": 0.6}, "rollout.max_new_tokens"),
        ({"entropy": 0.05}, "loss.entropy_coef"),
        ({"logprob_gap": 0.06}, "system.dtype"),
        ({"logprob_gap": 0.06, "staleness": 1}, "rollout.max_staleness"),
    ],
)
def test_a_lasting_sign_is_told_once_with_its_setting(sign, setting):
    health = Health()
    assert not any(health.warnings(FINE) for _ in range(10))
    [warning] = [warning for _ in range(10) for warning in health.warnings(FINE | sign)]
    assert setting in warning


def test_a_zero_gradient_is_put_down_to_its_cause_and_the_advice_works(train, capsys):
    def notes(*flags, name):
        train("--run.steps", 2, "--data.eval", *flags, name=name)
        return re.findall(r"the gradient is 0\. (.*)", capsys.readouterr().out)

    diverged = "Have the weights diverged? If so, go back to a checkpoint with run.resume_from and a lower optim.lr."
    assert notes("--optim.lr", 1e6, name="diverged") == [diverged]
    assert notes("--optim.lr", 1e-3, name="anew") == []
    dropping = notes("--loss.truncated", "drop", "--rollout.max-new-tokens", 1, name="dropping")
    assert set(dropping) == {f"Does loss.truncated drop every episode? {diverged}"}


def test_a_file_gets_plain_lines_with_a_sample_now_and_then_and_warnings(train, capsys):
    train("--run.steps", 5, "--run.show-sample-every", 3, "--rollout.max-new-tokens", 2)
    printed = capsys.readouterr()
    assert printed.out.count("\n  completion  '") == 2 and "of the completions were cut off" in printed.out
    assert "\r" not in printed.out + printed.err and "\x1b" not in printed.out + printed.err


def test_the_step_line_has_the_share_cut_off_and_each_of_several_functions():
    metrics = {"step": 2, "reward": 0.5, "truncated_fraction": 0.25, "rewards/math": 0.125, "rewards/math/digits": 3}
    assert step_lines(metrics, 10) == ["step  2/10  reward 0.500  cut off 25%"]
    metrics |= {"rewards/format": 0.375, "reward_failures": 1}
    assert step_lines(metrics, 10) == ["step  2/10  reward 0.500 (1 failed) [math 0.125, format 0.375]  cut off 25%"]
    line, below = step_lines(metrics | {"rewards/a_rather_long_name_for_a_function": 0}, 10)
    assert line == "step  2/10  reward 0.500 (1 failed)  cut off 25%"
    assert below == "rewards     math 0.125, format 0.375, a_rather_long_name_for_a_function 0.000"


def test_a_terminal_gets_bars(recipe, tmp_path):
    (tmp_path / "slow.py").write_text("import time\ndef f(completion): time.sleep(0.1); return len(completion)")
    flags = "--run.dir", tmp_path / "run", "--reward.functions", f"{tmp_path}/slow.py:f", "--data.eval"
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    command = [sys.executable, "-m", "minirl", "train", recipe, *flags]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, cwd=tiny.ROOT) as job:
        os.close(theirs)
        shown = b""
        while b"The trained model is in" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert job.returncode == 0
    assert re.search(r"steps +67% \|.*\| 2/3, 00:\d\d left", shown.decode())


def test_the_time_left_follows_from_the_steps_so_far(capsys):
    closing = threading.Event()
    (drawing := threading.Thread(target=_draw, args=(closing,))).start()
    with watched_by(progress), phase("steps", total=60) as steps:
        time.sleep(2)
        steps.tick()
        time.sleep(0.6)
    closing.set()
    drawing.join()
    minutes, seconds = re.search(r"1/60, (\d+):(\d+) left", capsys.readouterr().err).groups()
    assert 60 * int(minutes) + int(seconds) > 59
