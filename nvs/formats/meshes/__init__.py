"""This package holds triangle meshes and writes them as GLB, OBJ and PLY."""
