"""The GPU back end: Triton. docs/gpu.md says how it is checked.

Sizes, counts, the harmonic degree and the kind of photo are run-time arguments, so nothing compiles after the trials.
Only an MLP's widths are not.
"""
