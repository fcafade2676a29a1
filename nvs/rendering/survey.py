"""A quick, coarse look at how far away things are. It needs only the model, since a capture may have no points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.geometry.view_selection import evenly_spaced
from nvs.models.base import Model, Rendering, Viewpoint

_LONG_SIDE = 128
_FAINTEST = 0.1  # the least opacity whose depth means anything


@dataclass(frozen=True, eq=False)
class Glance:
    camera: Camera  # reduced
    depth: np.ndarray  # [H, W]; 0 where there is no surface

    def surface(self) -> tuple[np.ndarray, np.ndarray]:
        """The points [N, 3] that it shows, and their depths [N]."""
        camera, hit = self.camera, self.depth > 0
        depths = self.depth[hit].astype(float)
        return camera.position + camera.directions(camera.pixel_centres()[hit]) * depths[:, None], depths


def surface_depth(rendering: Rendering, faint: bool) -> Tensor:
    """[H, W] the median depth, or 0. With `faint`, surfaces too translucent to have one count at their mean depth.

    That suits photos without alpha: each of their pixels shows something, and a translucent wall is no window.
    """
    geometry = rendering.geometry
    assert geometry is not None
    depth = geometry.depth
    if faint:
        depth = torch.where((depth == 0) & (rendering.alpha > _FAINTEST), geometry.mean_depth, depth)
    return depth.nan_to_num(0, 0, 0)


def survey(model: Model, viewpoints: Sequence[Viewpoint], count: int = 16, *, faint: bool = False) -> list[Glance]:
    """Small depth maps from up to `count` of the viewpoints, evenly spaced."""
    glances = []
    for index in evenly_spaced(len(viewpoints), count):
        camera = viewpoints[index].camera
        camera = camera.scaled(min(1, _LONG_SIDE / max(camera.width, camera.height)))
        rendering = model.render(replace(viewpoints[index], camera=camera), geometry=True)
        glances.append(Glance(camera, surface_depth(rendering, faint).cpu().numpy()))
    return glances


def depth_percentile(glances: Sequence[Glance], percent: float) -> float | None:
    """Over all pixels that show a surface. None if none does."""
    depths = np.concatenate([glance.depth[glance.depth > 0] for glance in glances])
    return float(np.percentile(depths, percent)) if len(depths) else None
