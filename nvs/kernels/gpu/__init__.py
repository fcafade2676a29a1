"""The GPU back end is written in Triton. docs/gpu.md says how it is checked.

Sizes, counts, the SH degree and the kind of photo are run-time arguments, so nothing compiles after the self-test. Only
an MLP's widths are compile-time constants.
"""
