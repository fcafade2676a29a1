"""The named operations that a formula may use. Each back end has its own under the same names; these are torch's."""

from typing import Any

import torch

Lanes = Any  # a tensor, a Numba vector or a Triton block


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
    """Defined for -126 <= value <= 126."""
    return torch.exp2(value)


def log2(value: Lanes) -> Lanes:
    """Defined for finite value >= 0. Zero gives -126 or less."""
    return torch.log2(value)
