"""Between the kernels' table of splats and plain tensors with one splat in each row."""

import torch
from torch import Tensor

from nvs.kernels.splat_layout import (
    BLOCK,
    HARMONICS,
    LOG_SCALE,
    MAX_TERMS,
    OPACITY_LOGIT,
    POSITION,
    QUATERNION,
    ROWS,
)

VACANT = -100.0  # the opacity logit of the lanes that fill up the last block; they are never seen

# The stored tensors: where each lies in a splat's rows, and its shape for one splat.
_PARTS = {
    "positions": (slice(POSITION, LOG_SCALE), (3,)),
    "log_scales": (slice(LOG_SCALE, QUATERNION), (3,)),
    "quaternions": (slice(QUATERNION, OPACITY_LOGIT), (4,)),
    "opacity_logits": (slice(OPACITY_LOGIT, HARMONICS), ()),
    "harmonics": (slice(HARMONICS, ROWS), (MAX_TERMS, 3)),
}


def pack(tensors: dict[str, Tensor]) -> Tensor:
    count = len(tensors["positions"])
    rows = tensors["positions"].new_zeros(count + -count % BLOCK, ROWS, dtype=torch.float32)
    rows[count:, OPACITY_LOGIT] = VACANT
    for name, (columns, shape) in _PARTS.items():
        if tensors[name].shape != (count, *shape):
            raise ValueError(f"{name} must be {[count, *shape]}")
        rows[:count, columns] = tensors[name].reshape(count, columns.stop - columns.start)
    return rows.view(-1, BLOCK, ROWS).transpose(1, 2).contiguous()


def unpack(table: Tensor) -> dict[str, Tensor]:
    rows = table.detach().transpose(1, 2)
    present = rows[..., OPACITY_LOGIT] != VACANT
    return {name: rows[..., columns][present].view(-1, *shape) for name, (columns, shape) in _PARTS.items()}
