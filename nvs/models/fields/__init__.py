"""Neural fields, and the parts that they are composed of: encodings, space warps, heads and samplers.

Three frames: the project's; the stage's, a shift and a scale of it in which the subject fills -1 to 1 (`Stage`); and
the unit cube that a warp maps the stage into, where encodings live. R counts rays and N samples.
"""
