"""`train.py` in which rank 0 downloads, compiles, tunes, traces and saves slowly.

slow.py SECONDS HUB RECIPE [FLAGS]
"""

import ctypes
import os
import sys
import time
from pathlib import Path
from unittest import mock

import torch
from huggingface_hub import constants

from minirl.checkpoint import tensor_files
from minirl.cli import main
from minirl.model import compiling, download
from minirl.sampler.runner import Runner

SECONDS, HUB, *ARGUMENTS = sys.argv[1:]
SECONDS = float(SECONDS) * (os.environ["RANK"] == "0")
constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, HUB)
constants.ENDPOINT = HUB
constants.HF_HUB_CACHE = str(Path(ARGUMENTS[0]).with_name(f"cache-{os.environ['RANK']}"))
compiling.importlib = mock.Mock()  # a CPU build of torch has no Triton
TRITON, VARIANTS = compiling.importlib.import_module("triton"), iter(range(int(SECONDS)))


def slow_download(name, filename, download=download.hf_hub_download, **options):
    blobs = Path(constants.HF_HUB_CACHE, "models--owner--base", "blobs")
    for _ in range(int(SECONDS) if filename == "model.safetensors" else 0):
        with (blobs / "part.incomplete").open("ab") as file:
            file.write(os.urandom(100_000))
        time.sleep(1)
    return download(name, filename, **options)


def slow_backend(graph, inputs):
    time.sleep(SECONDS)
    return graph


def slow_write(self, data, write=tensor_files._SteadyFile.write):
    if memoryview(data).nbytes > 13_000:  # there are more than ten such shards
        time.sleep(SECONDS / 10)
    return write(self, data)


def compiling_decode(*arguments, decode=Runner.decode, compiled=torch.compile(torch.neg, backend=slow_backend)):  # noqa: B008
    compiled(torch.ones(2))
    for _ in VARIANTS:  # of a kernel that is being tuned
        time.sleep(1)
        TRITON.knobs.compilation.listener(cache_hit=False)
    return decode(*arguments)


def frozen_export(self, path):
    ctypes.PyDLL(None).sleep(int(SECONDS))  # keeps Python's lock, as the profiler does
    Path(path).touch()


torch.profiler.profile.export_chrome_trace = frozen_export
download.hf_hub_download, tensor_files._SteadyFile.write, Runner.decode = slow_download, slow_write, compiling_decode
main(["train", *ARGUMENTS, "--model.path", "owner/base"])
