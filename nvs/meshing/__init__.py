"""From a model to a triangle mesh."""
