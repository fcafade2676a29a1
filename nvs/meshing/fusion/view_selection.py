"""Which photos a mesh is made from, and which part of each."""

from collections.abc import Sequence

import numpy as np

from nvs.geometry.box import OrientedBox
from nvs.geometry.camera import Camera, Window
from nvs.geometry.paths import farthest_point_sample
from nvs.geometry.view_selection import median_view_count
from nvs.models.base import Model
from nvs.project.views import View
from nvs.rendering.pictures import viewpoint_of
from nvs.rendering.survey import survey

_USUAL_VIEWS = 120
_WITNESSES = 12  # of a typical place: a flight or a walk needs more views than a subject does
_SAMPLES = 500
_MARGIN = 0.15  # of a window's size; splats far outside a picture are drawn less exactly


def choose_views(model: Model, views: Sequence[View], faint: bool) -> Sequence[View]:
    """The most varied of them, and enough that each place stays in several."""
    if len(views) <= _USUAL_VIEWS:
        return views
    glances = survey(model, [viewpoint_of(view) for view in views], faint=faint)
    points, depths = (np.concatenate(parts) for parts in zip(*(glance.surface() for glance in glances), strict=True))
    if not len(points):
        return views[:_USUAL_VIEWS]
    points, distance = np.random.default_rng(0).choice(points, _SAMPLES), float(np.median(depths))
    witnesses = median_view_count([view.camera for view in views], points, distance)
    count = max(_USUAL_VIEWS, int(len(views) * _WITNESSES / witnesses))
    return [
        views[index] for index in farthest_point_sample(np.array([view.camera.pose for view in views]), distance, count)
    ]


def window_on(crop: OrientedBox | None, camera: Camera) -> Window | None:
    """The part of the picture that can show what is within `crop`. None if no part can."""
    size = np.array([camera.width, camera.height])
    if crop is None:
        return 0, 0, camera.width, camera.height
    pixels, depths = camera.project(crop.corners())
    if (depths <= 0).any():
        return window_on(None, camera) if (depths > 0).any() else None
    low, high = pixels.min(0), pixels.max(0)
    if (low >= size).any() or (high <= 0).any():
        return None
    margin = _MARGIN * (high - low).max() + 2
    left, top, right, bottom = np.clip([low - margin, high + margin], 0, size).astype(int).ravel().tolist()
    return left, top, right, bottom
