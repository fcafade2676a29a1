"""This package holds triangle meshes and writes them as GLB, OBJ, PLY, STL, 3MF and USDZ."""
