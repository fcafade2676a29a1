"""This package is 3D Gaussian splatting (Kerbl et al. 2023). Start with method.py."""
