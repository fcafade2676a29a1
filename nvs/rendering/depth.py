"""This module measures a scene's depth from the model alone, since a capture may have no sparse points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.geometry.view_selection import evenly_spaced
from nvs.models.base import Model, Rendering, Viewpoint

_LONG_SIDE = 128
_MIN_ALPHA = 0.1  # the least opacity whose depth means anything


@dataclass(frozen=True, eq=False)
class CoarseDepthMap:
    camera: Camera  # reduced
    depth: np.ndarray  # [H, W]; 0 where there is no surface

    def surface(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the unprojected points [N, 3] and their depths [N]."""
        camera, hit = self.camera, self.depth > 0
        depths = self.depth[hit].astype(float)
        return camera.position + camera.directions(camera.pixel_centres()[hit]) * depths[:, None], depths


def surface_depth(rendering: Rendering, faint: bool) -> Tensor:
    """Return the median depth [H, W], or 0. With `faint`, translucent pixels without one take their mean depth.

    That suits photos without alpha, in which every pixel shows a surface even where the model has left it translucent.
    """
    geometry = rendering.geometry
    assert geometry is not None
    depth = geometry.depth
    if faint:
        depth = torch.where((depth == 0) & (rendering.alpha > _MIN_ALPHA), geometry.mean_depth, depth)
    return depth.nan_to_num(0, 0, 0)


def render_coarse_depth(
    model: Model, viewpoints: Sequence[Viewpoint], count: int = 16, *, faint: bool = False
) -> list[CoarseDepthMap]:
    """Render small depth maps from up to `count` evenly spaced viewpoints."""
    depth_maps = []
    for index in evenly_spaced(len(viewpoints), count):
        camera = viewpoints[index].camera.fitted(_LONG_SIDE)
        rendering = model.render(replace(viewpoints[index], camera=camera), geometry=True)
        depth_maps.append(CoarseDepthMap(camera, surface_depth(rendering, faint).cpu().numpy()))
    return depth_maps


def depth_percentile(depth_maps: Sequence[CoarseDepthMap], percent: float) -> float | None:
    """Return the percentile over all pixels that show a surface, or None if none does."""
    depths = np.concatenate([each.depth[each.depth > 0] for each in depth_maps])
    return float(np.percentile(depths, percent)) if len(depths) else None
