"""This package checks and corrects a model's depth maps against the photos, by multi-view stereo.

A radiance field can match every photo with a wrong surface, by coloring it differently from each side, and its depth is
free wherever the photos are plain. So depth is measured where patches match, interpolated between those measurements,
and left unknown elsewhere. Maps hold inverse depth, in which a plane is a linear function of the pixel.
"""
