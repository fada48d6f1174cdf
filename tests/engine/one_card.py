"""`train.py` with every rank on the first GPU. NCCL refuses that, so weights travel over gloo."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed import device_mesh

from minirl.cli import main
from minirl.engine.ranks import Ranks

init_process_group, new_group = dist.init_process_group, dist.new_group
dist.init_process_group = lambda backend, device_id, **options: init_process_group("gloo", **options)
device_mesh.new_group = lambda *arguments, **options: new_group(*arguments, **options | {"backend": "gloo"})
os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
Ranks.check_devices = lambda self: None
assert torch.cuda.is_available()
main(["train", *sys.argv[1:]])
