"""This package scores a model's renders against the photos."""
