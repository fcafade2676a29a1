"""Projecting points into source photos, and sampling the photos' features there."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.models.image_based.photos import sample

_MIN_DEPTH = 1e-6


def project(cameras: Sequence[Camera], points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Project `points` [3, ...] into each of V cameras, in float32 even under autocast.

    Return their image coordinates [V, ..., 2], which run from -1 to 1 between an image's edges as `grid_sample` takes
    them; their depths [V, ...]; and whether [V, ...] they are in front of the camera and within its image.
    """
    to_unit = np.array([[1, 0, -1], [0, 1, -1], [0, 0, 1]])
    matrices = points.new_tensor(np.stack([to_unit @ camera.resized(2, 2).projection() for camera in cameras]))
    with torch.autocast(points.device.type, enabled=False):
        projected = (matrices[..., :3] @ points.flatten(1) + matrices[..., 3:]).unflatten(2, points.shape[1:])
    depths = projected[:, 2]
    coords = (projected[:, :2] / depths[:, None].clamp(min=_MIN_DEPTH)).clamp(-2, 2)
    visible = (depths > _MIN_DEPTH) & (coords.abs().amax(1) <= 1)
    return coords.movedim(1, -1), depths, visible


def sample_features(maps: Sequence[Tensor], coords: Tensor) -> Tensor:
    """Interpolate each of V `maps` [C, h, w] at its `coords` [V, ..., 2] from `project`, giving [V, ..., C].

    A map covers its whole photo, at any resolution. Beyond its edge, the edge's values go on.
    """
    return torch.stack([each.T for each in _interpolate(maps, coords)]).view(*coords.shape[:-1], len(maps[0]))


def sample_planar(maps: Sequence[Tensor], coords: Tensor) -> Tensor:
    """This is `sample_features` with the channels first and the points in one row, giving [C, V, N]."""
    return torch.stack(_interpolate(maps, coords), 1)


def _interpolate(maps: Sequence[Tensor], coords: Tensor) -> list[Tensor]:
    grids = (each.reshape(1, 1, -1, 2) for each in coords)
    return [sample(each.float(), grid, "bilinear", "border").squeeze(1) for each, grid in zip(maps, grids, strict=True)]
