"""The hot loops: one torch-facing function for each operation, over a CPU and a GPU back end."""
