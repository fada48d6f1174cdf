"""What a run tells its user: the console and the run folder."""
