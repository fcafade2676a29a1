"""These are the operations that a formula may use, as torch runs them. Each back end has its own by the same names."""

from typing import Any

import torch

Lanes = Any  # a tensor, a Numba vector or a Triton block

LOG2_E = 1.4426950408889634
LN_2 = 0.6931471805599453


def where(condition: Lanes, if_true: Lanes, if_false: Lanes) -> Lanes:
    return torch.where(condition, if_true, if_false)


def minimum(value: Lanes, limit: Lanes) -> Lanes:
    return torch.clamp(value, max=limit)


def maximum(value: Lanes, limit: Lanes) -> Lanes:
    return torch.clamp(value, min=limit)


def absolute(value: Lanes) -> Lanes:
    return torch.abs(value)


def floor(value: Lanes) -> Lanes:
    return torch.floor(value)


def sqrt(value: Lanes) -> Lanes:
    return torch.sqrt(value)


def exp2(value: Lanes) -> Lanes:
    """Kernels define this for -126 <= value <= 126."""
    return torch.exp2(value)


def log2(value: Lanes) -> Lanes:
    """Kernels define this for finite value >= 0. Zero gives -126 or less."""
    return torch.log2(value)


def addcmul(value: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return torch.addcmul(value, a, b)


def exp_of_sum(a: Lanes, b: Lanes) -> Lanes:
    """Kernels take one exponential. Torch takes two, before the terms are broadcast against each other."""
    return a.exp() * b.exp()
