"""All that a run reads and checks before any weights load. `job.py` puts it together."""
