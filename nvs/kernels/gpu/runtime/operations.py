"""The named operations of formulas, for Triton. Each is a function because the interpreter replaces those of `tl`."""

import triton
import triton.language as tl


@triton.jit
def where(condition: tl.tensor, if_true: tl.tensor, if_false: tl.tensor) -> tl.tensor:
    return tl.where(condition, if_true, if_false)


@triton.jit
def minimum(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(value, limit)


@triton.jit
def maximum(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.maximum(value, limit)


@triton.jit
def absolute(value: tl.tensor) -> tl.tensor:
    return tl.abs(value)


@triton.jit
def floor(value: tl.tensor) -> tl.tensor:
    return tl.floor(value)


@triton.jit
def sqrt(value: tl.tensor) -> tl.tensor:
    return tl.sqrt(value)


@triton.jit
def exp2(value: tl.tensor) -> tl.tensor:
    return tl.exp2(value)


@triton.jit
def log2(value: tl.tensor) -> tl.tensor:
    return tl.log2(value)
