"""A pull: all that one step learnt, in the form that ranks exchange. It is float32 [M, RECORD].

Each row is for one of the splats that coloured a pixel: the gradient of its projected record, whose spare lanes carry
its usage and its number. That is a quarter of the size of its parameters' gradient, which every rank can work out.
"""

import torch
from torch import Tensor

from nvs.kernels.splat_layout import ABS_GRAD, NORMAL, VIEW_COUNT, WEIGHT_SUM

_STRAIN, _COVERAGE, _NUMBER = range(NORMAL + 3, NORMAL + 6)


def make_pull(d_records: Tensor, densify_stats: Tensor) -> Tensor:
    """From one step's gradient [splats, RECORD] and usage [splats, USAGE]."""
    splats = densify_stats[:, VIEW_COUNT].nonzero()[:, 0]
    pull, used = d_records.index_select(0, splats), densify_stats.index_select(0, splats)
    pull[:, _STRAIN], pull[:, _COVERAGE] = used[:, ABS_GRAD], used[:, WEIGHT_SUM]
    pull.view(torch.int32)[:, _NUMBER] = splats
    return pull


def pulled_splats(pull: Tensor) -> Tensor:
    """int64 [M]"""
    return pull.view(torch.int32)[:, _NUMBER].long()


def pulled_usage(pull: Tensor) -> Tensor:
    """[M, USAGE]"""
    columns = {ABS_GRAD: pull[:, _STRAIN], WEIGHT_SUM: pull[:, _COVERAGE], VIEW_COUNT: torch.ones_like(pull[:, 0])}
    return torch.stack([columns[column] for column in sorted(columns)], 1)
