"""The cameras of an image-based model, and what both kinds do with them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs.geometry.camera import Camera
from nvs.geometry.focus import typical_depths
from nvs.geometry.view_selection import pose_embedding
from nvs.models.base import WHITE, Color, Geometry, Rendering, Viewpoint
from nvs.models.init.points import initial_points
from nvs.models.method import TrainingSet
from nvs.models.plane_sweep import inv_depth_range
from nvs.models.rays import pixel_grid

_GUESSED_POINTS = 3000
_LARGEST_SIDE = 1 << 15


@dataclass(frozen=True, eq=False)
class CameraRig:
    cameras: Sequence[Camera]
    depth: float  # of the scene, typically
    background: Color
    has_alpha: bool  # if not, every ray meets something, so one that meets nothing has found a hole

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "CameraRig":
        rows, (depth, red, green, blue, has_alpha) = tensors["cameras"].cpu().numpy(), tensors["rig"].tolist()
        if rows.shape[1:] != (22,) or not (len(rows) and np.isfinite(rows).all() and 0 < depth < np.inf):
            raise ValueError("the cameras must be finite and [N, 22], and the depth above 0")
        if rows[:, :4].min() <= 0 or not 1 <= rows[:, :2].min() <= rows[:, :2].max() <= _LARGEST_SIDE:
            raise ValueError("a camera's size or focal length is out of range")
        cameras = [
            Camera(int(w), int(h), fx, fy, cx, cy, np.reshape(pose, (4, 4)))
            for w, h, fx, fy, cx, cy, *pose in rows.tolist()
        ]
        return cls(cameras, depth, (red, green, blue), bool(has_alpha))

    def tensors(self) -> dict[str, Tensor]:
        rows = [[c.width, c.height, c.fx, c.fy, c.cx, c.cy, *c.pose.ravel()] for c in self.cameras]
        facts = {"cameras": rows, "rig": [self.depth, *self.background, self.has_alpha]}
        return {name: torch.from_numpy(np.array(values, np.float64)) for name, values in facts.items()}

    def nearest(self, camera: Camera, count: int) -> list[tuple[int, float]]:
        """Up to `count` indices, with weights that sum to 1. One fades out before it is replaced, so nothing pops."""
        spots = pose_embedding(np.array([each.pose for each in (camera, *self.cameras)]), self.depth)
        closeness = 1 / (np.linalg.norm(spots[1:] - spots[0], axis=1) + 1e-4)
        order = np.argsort(-closeness, kind="stable")
        weights = closeness[order[:count]] - (0.999 * closeness[order[count]] if len(order) > count else 0)
        return list(zip(order.tolist(), (weights / weights.sum()).tolist(), strict=False))

    def rendering(self, viewpoint: Viewpoint, planes: Tensor, holes: Tensor, nearness: Tensor | None) -> Rendering:
        """From colour times alpha, and alpha: [4, H, W]. Geometry needs the median and mean `nearness` [2, H, W]."""
        background = planes.new_tensor(viewpoint.background or self.background)[:, None, None]
        geometry = None
        if nearness is not None:
            median, mean = torch.where(nearness > 0, nearness.reciprocal(), 0)
            geometry = Geometry(
                median, mean, _normals(viewpoint.camera, torch.where(median > 0, nearness[0], nearness[1]))
            )
        return Rendering(
            planes[:3] + (1 - planes[3]) * background, planes[3], geometry, None if self.has_alpha else holes
        )


@dataclass(frozen=True, eq=False)
class SceneExtent:
    """A first idea of where a capture's scene is."""

    photos: CameraRig  # with the cameras of all training photos
    points: np.ndarray  # [N, 3] near the surface

    @classmethod
    def of(cls, data: TrainingSet, seed: int) -> "SceneExtent":
        points, colours = initial_points(data, _GUESSED_POINTS, np.random.default_rng(seed))
        cameras = [view.camera for view in data.photos.views]
        red, green, blue = WHITE if data.has_alpha else colours.mean(0).tolist()
        return cls(
            CameraRig(cameras, float(np.median(typical_depths(cameras, points))), (red, green, blue), data.has_alpha),
            points,
        )

    def nearness_range(self, camera: Camera) -> tuple[float, float]:
        """The least and the most. An object that alpha outlines has nothing far behind it."""
        least, most = inv_depth_range(camera, self.points) or (0.2 / self.photos.depth, 3 / self.photos.depth)
        return 2 * least if self.photos.has_alpha else least, most


def _normals(camera: Camera, nearness: Tensor) -> Tensor:
    """[3, H, W]. A plane's nearness is linear in the picture, and its coefficients are the plane's normal."""
    padded, (x, y, _) = (
        functional.pad(nearness[None], (1, 1, 1, 1), "replicate")[0],
        pixel_grid(camera, nearness.device),
    )
    across, down = (
        torch.where((after - nearness).abs() < (nearness - before).abs(), after - nearness, nearness - before)
        for before, after in ((padded[1:-1, :-2], padded[1:-1, 2:]), (padded[:-2, 1:-1], padded[2:, 1:-1]))
    )  # of the two sides, the gentler, which does not cross an outline
    at_centre = nearness - across * (x - camera.cx) - down * (y - camera.cy)
    local = torch.stack([-across * camera.fx, down * camera.fy, at_centre]) / nearness.clamp(min=1e-20)
    return functional.normalize(torch.einsum("ij,jhw->ihw", local.new_tensor(camera.pose[:3, :3]), local), dim=0) * (
        nearness > 0
    )
