"""Cameras, poses, spherical harmonics (SH) and camera paths, as NumPy functions that need no torch."""
