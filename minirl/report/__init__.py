"""What a run tells its user: lines, warnings, curves, loggers and the hub."""
