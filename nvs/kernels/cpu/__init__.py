"""The CPU back end: Numba with explicit 16-lane vectors, on all cores.

Results do not depend on the number of threads, and no buffer grows with cores x splats.
"""
