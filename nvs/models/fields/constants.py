"""Small tables of numbers that stay on their device: copying one there in each step would make a GPU's host wait."""

from functools import lru_cache

import torch
from torch import Tensor

TETRAHEDRON = (1.0, 1.0, -1.0, -1.0), (1.0, -1.0, 1.0, -1.0), (1.0, -1.0, -1.0, 1.0)  # [3, 4] corners


def constant(values: tuple, like: Tensor) -> Tensor:
    """Of the type and on the device of `like`. Shared: do not change it."""
    return _constant(values, like.dtype, like.device)


@lru_cache(maxsize=128)
def _constant(values: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)
