"""This package renders a model's depth maps, fuses them into a TSDF, and extracts its surface by marching cubes.

It works in grid space, where voxel (i, j, k) lies at (i, j, k). That makes it independent of the scene's scale, and
keeps float32 accurate however far from the origin the scene is.
"""
