"""Neural fields, and the parts that they are composed of.

A density is an encoding, a way of reading it through a space warp, a head and an opacity. With a colour and a sampler
it makes a field. `composition.py` has what all methods share; `method.py` and `published/` compose the parts.

Three frames: the project's; the stage's, a shift and a scale of it in which the subject fills -1 to 1 (`Stage`); and
the unit cube that a warp maps the stage into, where encodings live. R counts rays and N samples.
"""
