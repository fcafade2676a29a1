"""How close a model's pictures are to the photos."""
