"""This package renders a model's depth maps, fuses them into a TSDF, and extracts its surface by marching cubes.

It works in grid space, whose unit is a voxel. That makes it independent of the scene's scale, and keeps float32
accurate however far from the origin the scene is.
"""
