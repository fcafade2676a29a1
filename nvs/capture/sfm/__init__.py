"""The SfM worker runs COLMAP (Schönberger and Frahm 2016) in a process of its own, which estimation.py starts.

pycolmap brings its own OpenMP and zlib, logs to the terminal and is slow to interrupt. So only job.py may be imported
from outside, and nothing here may import torch.
"""

import zlib  # noqa: F401  # If it is loaded after pycolmap, zlib corrupts the heap.
