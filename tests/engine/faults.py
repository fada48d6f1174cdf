"""Jobs with a planted fault, as a test sees them. `faulty.py` is what their ranks run."""

import re

from tests.jobs import wait_until

STALL_SECONDS = 6
FLAGS = ["--run.steps", "6", "--run.save-every", "1", "--loss.kl-coef", "0.1", "--system.micro-batch-tokens", "40"]
BUSY = f"--system.gather block --system.reduce micro_batch --system.stall-seconds {STALL_SECONDS}".split()


class Fault:
    def __init__(self, recipe, rank, fault, place, *flags):
        self.folder, self.marker = recipe.parent / "run", recipe.parent / "marker"
        run = recipe, "--run.dir", self.folder, *FLAGS, *BUSY, *flags
        self.program = "-m", "tests.engine.faulty", rank, fault, place, self.marker, *run

    def struck(self):
        """When, and in which process."""
        wait_until(lambda: self.marker.exists() and self.marker.read_text().endswith("\n"))
        when, pid = self.marker.read_text().split()
        return float(when), int(pid)

    def assert_ended_in_time(self, *jobs):
        for job in jobs:
            assert job.code != 0
            assert job.ended - self.struck()[0] < STALL_SECONDS + 45


def verdicts(*jobs):
    return re.findall(r"^rank \d+ .* in \w+ at step \d+$", "".join(job.output for job in jobs), re.MULTILINE)
