"""This package reads the camera files of other tools and of datasets, and writes COLMAP's and nerfstudio's."""
