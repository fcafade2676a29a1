"""Ranks exchange the screen-space gradients of a step, which are a quarter of the size of the parameters' gradients.

A packed gradient is float32 [M, RECORD], with a row for each splat that colored a pixel: the gradient of its projected
record, whose spare lanes carry its densification statistics and its index. Every rank backpropagates it from there.
"""

import torch
from torch import Tensor

from nvs.kernels.splat_layout import ABS_GRAD, NORMAL, VIEW_COUNT, WEIGHT_SUM

_ABS_GRAD, _WEIGHT_SUM, _INDEX = range(NORMAL + 3, NORMAL + 6)


def pack_grads(d_records: Tensor, densify_stats: Tensor) -> Tensor:
    """Pack one step's gradient [splats, RECORD] and statistics [splats, DENSIFY_STATS]."""
    indices = densify_stats[:, VIEW_COUNT].nonzero()[:, 0]
    packed, stats = d_records.index_select(0, indices), densify_stats.index_select(0, indices)
    packed[:, _ABS_GRAD], packed[:, _WEIGHT_SUM] = stats[:, ABS_GRAD], stats[:, WEIGHT_SUM]
    packed.view(torch.int32)[:, _INDEX] = indices
    return packed


def packed_indices(packed: Tensor) -> Tensor:
    return packed.view(torch.int32)[:, _INDEX].long()


def packed_densify_stats(packed: Tensor) -> Tensor:
    stats = {
        ABS_GRAD: packed[:, _ABS_GRAD],
        WEIGHT_SUM: packed[:, _WEIGHT_SUM],
        VIEW_COUNT: packed.new_ones(len(packed)),
    }
    return torch.stack([stats[column] for column in sorted(stats)], 1)
