"""What the fusion kernels agree on. Voxel (i, j, k) of a block is its element (i SIDE + j) SIDE + k."""

SIDE = 8
VOXELS = SIDE**3
