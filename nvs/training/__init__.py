"""Training: starting or resuming a run, the loop, checkpoints, the log, several ranks, and camera optimization."""
