"""The one training loop, with its budgets and checkpoints."""
