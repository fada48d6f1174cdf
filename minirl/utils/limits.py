"""The most that a run takes of each kind of input. `docs/memory.md` has them as a table, which a test holds to these.

Each is well above what real data needs. Its job is to turn a mistake into a quick error, before it fills the memory.
"""

from typing import Any

# Files and settings.
MAX_ROW_BYTES = 16 * 2**20
MAX_COLUMNS = 10_000
MAX_PYTHON_ROWS = 5_000_000
MAX_DEPTH = 100  # levels of lists and objects. Hashing, logging and pickling all recurse through a value
MAX_LAYERS = 1000
MAX_EXPERTS = 4096  # in a layer
MAX_LORA_RANK = 4096
MAX_STOP_CHARACTERS = 1000
MAX_WHOLE_NUMBER = 2**63 - 1  # as in TOML, and in numpy's and torch's integers

# One rendering of a chat template.
MAX_TEMPLATE_SECONDS = 10
MAX_TEMPLATE_CHARACTERS = 4 * MAX_ROW_BYTES
MAX_TEMPLATE_INTEGER_BITS = 2**16  # the time to multiply or to print an integer grows faster than its length
MAX_TEMPLATE_BYTES = 2**30

# What a user's function gives for one episode or turn.
MAX_REWARD = 1e15  # in size. The squares of a step's rewards can then be summed in fp32
MAX_FIELDS = 1000
MAX_NAME_CHARACTERS = 200
MAX_FIELD_CHARACTERS = 100_000
MAX_LOGGED_CHARACTERS = 1_000_000
MAX_ERROR_CHARACTERS = 20_000
MAX_REPLY_MESSAGES = 1000
MAX_STATE_CHARACTERS = 16_000_000

# The size of a step and of a run.
MAX_STEP_EPISODES = 500_000
MAX_STEP_UPDATES = 10_000
MAX_TRIAL_TOKENS = 100_000_000
MAX_EPOCHS = 1_000_000_000
MAX_WORKERS = 256

TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"


def is_too_deep(value: Any) -> bool:
    """Return whether lists and dicts are nested past the limit. It goes level by level, so it needs no recursion."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = {id(item): item for item in level if isinstance(item, (dict, list, tuple))}
        if not containers:
            return False
        level = [inner for item in containers.values() for inner in (item.values() if isinstance(item, dict) else item)]
    return True
