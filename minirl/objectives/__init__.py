"""Advantages and losses. `advantages.py` and `losses.py` are pure maths, and the others apply it to episodes."""
