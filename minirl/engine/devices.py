"""Which device a rank uses. The ranks settle that through the store, so that all of them start the same backend."""

import os
import socket

import torch

from minirl.engine.rendezvous import Rendezvous


def choose_device(rendezvous: Rendezvous) -> tuple[torch.device, str]:
    """Return this rank's device, and what keeps the job from its GPUs, if anything does.

    With such a problem the ranks still meet, on the CPU, so that one of them can report it for all.
    """
    if not any(rendezvous.gather("gpus", torch.cuda.device_count())):
        return torch.device("cpu"), ""
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    ranks_here = rendezvous.nodes.count(rendezvous.nodes[rendezvous.rank])
    problem = _shortage(ranks_here) or _failure_to_run(device)
    if problems := list(filter(None, rendezvous.gather("gpu problem", problem))):
        return torch.device("cpu"), problems[0]
    return device, ""


def _shortage(ranks_here: int) -> str:
    if not (gpus := torch.cuda.device_count()):
        return (
            f"torch sees no GPU on {socket.gethostname()}, though other nodes have them. "
            "Check the driver, CUDA_VISIBLE_DEVICES and the build of torch there."
        )
    if gpus < ranks_here:
        return f"{socket.gethostname()} has {gpus} GPUs for {ranks_here} ranks. Lower --nproc-per-node."
    return ""


def _failure_to_run(device: torch.device) -> str:
    """Make the GPU this thread's, and run one kernel on it."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        remedy = "Check the driver, and that no other job holds the GPU."
        if "no kernel image" in cause:
            remedy = "Install a build of torch that supports this GPU. For a V100, that is the build for CUDA 12.6."
        return f"torch {torch.__version__} cannot use {device} on {socket.gethostname()}: {cause}. {remedy}"
    return ""
