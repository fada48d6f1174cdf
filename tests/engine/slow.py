"""`train.py` in which rank 0 downloads, compiles, traces and saves slowly: slow.py SECONDS RECIPE [FLAGS]"""

import ctypes
import os
import sys
import time
from pathlib import Path

import torch
from huggingface_hub import constants

from minirl.cli import main
from minirl.engine import tensor_files
from minirl.model import folder
from minirl.rollout.runner import Runner

SECONDS, *ARGUMENTS = sys.argv[1:]
SECONDS = float(SECONDS) * (os.environ["RANK"] == "0")
SOURCE = Path(ARGUMENTS[0]).parent / "source"
constants.HF_HUB_CACHE = str(SOURCE.with_name(f"cache-{os.environ['RANK']}"))


def slow_download(name, revision, allow_patterns):
    blobs = Path(constants.HF_HUB_CACHE, "models--someone--model", "blobs")
    blobs.mkdir(parents=True, exist_ok=True)
    for _ in range(int(SECONDS) if "model*.safetensors" in allow_patterns else 0):
        with (blobs / "part.incomplete").open("ab") as file:
            file.write(os.urandom(100_000))
        time.sleep(1)
    return SOURCE


def slow_backend(graph, inputs):
    time.sleep(SECONDS)
    return graph


def slow_write(self, data, write=tensor_files._SteadyFile.write):
    if memoryview(data).nbytes > 13_000:  # there are more than ten such shards
        time.sleep(SECONDS / 10)
    return write(self, data)


def compiling_decode(*arguments, decode=Runner.decode, compiled=torch.compile(torch.neg, backend=slow_backend)):  # noqa: B008
    compiled(torch.ones(2))
    return decode(*arguments)


def frozen_export(self, path):
    ctypes.PyDLL(None).sleep(int(SECONDS))  # keeps Python's lock, as the profiler does
    Path(path).touch()


torch.profiler.profile.export_chrome_trace = frozen_export
folder.snapshot_download, tensor_files._SteadyFile.write, Runner.decode = slow_download, slow_write, compiling_decode
main(["train", *ARGUMENTS, "--model.path", "someone/model"])
