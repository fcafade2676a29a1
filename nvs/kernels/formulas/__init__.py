"""The formulas are lane-wise maths, written once for the CPU and the GPU.

A formula works on "lanes": one number for each of several splats or pixels. It may use arithmetic, comparisons, `&`,
tuples, numeric constants, other formulas and the functions of `operations`; no loops, branches or keywords. As they
stand, formulas run on torch tensors. A `binding.Binder` compiles them for Numba's vectors and for Triton.

`d_name` is the derivative of the loss by `name`.
"""
