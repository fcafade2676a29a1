"""The model's depth from one camera, laid out for looking up many points at once.

Fusion works in grid space, where voxel (i, j, k) lies at (i, j, k). That makes it the same at every scale, and lets
float32 do however far from the origin the scene is. Points are planar there: [3, ...].
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as functional
from torch import Tensor

from nvs.geometry.camera import Camera, Window
from nvs.models.base import Model, Rendering
from nvs.project.views import View
from nvs.rendering.pictures import viewpoint_of
from nvs.rendering.survey import surface_depth

EMPTY = 1e9  # the depth of a ray that meets nothing
UNKNOWN = -1e9  # outside the picture, or masked: as if every point were hidden

_LEAST_TRUST = 0.02  # so that a surface which no view shows well still gets what there is
_BESIDE_EDGE = 0.3  # the trust of an empty pixel next to a solid one
_HAZY = 4.0  # pixels' footprints between mean and median depth, at which a pixel counts half


@dataclass(frozen=True, eq=False)
class VoxelGrid:
    origin: np.ndarray  # [3] where voxel (0, 0, 0) lies in the project frame
    voxel: float

    def to_grid(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origin) / self.voxel

    def to_world(self, points: np.ndarray) -> np.ndarray:
        return points * self.voxel + self.origin


@dataclass(frozen=True, eq=False)
class DepthMap:
    """Its pictures have a border of one UNKNOWN pixel, which the camera includes."""

    camera: Camera  # in grid space
    depth: Tensor  # [H, W] in voxels
    trust: Tensor  # uint8 [H, W]: how much each pixel counts

    def on_device(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.depth.device)

    def projection(self) -> Tensor:
        """[3, 4], from a point to (x depth, y depth, depth)."""
        return self.on_device(self.camera.projection())

    def gaps(self, points: Tensor) -> Tensor:
        """[N]: how far in front of the surface points [3, N] are."""
        height, width = self.depth.shape
        matrix = self.projection()
        x, y, depth = torch.addmm(matrix[:, 3:], matrix[:, :3], points)
        inverse = depth.reciprocal().clamp_(0, 1e6)  # 0 sends what is behind the camera to the border
        columns, rows = (x * inverse).clamp_(0, width - 1).int(), (y * inverse).clamp_(0, height - 1).int()
        return self.depth.view(-1).index_select(0, columns.add_(rows, alpha=width)).sub_(depth)

    def may_see(self, centres: Tensor, radius: float) -> Tensor:
        """bool [N]: whether balls about centres [3, N] reach into the picture."""
        x, y, depth = self.camera.projection()
        sides = np.stack([x, y, self.camera.width * depth - x, self.camera.height * depth - y])
        planes = self.on_device(sides / np.linalg.norm(sides[:, :3], axis=1, keepdims=True))
        return torch.addmm(planes[:, 3:], planes[:, :3], centres).amin(0) > -radius

    def surface_points(self, far: float, stride: int) -> Tensor:
        """[3, N], from every `stride`th row and column, where the depth is below `far`."""
        depth = self.depth[::stride, ::stride]
        rows, columns = torch.nonzero((depth > 0) & (depth < min(far, EMPTY)), as_tuple=True)
        pixels = torch.stack([columns * stride + 0.5, rows * stride + 0.5, torch.ones_like(rows)])
        back = self.on_device(np.linalg.inv(self.camera.projection()[:, :3]))
        return back @ pixels * depth[rows, columns] + self.on_device(self.camera.position)[:, None]


def render_depth_map(model: Model, view: View, window: Window, scale: float, grid: VoxelGrid, faint: bool) -> DepthMap:
    """Of a `window` of the photo, at `scale` times its size. `faint` is as for `surface_depth`."""
    camera = view.camera.cut(window).scaled(scale)
    rendering = model.render(replace(viewpoint_of(view), camera=camera), geometry=True)
    depth = surface_depth(rendering, faint)
    trust = _trust(rendering, depth, camera).clamp_(_LEAST_TRUST, 1).mul_(255).byte()
    depth = torch.where(depth > 0, depth / grid.voxel, EMPTY).clamp(max=EMPTY)
    if (mask := view.read_mask()) is not None:
        # Training never looked at these pixels, so the model may show anything there.
        left, top, right, bottom = window
        kept = torch.as_tensor(mask[top:bottom, left:right], dtype=torch.float32, device=depth.device)
        depth[functional.adaptive_avg_pool2d(kept[None], (camera.height, camera.width))[0] < 0.5] = UNKNOWN
    pose = camera.pose.copy()
    pose[:3, 3] = grid.to_grid(camera.position)
    bordered = Camera(camera.width + 2, camera.height + 2, camera.fx, camera.fy, camera.cx + 1, camera.cy + 1, pose)
    border = (1, 1, 1, 1)
    return DepthMap(bordered, functional.pad(depth, border, value=UNKNOWN), functional.pad(trust, border))


def _trust(rendering: Rendering, depth: Tensor, camera: Camera) -> Tensor:
    """[H, W] from 0 to 1. It is low where a surface is grazed or ends, and where it is faint or hazy."""
    assert rendering.geometry is not None
    nearness = torch.where(depth > 0, depth.reciprocal(), 0)
    padded = functional.pad(nearness[None], (1, 1, 1, 1), "replicate")[0]
    across = (padded[1:-1, 2:] - padded[1:-1, :-2]) * (camera.fx / 2)
    down = (padded[2:, 1:-1] - padded[:-2, 1:-1]) * (camera.fy / 2)
    slopes = across.square_().add_(down.square_())
    cosines = nearness * (nearness.square() + slopes).rsqrt_()
    haze = (rendering.geometry.mean_depth * nearness - 1) * (camera.fx / _HAZY)
    solid = cosines * rendering.alpha.square() / (1 + haze.abs_())
    return torch.where(depth > 0, solid, torch.where(slopes > 0, _BESIDE_EDGE, 1 - rendering.alpha)).nan_to_num_(0)
