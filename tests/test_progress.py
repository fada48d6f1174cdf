import pytest
import torch

from minirl.progress import Progress


@pytest.mark.gpu
def test_work_counts_only_once_the_card_has_finished_it():
    progress, result = Progress(), torch.zeros(1, device="cuda")
    torch.cuda._sleep(3 * 10**9)  # clock cycles: a second or two
    progress.tick(result)
    assert progress.finished_ticks() == 0
    torch.cuda.synchronize()
    assert progress.finished_ticks() == 1
