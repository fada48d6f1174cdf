"""RL for language models in plain PyTorch. Start reading at `rl.py`.

The stable surface is the command line, the settings, the functions' arguments, the run folder, and the
names in `__all__` below. Other Python names are private: read and fork them freely, but expect them to change.

Shape letters, throughout the package:
    T  packed tokens       N  sampled tokens among them    B  sequences
    D  hidden_size         H  heads (G for keys, values)   d  head_dim
    V  vocab_size          S  slots in the KV cache        L  tokens in the longest episode
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minirl.api import Model, Sampler
    from minirl.config import Config
    from minirl.episode import Episode
    from minirl.launch import train
    from minirl.objectives.advantages import gae, group_mean, leave_one_out, z_score
    from minirl.objectives.losses import clipped_surrogate, kl_estimate
    from minirl.recipe import configure
    from minirl.utils.errors import Stopped, UserError

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Episode",
    "Model",
    "Sampler",
    "Stopped",
    "UserError",
    "clipped_surrogate",
    "configure",
    "gae",
    "group_mean",
    "kl_estimate",
    "leave_one_out",
    "train",
    "z_score",
]
_HOMES = ("utils.errors", "recipe", "launch", "objectives.advantages", "objectives.losses", "api")  # the lightest first


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `--help` and the workers do not wait for torch."""
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"minirl.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'minirl' has no attribute {name!r}")
