"""Ranks, sharding and updates. The only part that imports `torch.distributed`."""
