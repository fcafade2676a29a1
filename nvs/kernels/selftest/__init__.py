"""These fixed workloads compile every kernel ahead of training, and let a GPU be checked against the CPU."""
