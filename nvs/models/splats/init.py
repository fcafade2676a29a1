"""Training starts from one isotropic Gaussian on each initial point (Kerbl et al. 2023); see nvs.models.init."""

import numpy as np
import torch
from scipy.spatial import KDTree

from nvs.geometry.sh import SH_C0
from nvs.kernels.splat_layout import MAX_SH_TERMS
from nvs.models.init.dense_points import dense_points, fill_gaps
from nvs.models.init.points import background_color, initial_points
from nvs.models.method import TrainingSet
from nvs.models.splats.model import SplatModel, pack
from nvs.models.splats.scalar_field import morton_codes
from nvs.resources import usable_cores

_GUESSED_POINTS = 20_000
_OPACITY_LOGIT = -1.0
_SCALE = 0.7  # of the distance to the neighbours
_MAX_SCALE = 0.05  # of the distance to the nearest camera
_NEAR = 0.05  # of the points' typical distance to the nearest camera


def initial_splats(data: TrainingSet, max_splats: int, rng: np.random.Generator) -> SplatModel:
    """Put a splat on each of up to `max_splats` points, about as large as the gaps between them."""
    points, colors = initial_points(data, min(_GUESSED_POINTS, max_splats), rng)
    if len(points) == len(data.points):  # none were guessed; guessed points are dense already
        if len(points) < max_splats:
            dense, dense_colors = dense_points(data.photos, points, colors)
            points, colors = np.concatenate([points, dense]), np.concatenate([colors, dense_colors])
        added, added_colors = fill_gaps(data.photos, points, rng)
        chosen = np.concatenate([len(points) + np.arange(len(added)), rng.permutation(len(points))])[:max_splats]
        points, colors = np.concatenate([points, added]), np.concatenate([colors, added_colors])
    else:
        chosen = rng.permutation(len(points))[:max_splats]
    chosen = chosen[_morton_order(points[chosen])]
    points, colors = points[chosen], colors[chosen]

    distances = KDTree([view.camera.position for view in data.photos.views]).query(points)[0]
    gaps = KDTree(points, balanced_tree=False).query(points, 4, eps=0.5, workers=usable_cores())[0][:, 1:].mean(1)
    typical = float(np.median(distances))
    scales = np.clip(_SCALE * gaps, 1e-4 * typical, _MAX_SCALE * np.maximum(distances, 0.1 * typical))
    sh = np.zeros((len(points), MAX_SH_TERMS, 3), np.float32)
    sh[:, 0] = (colors - 0.5) / SH_C0
    tensors = {
        "positions": points,
        "log_scales": np.log(scales)[:, None].repeat(3, 1),
        "quaternions": np.tile([1.0, 0, 0, 0], (len(points), 1)),
        "opacity_logits": np.full(len(points), _OPACITY_LOGIT),
        "harmonics": sh,
    }
    table = pack({name: torch.from_numpy(values) for name, values in tensors.items()}).to(data.device)
    return SplatModel(table, _NEAR * typical, background_color(data, colors))


def _morton_order(points: np.ndarray) -> np.ndarray:
    """Return an order that keeps neighbours together, so that most blocks of the table are wholly in view or out.

    Cells hold equal numbers of points along each axis, so distant outliers do not crowd the rest into one.
    """
    cells = points.argsort(0).argsort(0) * 1024 // len(points)
    return morton_codes(torch.from_numpy(cells).flip(1)).argsort(stable=True).numpy()
