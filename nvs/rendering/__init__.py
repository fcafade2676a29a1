"""From a model and cameras to pictures."""
