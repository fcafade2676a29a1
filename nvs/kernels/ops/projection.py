"""This operation projects 3D Gaussians (Kerbl et al. 2023) for one camera, and does their SH evaluation."""

import math
from typing import Any

import torch
from torch import Tensor

from nvs.geometry.shutter import MOTION_SIZE
from nvs.kernels.backends import backend_for
from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.splat_layout import (
    BLOCK,
    ELLIPSE,
    MAX_OPACITY,
    MOMENT_ROWS,
    RECORD,
    ROWS,
    AdamUpdate,
    Intrinsics,
    Projected,
)

_LOG_OPACITY = ELLIPSE + 5


def project_splats(
    table: Tensor,
    pose: Tensor,
    lens: Intrinsics,
    degree: int,
    update: AdamUpdate | None = None,
    dropout: Tensor | None = None,
    motion: Tensor | None = None,
) -> Projected:
    """Project `table` [blocks, ROWS, BLOCK] for the camera `pose` [3, 4] or [4, 4], with SH up to `degree`.

    The records are differentiable by the table and by the pose. Splats with a NaN, an infinity or a zero quaternion
    are not seen, and a splat whose gradient is not finite gets none.

    With `update`, the backward pass takes an Adam step on the table instead of giving its gradient, which would be
    the largest tensor of a step to write and read again. Splats without any gradient, and SH terms above `degree`,
    keep their values and their moments.

    `dropout` [splats] has a factor for each opacity. A splat whose factor is 0 is not seen, and the gradient of the
    others passes straight through the limit on opacity.

    `motion` float32 [MOTION_SIZE] adds rolling shutter and motion blur, and gets a gradient. See nvs.geometry.shutter.
    """
    if table.shape[1:] != (ROWS, BLOCK) or table.dtype != torch.float32 or not table.is_contiguous():
        raise ValueError(f"the table must be contiguous float32 [blocks, {ROWS}, {BLOCK}]")
    if not 0 <= degree <= 3:
        raise ValueError("the degree must be from 0 to 3")
    shapes = table.shape, (len(table), MOMENT_ROWS, BLOCK)
    if update is not None and not update.exp_avg.shape == update.exp_avg_sq.shape in shapes:
        raise ValueError(f"the moments must be shaped like the table, or like its first {MOMENT_ROWS} rows")
    if motion is not None and (motion.shape != (MOTION_SIZE,) or motion.dtype != torch.float32):
        raise ValueError(f"the motion must be float32 [{MOTION_SIZE}]")
    pose, terms = pose[:3].float().contiguous(), (degree + 1) ** 2
    records, boxes, depths = _Projection.apply(table, pose, motion, lens, terms, update, dropout)
    return Projected(records, boxes, depths, lens)


def zero_moments(table: Tensor, all_rows: bool = False) -> Tensor:
    """Return one of the two moments that an `AdamUpdate` of this table starts with."""
    return table.new_zeros(len(table), ROWS if all_rows else MOMENT_ROWS, BLOCK)


def adam_step_splats(
    table: Tensor,
    pose: Tensor,
    lens: Intrinsics,
    degree: int,
    update: AdamUpdate,
    splats: Tensor,
    d_records: Tensor,
    motion: Tensor | None = None,
) -> None:
    """Run only the backward pass of `project_splats`, given the gradient [M, RECORD] of the `splats` int64 [M].

    The pose and the motion get their gradients, if they require them.
    """
    count, table, pose = len(table) * BLOCK, table.detach(), pose[:3].float().contiguous()
    seen = table.new_zeros(count, dtype=torch.int32).index_fill_(0, splats, 1)
    d_all = buffers.empty(count, RECORD) if table.device.type == "cpu" else table.new_empty(count, RECORD)
    d_all.index_copy_(0, splats, d_records)
    camera = pose.detach(), lens, None if motion is None else motion.detach()
    terms, backend = (degree + 1) ** 2, backend_for(table)
    _, *gradients = backend.project_backward(table, *camera, terms, seen, d_all, update, pose.requires_grad)
    for given, gradient in zip((pose, motion), gradients, strict=True):
        if given is not None and gradient is not None and given.requires_grad:
            (given * gradient).sum().backward()


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        table: Tensor,
        pose: Tensor,
        motion: Tensor | None,
        lens: Intrinsics,
        terms: int,
        update: AdamUpdate | None,
        dropout: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        records, boxes, depths = backend_for(table).project(table, pose, lens, motion, terms)
        if dropout is not None:
            boxes *= dropout > 0
            records[:, _LOG_OPACITY].add_(dropout.clamp(min=1e-9).log2()).clamp_(max=math.log2(MAX_OPACITY))
        ctx.save_for_backward(table, pose, motion, boxes)
        ctx.settings = lens, terms, update
        ctx.mark_non_differentiable(boxes, depths)
        ctx.set_materialize_grads(False)
        return records, boxes, depths

    @staticmethod
    def backward(ctx: Any, d_records: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        table, pose, motion, boxes = ctx.saved_tensors
        lens, terms, update = ctx.settings
        d_table, d_pose, d_motion = backend_for(table).project_backward(
            table, pose, lens, motion, terms, boxes[2], d_records.contiguous(), update, ctx.needs_input_grad[1]
        )
        if update is not None:  # so that autograd refuses another pass that saved the old values
            torch.autograd.graph.increment_version(table)
        return d_table, d_pose, d_motion, None, None, None, None
