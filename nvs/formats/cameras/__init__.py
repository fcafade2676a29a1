"""This package reads and writes the camera files of COLMAP, nerfstudio, LLFF and DTU."""
