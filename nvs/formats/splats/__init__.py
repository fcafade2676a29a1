"""This package reads and writes 3D Gaussians as .ply, .splat and .spz, and writes a web page that shows them."""
