"""These losses tie the rendered depth to what was known before training: points, planes, the sky and a phone's depth.

The depth loss is sparse depth supervision as in DS-NeRF (Deng et al. 2022), but without tracks, so it must allow for
points that a photo does not show. A photo with measured depth is tied to that as well. Each loss reads a few thousand
pixels of a step that renders depth anyway.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from nvs.kernels import splat_layout as layout
from nvs.kernels.device_values import on_device
from nvs.kernels.formulas.depth_normal import blended_inv_depth
from nvs.kernels.splat_layout import Intrinsics
from nvs.models.init.sky import SKY, SOLID
from nvs.models.init.survey import Survey
from nvs.models.method import Step, TrainingSet
from nvs.models.splats.clearance import empty_spheres
from nvs.models.splats.config import SplatConfig
from nvs.models.splats.model import SplatModel
from nvs.models.splats.sky_dome import SkyDome
from nvs.project.measured_depth import measured_inv_depth
from nvs.project.views import View

_PREFIX = "prior."
_SAMPLES = 4096  # points, and pixels of the sky's labels, in a step
_LABEL_SIDE = 160
_MEASURED_SIDE = 256  # of the grid on which measured depth is sampled
_MAX_MEASURED = 2_000_000  # samples of all views
_MEASURED_WEIGHT = 3.0  # relative to the loss on points
_MIN_WEIGHT = 100  # points; a photo that shows fewer has a smaller loss
# The median's gradient only moves a splat. The mean's also changes opacities, which closes holes but costs PSNR.
_MEDIAN_SHARE = 0.9
# From these relative errors of depth, in front of a point and behind it, the loss grows only as the logarithm.
_FRONT_SCALE, _BEHIND_SCALE = 0.03, 0.2
_HIDDEN = 0.15  # A surface so much nearer hides the point. If it is plain, even a weak pull would move it all the way.
# These are inverse depths, over that of the dome. On the sky the loss grows as the logarithm from the first, so that it
# tells on floaters at any distance. Solid pixels are pulled up to the second.
_SKY_SCALE, _MIN_SOLID = 16.0, 4.0
_DEPTH_CHANNELS = layout.ALPHA_CHANNEL, layout.INV_DEPTH_CHANNEL, layout.MEDIAN_CHANNEL


class DepthTargets(NamedTuple):
    """One step's share of a `DepthPrior`. A loss whose target is None is left out."""

    anchors: Tensor | None = None  # [4, N]
    measured: Tensor | None = None  # [3, M]
    sky_pixels: Tensor | None = None  # int64 [rows, columns]: flat indices into the image
    sky_labels: Tensor | None = None  # uint8 [rows, columns]


@dataclass(frozen=True, eq=False)
class DepthPrior:
    points: Tensor  # [4, N]: the survey's anchors, in random order
    sky_views: Tensor  # int64 [V], on the CPU: the views that have labels
    sky_labels: Tensor  # uint8 [V, _LABEL_SIDE, _LABEL_SIDE], stretched over the photo; see nvs.models.init.sky
    spheres: Tensor  # [K, 4]; see nvs.models.splats.clearance
    measured: Tensor | None = None  # [V, 3, M]: samples of each view's measured depth; see `_sample_measured`

    @classmethod
    def of(cls, data: TrainingSet, survey: Survey, model: SplatModel, rng: np.random.Generator) -> "DepthPrior":
        labels = {} if survey.sky is None or model.sky is None else survey.sky.labels
        size = _LABEL_SIDE, _LABEL_SIDE
        stretched = [cv2.resize(each, size, interpolation=cv2.INTER_NEAREST_EXACT) for each in labels.values()]
        spheres = empty_spheres(np.array([view.camera.position for view in data.photos.views]), survey.points)
        if not survey.has_depth_range:  # The scene itself may lie in them.
            spheres[:, 3] = 0
        return cls(
            torch.tensor(rng.permutation(survey.anchors).T.copy(), dtype=torch.float32, device=model.device),
            torch.tensor(list(labels), dtype=torch.int64, device="cpu"),
            torch.tensor(np.array(stretched, np.uint8).reshape(-1, *size), device=model.device),
            torch.tensor(spheres, dtype=torch.float32, device=model.device),
            _sample_measured(data.photos.views, rng, model.device),
        )

    @classmethod
    def from_tensors(cls, state: dict[str, Tensor]) -> "DepthPrior | None":
        """Return None for the state of a run that began without one."""
        tensors = {name.removeprefix(_PREFIX): values for name, values in state.items() if name.startswith(_PREFIX)}
        return cls(**tensors | {"sky_views": tensors["sky_views"].cpu()}) if tensors else None

    def tensors(self) -> dict[str, Tensor]:
        return {_PREFIX + name: values for name, values in vars(self).items() if values is not None}

    def targets(self, step: Step, lens: Intrinsics, config: SplatConfig, sky: SkyDome | None) -> DepthTargets:
        """Draw what a step's losses compare with. The shapes depend only on the image's size, as a CUDA graph needs."""
        targets, views = DepthTargets(), self.sky_views.tolist()
        if config.depth_weight and self.points.shape[1]:
            first = int(step.rng.integers(max(self.points.shape[1] - _SAMPLES, 0) + 1))
            targets = targets._replace(anchors=self.points[:, first : first + _SAMPLES])
        if config.depth_weight and self.measured is not None:
            targets = targets._replace(measured=self.measured[step.view])
        if config.sky_weight and sky is not None and step.view in views:
            pixels, labels = _sample_sky(self.sky_labels[views.index(step.view)], lens, step.rng)
            targets = targets._replace(sky_pixels=pixels, sky_labels=labels)
        return targets


def depth_losses(
    image: Tensor, pose: Tensor, lens: Intrinsics, targets: DepthTargets, config: SplatConfig, sky: SkyDome | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the `image` [ALL_CHANNELS, H, W], which the normal loss takes from here, and the weighted terms."""
    terms = {}
    if targets.anchors is not None:
        image, loss = _anchor_loss(image, targets.anchors, pose, lens)
        terms["depth"] = config.depth_weight * loss
    if targets.measured is not None:
        image, loss = _measured_depth_loss(image, targets.measured, lens)
        terms["measured_depth"] = config.depth_weight * _MEASURED_WEIGHT * loss
    if targets.sky_pixels is not None and targets.sky_labels is not None and sky is not None:
        image, loss = _sky_loss(image, targets.sky_pixels, targets.sky_labels, sky.distance)
        terms["sky"] = config.sky_weight * loss
    return image, terms


def _anchor_loss(image: Tensor, points: Tensor, pose: Tensor, lens: Intrinsics) -> tuple[Tensor, Tensor]:
    """A surface behind a point is wrong from any side. One in front may only hide it, and so costs far less."""
    fx, fy, cx, cy = on_device(lens, image.device)[:4]
    right, up, back = (pose[:3, :3, None] * (points[:3] - pose[:3, 3:])[:, None]).sum(0)
    depth = (-back).clamp(min=lens.near)
    x, y = right / depth * fx + cx, cy - up / depth * fy
    seen = (depth > lens.near) & (x >= 0) & (x < lens.width) & (y >= 0) & (y < lens.height)
    pixels = torch.where(seen, y.long() * lens.width + x.long(), 0)
    image, (alpha, total, median) = _Sample.apply(image, pixels, _DEPTH_CHANNELS)
    errors = blended_inv_depth((alpha, total, median), _MEDIAN_SHARE) * depth - 1
    scales = _BEHIND_SCALE + (_FRONT_SCALE - _BEHIND_SCALE) * (errors > 0)
    weights = seen * (points[3] / depth).clamp(max=1).square()  # as the share of the image that a point stands for
    factors = weights * scales * ((alpha > 0.5) & (errors < _HIDDEN)) / weights.sum().clamp(min=_MIN_WEIGHT)
    return image, ((errors.abs() / scales).log1p() * factors).sum()


def _sample_sky(labels: Tensor, lens: Intrinsics, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return the flat indices of a regular grid of pixels at a random offset, and a photo's `labels` there."""
    height, width = lens.height, lens.width
    stride = max(1, min(round(math.sqrt(height * width / _SAMPLES)), height, width))
    rows, columns = (
        torch.arange(size // stride, device=labels.device) * stride + int(rng.integers(stride + size % stride))
        for size in (height, width)
    )
    label_rows, label_columns = (
        (2 * places + 1) * _LABEL_SIDE // (2 * size) for places, size in ((rows, height), (columns, width))
    )
    return rows[:, None] * width + columns, labels[label_rows[:, None], label_columns]


def _sky_loss(image: Tensor, pixels: Tensor, labels: Tensor, distance: float) -> tuple[Tensor, Tensor]:
    """Nothing may lie in front of the sky, and the dome must not stand in for anything else."""
    image, (total,) = _Sample.apply(image, pixels, (layout.INV_DEPTH_CHANNEL,))
    inv_depth = (total * (distance / _SKY_SCALE)).clamp(min=0)
    costs = inv_depth.log1p() * (labels == SKY) + (_MIN_SOLID / _SKY_SCALE - inv_depth).relu() * (labels == SOLID)
    return image, costs.mean()


def _sample_measured(views: Sequence[View], rng: np.random.Generator, device: torch.device) -> Tensor | None:
    """Return [V, 3, M] of x / z, y / z and z in each camera's OpenCV axes, or None if no view has measured depth.

    They move with a camera whose pose is refined. A view that has no measurement gets zeros.
    """
    if not any(view.depth_path for view in views):
        return None
    samples = np.zeros((len(views), 3, min(_SAMPLES, _MAX_MEASURED // len(views))), np.float32)
    for own, view in zip(samples, views, strict=True):
        camera = view.camera.fitted(_MEASURED_SIDE)
        if (inv_depth := measured_inv_depth(view, camera)) is not None:
            rows, columns = rng.permutation(np.argwhere(inv_depth > 0))[: own.shape[1]].T
            x, y = (columns + 0.5 - camera.cx) / camera.fx, (rows + 0.5 - camera.cy) / camera.fy
            own[:, : len(rows)] = x, y, 1 / inv_depth[rows, columns]
    return torch.from_numpy(samples).to(device)


def _measured_depth_loss(image: Tensor, samples: Tensor, lens: Intrinsics) -> tuple[Tensor, Tensor]:
    """Nothing hides what the photo's own sensor measured, so a surface in front is as wrong as one behind."""
    (x, y, depth), (fx, fy, cx, cy) = samples, on_device(lens, image.device)[:4]
    columns = (x * fx + cx).clamp(0, lens.width - 1).long()
    rows = (y * fy + cy).clamp(0, lens.height - 1).long()
    image, (alpha, total, median) = _Sample.apply(image, rows * lens.width + columns, _DEPTH_CHANNELS)
    errors = blended_inv_depth((alpha, total, median), _MEDIAN_SHARE) * depth - 1
    costs = (errors.abs() / _BEHIND_SCALE).log1p() * _BEHIND_SCALE * ((alpha > 0.5) & (depth > 0))
    return image, costs.mean()


class _Sample(torch.autograd.Function):
    """Return the image itself, and the values [C, ...] of some channels at flat pixel indices [...].

    The samples' gradient is added into that of the image, in place. Plain indexing would fill and add a second image.
    """

    @staticmethod
    def forward(ctx: Any, image: Tensor, pixels: Tensor, channels: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        ctx.indices = torch.stack([pixels + channel * image[0].numel() for channel in channels])
        return image.view_as(image), image.take(ctx.indices)

    @staticmethod
    def backward(ctx: Any, d_image: Tensor, d_samples: Tensor) -> tuple[Tensor, None, None]:
        d_image.view(-1).index_add_(0, ctx.indices.flatten(), d_samples.flatten())
        return d_image, None, None
