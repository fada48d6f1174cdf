"""The routes of a state's episodes. No rank holds them all, so each writes its own, to `routes-RANK.safetensors`.

A resume shares these files among however many ranks it has. Each then fetches the routes that it needs from the others.
"""

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from minirl.checkpoint.files import ROUTE_FILES, Manifest, checksum
from minirl.engine.ranks import Ranks
from minirl.episode import Episodes
from minirl.routes import Routes
from minirl.utils.files import flush_to_disk


def write_routes(checkpoint: Path, state: Any, rank: int) -> dict[str, list[int]]:
    """Write this rank's file if it holds any routes, and return its checksum by name."""
    arrays: dict[str, np.ndarray] = {}
    for field, episodes in _episodes_in(vars(state)):
        for row, routes in enumerate(episodes.routes):
            if routes:
                prefix, suffix = _keys(field, episodes, row)
                arrays |= {prefix: np.frombuffer(routes.prefix, np.uint8), suffix: np.array(routes.suffix, np.uint8)}
    if not arrays:
        return {}
    path = checkpoint / ROUTE_FILES.replace("*", str(rank))
    path.write_bytes(safetensors.numpy.save(arrays))
    flush_to_disk(path)
    return {path.name: checksum(path)}


def with_routes(fields: Mapping[str, Any], checkpoint: Path, manifest: Manifest, ranks: Ranks) -> dict[str, Any]:
    """Return a state's fields, in which episodes have the routes from this rank's share of the files."""
    stored: dict[str, bytes] = {}
    for name in sorted(fnmatch.filter(manifest.files, ROUTE_FILES))[ranks.rank :: ranks.world_size]:
        stored |= {key: x.tobytes() for key, x in safetensors.numpy.load((checkpoint / name).read_bytes()).items()}
    fields = dict(fields)
    for field, episodes in _episodes_in(fields):
        keys = [_keys(field, episodes, row) for row in range(len(episodes))]
        routes = [Routes(stored[prefix], bytearray(stored[own])) if own in stored else None for prefix, own in keys]
        fields[field] = replace(episodes, routes=routes)
    return fields


def _episodes_in(fields: Mapping[str, Any]) -> Iterable[tuple[str, Episodes]]:
    return [(field, value) for field, value in fields.items() if isinstance(value, Episodes)]


def _keys(field: str, episodes: Episodes, row: int) -> tuple[str, str]:
    """Return the names of an episode's prefix, which is stored once for all that share it, and of its suffix."""
    info = episodes.infos[row]
    return f"{field}/prefix/{info.group}/{info.prompt_routes_hash}", f"{field}/suffix/{row}"
