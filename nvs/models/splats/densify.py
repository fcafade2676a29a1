"""Densification: dropping the splats that add nothing, and splitting those that the photos pull at hardest."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nvs.kernels.formulas.vectors import rotated_axes
from nvs.kernels.ops.selection import select_splats
from nvs.kernels.splat_layout import (
    ABS_GRAD,
    BLOCK,
    LOG_SCALE,
    OPACITY_LOGIT,
    POSITION,
    QUATERNION,
    VIEW_COUNT,
    WEIGHT_SUM,
)
from nvs.models.splats.model import VACANT

_FAINTEST = 0.02  # opacity
# The halves of a split lie this many standard deviations either way along the long axis. They are shorter, a little
# thinner and fainter, so that together they look much as the whole did.
_OFFSET = 0.75
_SHORTER = 0.66
_THINNER = 0.95
_FAINTER = 0.7


@dataclass(frozen=True)
class DensifyPlan:
    """Which old splat each new one comes from. Halves stay side by side, which keeps neighbours in the same block."""

    parents: Tensor  # int64 [splats], a whole number of blocks
    sides: Tensor  # float32 [splats]: -1 and +1 for the halves of a split, 0 for a splat that is kept as it is
    count: int  # the rest only fill the last block


def plan_densify(table: Tensor, densify_stats: Tensor, target: int, all_views_seen: bool) -> DensifyPlan:
    """Approach `target` splats. `usage` is what the rasteriser has added up since the last regrowth."""
    kept = table[:, OPACITY_LOGIT].flatten() > math.log(_FAINTEST / (1 - _FAINTEST))
    if all_views_seen:
        kept &= densify_stats[:, WEIGHT_SUM] > 0
    if not kept.any():  # there is no way back from an empty model
        kept = table[:, OPACITY_LOGIT].flatten() != VACANT
    # Between the sum over views, which starves what few photos show, and the mean, which favours floaters.
    need = densify_stats[:, ABS_GRAD].nan_to_num(0, 0, 0) * (densify_stats[:, VIEW_COUNT] + 1).rsqrt() * kept
    splits = max(0, min(target - int(kept.sum()), int((need > 0).sum()) // 2))
    copies = kept.long()
    copies[need.argsort(descending=True, stable=True)[:splits]] = 2

    parents = torch.repeat_interleave(copies)
    is_first = parents.diff(prepend=parents.new_full((1,), -1)) > 0
    sides = (copies[parents] - 1) * torch.where(is_first, -1.0, 1.0)
    filling = (0, -len(parents) % BLOCK)
    return DensifyPlan(torch.nn.functional.pad(parents, filling), torch.nn.functional.pad(sides, filling), len(parents))


def regrow(table: Tensor, plan: DensifyPlan, fading: float) -> Tensor:
    """The new table. All opacities are also multiplied by `fading`: splats that are needed soon win it back."""
    table = select_splats(table, plan.parents)
    sides = plan.sides.view(-1, 1, BLOCK)
    log_scales = table[:, LOG_SCALE:QUATERNION]
    x, y, z = log_scales.unbind(1)
    longest = torch.stack([(x >= y) & (x >= z), (y > x) & (y >= z), (z > x) & (z > y)], 1)
    reach = log_scales.exp() * longest * (sides * _OFFSET)
    real, i, j, k = table[:, QUATERNION:OPACITY_LOGIT].unbind(1)
    for axis, direction in enumerate(rotated_axes((real, i, j, k))):
        table[:, POSITION:LOG_SCALE] += torch.stack(direction, 1) * reach[:, axis, None]
    log_scales += sides.abs() * torch.where(longest, math.log(_SHORTER), math.log(_THINNER))
    opacities = table[:, OPACITY_LOGIT].sigmoid() * torch.where(sides[:, 0] != 0, _FAINTER * fading, fading)
    table[:, OPACITY_LOGIT] = opacities.logit(eps=1e-6)
    return _vacated(table, plan.count)


def prune_to(table: Tensor, most: int) -> Tensor:
    """A table of the `most` opaque splats, in their order."""
    logits = table.detach()[:, OPACITY_LOGIT].flatten()
    count = min(most, int((logits != VACANT).sum()))
    kept = logits.argsort(descending=True, stable=True)[:count].sort().values
    return _vacated(select_splats(table, torch.nn.functional.pad(kept, (0, -count % BLOCK))), count)


def _vacated(table: Tensor, count: int) -> Tensor:
    table[-1, OPACITY_LOGIT, (count - 1) % BLOCK + 1 :] = VACANT
    return table
