"""What the tests' own process and its forks leave out of a run. A test that starts a new interpreter gets all of it."""

import functools
import gc
import os

from minirl.report import speed
from minirl.report.reporter import Reporter
from tests import forked_workers


def take():
    Reporter.draw_curves = lambda self: None  # they take longer to draw than a tiny run takes to train
    speed._matmul_flops = functools.cache(speed._matmul_flops)  # or each of a thousand runs would measure the machine
    os.fsync = lambda descriptor: None  # only a power cut would show the difference
    gc.set_threshold(20_000)
    forked_workers.install()
