"""The CPU back end is written in Numba with explicit 16-lane vectors, and runs on all cores.

Results do not depend on the number of threads, and no buffer grows with cores x splats.
"""
