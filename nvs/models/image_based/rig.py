"""This module holds what the image-based models share: their cameras, view blending weights and depth range."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nvs import progress
from nvs.geometry.camera import Camera
from nvs.geometry.focus import typical_depths
from nvs.geometry.paths import farthest_point_sample
from nvs.geometry.selection import Selection
from nvs.geometry.view_selection import pose_distances
from nvs.models.base import Color, Geometry, Rendering, Viewpoint, selected
from nvs.models.init.points import points_and_background
from nvs.models.method import TrainingSet
from nvs.models.plane_sweep import inv_depth_range
from nvs.models.rays import camera_rays, inverse
from nvs.models.tangent_planes import plane_normals, with_slopes

_MAX_IMAGE_SIDE = 1 << 15


@dataclass(frozen=True, eq=False)
class CameraRig:
    cameras: Sequence[Camera]
    typical_depth: float  # of the scene
    background: Color
    has_alpha: bool  # Without alpha, every ray should meet something, so one that does not has found a hole.

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "CameraRig":
        rows, (depth, red, green, blue, has_alpha) = tensors["cameras"].cpu().numpy(), tensors["rig"].tolist()
        if rows.shape[1:] != (22,) or not (len(rows) and np.isfinite(rows).all() and 0 < depth < np.inf):
            raise ValueError("the cameras must be finite and [N, 22], and the depth above 0")
        if rows[:, :4].min() <= 0 or not 1 <= rows[:, :2].min() <= rows[:, :2].max() <= _MAX_IMAGE_SIDE:
            raise ValueError("a camera's size or focal length is out of range")
        cameras = [
            Camera(int(w), int(h), fx, fy, cx, cy, np.reshape(pose, (4, 4)))
            for w, h, fx, fy, cx, cy, *pose in rows.tolist()
        ]
        return cls(cameras, depth, (red, green, blue), bool(has_alpha))

    def tensors(self) -> dict[str, Tensor]:
        rows = [[c.width, c.height, c.fx, c.fy, c.cx, c.cy, *c.pose.ravel()] for c in self.cameras]
        arrays = {"cameras": rows, "rig": [self.typical_depth, *self.background, self.has_alpha]}
        return {name: torch.from_numpy(np.array(values, np.float64)) for name, values in arrays.items()}

    def keep_most_varied(self, count: int) -> list[int]:
        """Return the indices of up to `count` cameras, by farthest point sampling, with a note if any are left out."""
        kept = farthest_point_sample(np.array([each.pose for each in self.cameras]), self.typical_depth, count)
        if len(kept) < len(self.cameras):
            progress.note(f"The model holds its photos, so it keeps only the {len(kept)} most varied of them.")
        return list(kept)

    def nearest(self, camera: Camera, count: int) -> list[tuple[int, float]]:
        """Return up to `count` indices, with weights that sum to 1. A camera fades out before another replaces it."""
        inv_distance = 1 / (pose_distances(camera, self.cameras, self.typical_depth) + 1e-4)
        order = np.argsort(-inv_distance, kind="stable")
        weights = inv_distance[order[:count]] - (0.999 * inv_distance[order[count]] if len(order) > count else 0)
        return list(zip(order.tolist(), (weights / weights.sum()).tolist(), strict=False))

    def to_rendering(self, viewpoint: Viewpoint, rgba: Tensor, holes: Tensor, inv_depth: Tensor | None) -> Rendering:
        """Take premultiplied `rgba` [4, H, W] and, for geometry, the median and mean `inv_depth` [2, H, W]."""
        background = rgba.new_tensor(viewpoint.background or self.background)[:, None, None]
        geometry = None
        if inv_depth is not None:
            median, mean = inverse(inv_depth)
            surface = torch.where(median > 0, inv_depth[0], inv_depth[1])
            normals = plane_normals(viewpoint.camera, with_slopes(surface))
            geometry = Geometry(median, mean, torch.where(surface > 0, normals, 0))
        return Rendering(rgba[:3] + (1 - rgba[3]) * background, rgba[3], geometry, None if self.has_alpha else holes)


def surface_maps(inv_depth: Tensor, rgba: Tensor) -> Tensor:
    """Return the median and mean inverse depth [2, H, W] of one surface [H, W] that is seen with this alpha."""
    return torch.stack([inv_depth * (rgba[3] > 0.5), inv_depth * (rgba[3] > 0)])


def selected_pixels(selection: Selection, camera: Camera, inv_depth: Tensor) -> Tensor:
    """Return whether [h, w] the selection keeps each point of a camera's `inv_depth` map, which has any size."""
    rays = camera_rays(camera.resized(inv_depth.shape[1], len(inv_depth)), inv_depth.device)
    distances = inverse(inv_depth).flatten() / (inv_depth.new_tensor(camera.forward) @ rays.directions)
    return selected(selection, rays.origins + rays.directions * distances).view_as(inv_depth)


@dataclass(frozen=True, eq=False)
class SceneExtent:
    """This is a first estimate of where a capture's scene is."""

    rig: CameraRig  # with the cameras of all training photos
    points: np.ndarray  # [N, 3] near the surface

    @classmethod
    def estimate(cls, data: TrainingSet, seed: int) -> "SceneExtent":
        points, background = points_and_background(data, seed)
        cameras = [view.camera for view in data.photos.views]
        depth = float(np.median(typical_depths(cameras, points)))
        return cls(CameraRig(cameras, depth, background, data.has_alpha), points)

    def inv_depth_range(self, camera: Camera) -> tuple[float, float]:
        """Return the least and the greatest. An object that is cut out by alpha has nothing far behind it."""
        far, near = inv_depth_range(camera, self.points) or (0.2 / self.rig.typical_depth, 3 / self.rig.typical_depth)
        return 2 * far if self.rig.has_alpha else far, near
