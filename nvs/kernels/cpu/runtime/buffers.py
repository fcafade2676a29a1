"""This module recycles the memory of the kernels' results.

A step makes tens of megabytes of tensors. The system allocator returns blocks of that size to the operating system,
and faulting them in again costs more than the kernels that fill them.
"""

import math
import weakref
from collections import OrderedDict, deque
from threading import Lock

import numpy as np
import torch

_ALIGNMENT = 64  # a cache line, and a vector
_MIN_BYTES = 1 << 16
_MAX_SIZES = 24  # sizes change as a model grows, and the ones longest out of use are dropped

_idle: OrderedDict[int, deque[np.ndarray]] = OrderedDict()
_lock = Lock()


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return an uninitialised tensor, whose memory is used again once it and all its views are gone."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MIN_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    capacity = 1 << (size - 1).bit_length()  # pages that are never touched cost nothing
    with _lock:
        blocks = _idle.setdefault(capacity, deque(maxlen=8))
        _idle.move_to_end(capacity)
        if len(_idle) > _MAX_SIZES:
            _idle.popitem(last=False)
        block = blocks.pop() if blocks else np.empty(capacity + _ALIGNMENT, np.uint8)
    lease = _aligned(block, size)  # the tensor's storage holds this until it is freed
    weakref.finalize(lease, blocks.append, block).atexit = False
    return torch.from_numpy(lease).view(dtype).view(shape)


def lasting(*shape: int) -> torch.Tensor:
    """Return an uninitialised float32 tensor that is kept for many steps, and so is not worth recycling.

    Unlike torch, NumPy asks Linux for huge pages, which spare a pass over a large table most of its TLB misses.
    """
    size = math.prod(shape) * torch.float32.itemsize
    return torch.from_numpy(_aligned(np.empty(size + _ALIGNMENT, np.uint8), size).view(np.float32).reshape(shape))


def _aligned(block: np.ndarray, size: int) -> np.ndarray:
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]
