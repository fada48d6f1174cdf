"""The user's Python, run in worker processes: rewards, environments and tools. Workers never import torch."""
