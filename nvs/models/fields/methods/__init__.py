"""The published radiance fields, each composed of the shared parts. docs/published.md says where they depart.

A method's defaults are its paper's sizes, and `small` gives those for a CPU.
"""
