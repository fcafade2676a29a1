"""The splats that training starts from."""

import numpy as np
import torch
from scipy.spatial import KDTree

from nvs.geometry.sh import SH_C0
from nvs.kernels.splat_layout import MAX_SH_TERMS
from nvs.models.base import WHITE, Color
from nvs.models.init.dense_points import dense_points
from nvs.models.init.gap_filling import fill_gaps
from nvs.models.init.points import initial_points
from nvs.models.method import TrainingSet
from nvs.models.splats.model import SplatModel, pack
from nvs.resources import usable_cores

_GUESSED_POINTS = 20_000
_OPACITY_LOGIT = -1.0
_SIZE = 0.7  # of the distance to the neighbours
_LARGEST = 0.05  # of the distance to the nearest camera
_NEAR = 0.05  # of the points' typical distance to the nearest camera


def initial_splats(data: TrainingSet, most: int, random: np.random.Generator) -> SplatModel:
    """One round splat on each of up to `most` points, about as large as the gaps between them."""
    points, colours = initial_points(data, min(_GUESSED_POINTS, most), random)
    if len(points) == len(data.points):  # guessed ones are dense already
        if len(points) < most:
            swept, swept_colours = dense_points(data.photos, points, colours)
            points, colours = np.concatenate([points, swept]), np.concatenate([colours, swept_colours])
        added, added_colours = fill_gaps(data.photos, points, random)
        chosen = np.concatenate([len(points) + np.arange(len(added)), random.permutation(len(points))])[:most]
        points, colours = np.concatenate([points, added]), np.concatenate([colours, added_colours])
    else:
        chosen = random.permutation(len(points))[:most]
    chosen = chosen[_morton_order(points[chosen])]
    points, colours = points[chosen], colours[chosen]

    distances = KDTree([view.camera.position for view in data.photos.views]).query(points)[0]
    gaps = KDTree(points, balanced_tree=False).query(points, 4, eps=0.5, workers=usable_cores())[0][:, 1:].mean(1)
    typical = float(np.median(distances))
    sizes = np.clip(_SIZE * gaps, 1e-4 * typical, _LARGEST * np.maximum(distances, 0.1 * typical))
    harmonics = np.zeros((len(points), MAX_SH_TERMS, 3), np.float32)
    harmonics[:, 0] = (colours - 0.5) / SH_C0
    parts = {
        "positions": points,
        "log_scales": np.log(sizes)[:, None].repeat(3, 1),
        "quaternions": np.tile([1.0, 0, 0, 0], (len(points), 1)),
        "opacity_logits": np.full(len(points), _OPACITY_LOGIT),
        "harmonics": harmonics,
    }
    table = pack({name: torch.from_numpy(values) for name, values in parts.items()}).to(data.device)
    red, green, blue = colours.mean(0).tolist()
    background: Color = WHITE if data.has_alpha else (red, green, blue)
    return SplatModel(table, _NEAR * typical, background)


def _morton_order(points: np.ndarray) -> np.ndarray:
    """An order that keeps neighbours together, so that most blocks of the table are wholly in view or wholly out.

    Cells hold equal numbers of points along each axis, so distant outliers do not crowd the rest into one.
    """
    cells = points.argsort(0).argsort(0) * 1024 // len(points)
    codes = sum(((cells[:, axis] >> bit) & 1) << (3 * bit + axis) for axis in range(3) for bit in range(10))
    return np.argsort(codes, kind="stable")
