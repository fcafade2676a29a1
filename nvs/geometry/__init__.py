"""Cameras, poses, harmonics and camera paths, as pure functions that need no torch."""
