"""These modules find the initial points that a model starts from."""
