"""The Model interface and the methods that implement it."""
