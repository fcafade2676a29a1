"""Small constant tensors are cached on their device, since copying one there in each step would stall a GPU's host."""

from functools import lru_cache

import torch
from torch import Tensor

TETRAHEDRON = (1.0, 1.0, -1.0, -1.0), (1.0, -1.0, 1.0, -1.0), (1.0, -1.0, -1.0, 1.0)  # [3, 4] corners


def constant(values: tuple, like: Tensor) -> Tensor:
    """Return `values` with the dtype and device of `like`. The tensor is shared, so do not change it."""
    return _constant(values, like.dtype, like.device)


@lru_cache(maxsize=128)
def _constant(values: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)
