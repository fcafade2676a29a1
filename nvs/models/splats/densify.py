"""Densification (adaptive density control; Kerbl et al. 2023) prunes, splits and fades splats, in rounds.

A round prunes the transparent and the unused, and splits those with the largest absolute screen-space gradient
(absgrad; Ye et al. 2024) until it reaches a target count. It also prunes those with the smallest, which relocates them,
as in Kheradmand et al. 2024. There is no clone: small splats are split too. There is no opacity reset either: opacity
decay takes its place.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvs.kernels import splat_layout as layout
from nvs.kernels.formulas.vectors import rotated_axes
from nvs.kernels.ops.selection import select_splats
from nvs.kernels.splat_layout import BLOCK, LOG_SCALE, OPACITY_LOGIT, POSITION, QUATERNION
from nvs.models.splats.model import PADDING_LOGIT

_PRUNE_OPACITY = 0.02
# The halves of a split are shorter, a little thinner and fainter, so that together they look much as the whole did.
_SPLIT_LENGTH, _SPLIT_WIDTH, _SPLIT_OPACITY = 0.66, 0.95, 0.7
_SPLIT_OFFSET = 0.75  # standard deviations, either way along the longest axis


@dataclass(frozen=True)
class DensifyPlan:
    """Says which old splat each new one comes from. Halves stay side by side, which keeps neighbours in one block."""

    parents: Tensor  # int64 [splats], a whole number of blocks
    sides: Tensor  # float32 [splats]: -1 and +1 for the halves of a split, 0 for a splat that is kept as it is
    count: int  # the rest is padding


def plan_densify(
    table: Tensor,
    densify_stats: Tensor,
    target: int,
    all_views_seen: bool,
    relocated_share: float = 0.0,
    protected: Tensor | None = None,
) -> DensifyPlan:
    """Approach `target` splats. The rasterizer has summed the `densify_stats` since the last round.

    Those tell which splats can be spared only if all views were seen. The `protected` ones, bool [splats], never can.
    """
    kept = table[:, OPACITY_LOGIT].flatten() > math.log(_PRUNE_OPACITY / (1 - _PRUNE_OPACITY))
    protected = torch.zeros_like(kept) if protected is None else protected
    if all_views_seen:
        kept &= (densify_stats[:, layout.WEIGHT_SUM] > 0) | protected
    if not kept.any():  # there is no way back from an empty model
        kept = table[:, OPACITY_LOGIT].flatten() != PADDING_LOGIT
    # This lies between the sum over views, which starves what few photos show, and the mean, which favours floaters.
    absgrad, views = densify_stats[:, layout.ABS_GRAD], densify_stats[:, layout.VIEW_COUNT]
    score = absgrad.nan_to_num(0, 0, 0) * (views + 1).rsqrt() * kept
    if all_views_seen:
        # Under an L1 loss, absgrad is also how much the pictures depend on a splat: its blending weight, times how
        # much it differs from what lies behind it. That is little on a plain surface, whose splats still hold its
        # shape, so the half with the greater weights stays.
        weights = densify_stats[:, layout.WEIGHT_SUM]
        candidates = (kept & ~protected & (weights <= weights[kept].median())).nonzero()[:, 0]
        least = candidates[score[candidates].argsort(stable=True)[: int(relocated_share * int(kept.sum()))]]
        kept[least], score[least] = False, 0
    splits = max(0, min(target - int(kept.sum()), int((score > 0).sum()) // 2))
    copies = kept.long()
    copies[score.argsort(descending=True, stable=True)[:splits]] = 2

    parents = torch.repeat_interleave(copies)
    is_first = parents.diff(prepend=parents.new_full((1,), -1)) > 0
    sides = (copies[parents] - 1) * torch.where(is_first, -1.0, 1.0)
    padding = (0, -len(parents) % BLOCK)
    return DensifyPlan(pad(parents, padding), pad(sides, padding), len(parents))


def densify(table: Tensor, plan: DensifyPlan, opacity_decay: Tensor | float) -> Tensor:
    """Return the new table.

    Opacities are multiplied by `opacity_decay`, a number or [new blocks, BLOCK]. Splats that are needed soon recover.
    """
    table = select_splats(table, plan.parents)
    sides = plan.sides.view(-1, 1, BLOCK)
    log_scales = table[:, LOG_SCALE:QUATERNION]
    x, y, z = log_scales.unbind(1)
    longest = torch.stack([(x >= y) & (x >= z), (y > x) & (y >= z), (z > x) & (z > y)], 1)
    offsets = log_scales.exp() * longest * (sides * _SPLIT_OFFSET)
    real, i, j, k = table[:, QUATERNION:OPACITY_LOGIT].unbind(1)
    for axis, direction in enumerate(rotated_axes((real, i, j, k))):
        table[:, POSITION:LOG_SCALE] += torch.stack(direction, 1) * offsets[:, axis, None]
    log_scales += sides.abs() * torch.where(longest, math.log(_SPLIT_LENGTH), math.log(_SPLIT_WIDTH))
    factors = torch.where(sides[:, 0] != 0, _SPLIT_OPACITY * opacity_decay, opacity_decay)
    table[:, OPACITY_LOGIT] = (table[:, OPACITY_LOGIT].sigmoid() * factors).logit(eps=1e-6)
    return _mark_padding(table, plan.count)


def prune_to(table: Tensor, max_splats: int) -> Tensor:
    """Return a table of the most opaque splats, in their order."""
    logits = table.detach()[:, OPACITY_LOGIT].flatten()
    count = min(max_splats, int((logits != PADDING_LOGIT).sum()))
    kept = logits.argsort(descending=True, stable=True)[:count].sort().values
    return _mark_padding(select_splats(table, pad(kept, (0, -count % BLOCK))), count)


def _mark_padding(table: Tensor, count: int) -> Tensor:
    table[-1, OPACITY_LOGIT, (count - 1) % BLOCK + 1 :] = PADDING_LOGIT
    return table
