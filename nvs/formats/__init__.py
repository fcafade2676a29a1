"""This package reads files into plain values, and writes those values back to files."""
