"""This package reads and writes 3D Gaussians in the formats that io.py lists, and writes a web page of them."""
