"""This package holds the neural radiance fields: the shared parts, and in methods/ the methods that compose them.

There are three frames. The project's frame is shifted and scaled into the scene box, in which the subject fills -1 to
1. A space warp maps that into the unit cube, where the encodings live. In shapes, R counts rays, N samples and S the
samples of one ray. A footprint is the width of a pixel's cone at a point.
"""
