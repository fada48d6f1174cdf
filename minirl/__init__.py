"""Full-parameter RL for language models in plain PyTorch. Start reading at `rl.py`.

The stable surface is the command line, the settings, the reward functions' arguments and the run
folder. Python names are private unless `__all__` below lists them: read and fork them freely, but
expect them to change.

Shape letters, throughout the package:
    T  packed tokens       N  sampled tokens among them    B  sequences
    D  model width         H  heads (G for keys, values)   d  width of a head
    V  vocabulary          S  slots in the KV pool
"""

__all__: list[str] = []
