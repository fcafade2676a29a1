"""Structure from motion with pycolmap: the program that `estimation` runs in a process of its own.

pycolmap brings its own OpenMP and zlib, logs to the terminal and is slow to interrupt, so nothing else imports this.
"""

import zlib  # noqa: F401  # loaded after pycolmap, zlib corrupts the heap
