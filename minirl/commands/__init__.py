"""The commands that do not train. `cli.py` reads their flags."""
