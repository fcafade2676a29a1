"""The space around the camera path is kept empty, because splats there veil the views between the photos.

The camera that passes such a floater does not see it, and those that do are too far away to tell its depth. So no
photometric loss removes it.
"""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from nvs.geometry.view_selection import evenly_spaced
from nvs.kernels.splat_layout import LOG_SCALE, OPACITY_LOGIT, POSITION, QUATERNION

_MAX_SPHERES = 1024
_STRAY_POINTS = 12  # so many of the nearest points may be mismatches
_CLEARED_LOGIT = -20.0
_MAX_SCALE = 0.3  # of the distance to a camera, which then lies beyond an alpha of 1/255
_MAX_PAIRS = 1 << 22  # of distances that are held at once


def empty_spheres(cameras: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return [K, 4], a centre and its distance to the scene's `points` [N, 3], at and between the `cameras` [C, 3].

    A sphere beside a wall is small, and so is one between two cameras that have a wall between them.
    """
    neighbours = KDTree(cameras).query(cameras, range(1, min(3, len(cameras)) + 1))[1]
    centres = np.unique(((cameras[:, None] + cameras[neighbours]) / 2).reshape(-1, 3), axis=0)
    centres = centres[evenly_spaced(len(centres), _MAX_SPHERES)]
    distances = KDTree(points, balanced_tree=False).query(centres, [min(_STRAY_POINTS + 1, len(points))])[0]
    return np.hstack([centres, distances])


def clear_spheres(table: Tensor, spheres: Tensor, share: float) -> None:
    """Make transparent, for pruning, the splats that lie within a `share` of the radius of any of `spheres` [K, 4]."""
    centres, radii = spheres[:, :3], share * spheres[:, 3]
    positions = table[:, POSITION:LOG_SCALE].transpose(1, 2)

    def gaps(points: Tensor) -> Tensor:
        chunks = points.reshape(-1, 3).split(_MAX_PAIRS // len(radii))
        return torch.cat([(torch.cdist(chunk, centres) - radii).amin(1) for chunk in chunks]).view(points.shape[:-1])

    # A block holds neighbours, so its bounding sphere rules most of them out at once.
    near = gaps(positions[:, 0]) < (positions - positions[:, :1]).square().sum(2).amax(1).sqrt()
    logits = table[near, OPACITY_LOGIT]
    table[near, OPACITY_LOGIT] = torch.where(gaps(positions[near]) < 0, logits.clamp(max=_CLEARED_LOGIT), logits)


def limit_scales(table: Tensor, cameras: Tensor, near: float) -> None:
    """Shorten the splats that reach as far as the nearest of a few `cameras` [C, 3].

    Few photos leave a distant splat free to grow along their rays. It then veils the views that it passes through.
    """
    positions = table[:, POSITION:LOG_SCALE].transpose(1, 2).flatten(0, 1)
    distances = torch.cdist(positions, cameras).amin(1).clamp(min=near).view(len(table), 1, -1)
    table[:, LOG_SCALE:QUATERNION].clamp_(max=(_MAX_SCALE * distances).log())
