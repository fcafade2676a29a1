"""These are the depth maps that TSDF fusion takes, and their votes on a surface.

The maps are in grid space, and the points that they are queried at are planar: [3, N].
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nvs.errors import NvsError
from nvs.geometry.camera import Camera
from nvs.meshing.fusion.grid import VoxelGrid
from nvs.meshing.fusion.region import NOTHING_IN_BOUNDS, Region
from nvs.meshing.parallel import map_views
from nvs.meshing.stereo.matcher import Matcher
from nvs.project.views import View

EMPTY = 1e9  # the depth of a ray that meets nothing
UNKNOWN = -1e9  # the depth of a pixel that is masked, unmeasured or on the border, which hides every point
_PRIOR_DOUBT = 0.5  # in votes
_CHUNK = 2**17  # points, which stay in the cache
_DOUBT_IF_UNKNOWN = 50  # of 255: the view might have measured a true surface there
TRAIN_LONGER = "Train for longer with `nvs train --time`"


@dataclass(frozen=True, eq=False)
class DepthMap:
    """The images have a border of one UNKNOWN pixel, which the camera includes."""

    camera: Camera  # in grid space
    depth: Tensor  # [H, W] in voxels
    weight: Tensor  # uint8 [H, W]: how much each pixel counts in fusion
    cosine: Tensor  # uint8 [H, W]: how squarely the surface faces the camera
    confidence: Tensor  # uint8 [H, W]: how directly the photos measure the depth
    is_planar: Tensor  # bool [H, W]: whether the depth is that of a plane that was fitted as a whole

    def on_device(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.depth.device)

    def projection(self) -> Tensor:
        """Return the matrix [3, 4] from a point to (x depth, y depth, depth)."""
        return self.on_device(self.camera.projection())

    def _locate(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the flat pixel indices [N] of points [3, N], their signed distances [N] and inverse depths [N]."""
        height, width = self.depth.shape
        matrix = self.projection()
        x, y, depth = torch.addmm(matrix[:, 3:], matrix[:, :3], points)
        inv_depth = depth.reciprocal().clamp_(0, 1e6)  # 0 sends what is behind the camera to the border.
        columns, rows = (x * inv_depth).clamp_(0, width - 1).int(), (y * inv_depth).clamp_(0, height - 1).int()
        pixels = columns.add_(rows, alpha=width)
        surface, cosine = (each.view(-1).index_select(0, pixels) for each in (self.depth, self.cosine))
        return pixels, surface.sub_(depth).mul_(cosine).div_(255), inv_depth

    def signed_distance(self, points: Tensor) -> Tensor:
        """Return how far points [3, N] are in front of the surface that their pixels show, as [N]."""
        return self._locate(points)[1]

    def votes(self, points: Tensor, tolerance: Tensor, typical_depth: float) -> Tensor:
        """Return uint8 [3, N] for points [3, N], where 255 is one vote: support, support for a plane, and doubt.

        A view doubts a point that it sees through. It also doubts one where it has no depth, a little, and less so the
        further that is beyond the `typical_depth`.
        """
        pixels, distances, inv_depth = self._locate(points)
        confidence, is_planar = (each.view(-1).index_select(0, pixels) for each in (self.confidence, self.is_planar))
        support = confidence * (distances.abs() < tolerance)
        unmeasured = inv_depth.mul_(typical_depth).clamp_(max=1).square_().mul_(_DOUBT_IF_UNKNOWN).byte()
        doubt = torch.where(confidence == 0, unmeasured, confidence * (distances >= tolerance))
        return torch.stack([support, support * is_planar, doubt])

    def in_frustum(self, centers: Tensor, radii: Tensor) -> Tensor:
        """Return whether spheres with centers [3, N] and radii [N] reach into the view frustum, as bool [N]."""
        x, y, depth = self.camera.projection()
        sides = np.stack([x, y, self.camera.width * depth - x, self.camera.height * depth - y])
        planes = self.on_device(sides / np.linalg.norm(sides[:, :3], axis=1, keepdims=True))
        return torch.addmm(planes[:, 3:], planes[:, :3], centers).amin(0) > -radii

    def unproject(self, far: float, stride: int) -> Tensor:
        """Return the surface points [3, N] of every `stride`th row and column, where the depth is below `far`."""
        depth = self.depth[::stride, ::stride]
        rows, columns = torch.nonzero((depth > 0) & (depth < min(far, EMPTY)), as_tuple=True)
        pixels = torch.stack([columns * stride + 0.5, rows * stride + 0.5, torch.ones_like(rows)])
        inverse = self.on_device(np.linalg.inv(self.camera.projection()[:, :3]))
        return inverse @ pixels * depth[rows, columns] + self.on_device(self.camera.position)[:, None]


@dataclass(frozen=True, eq=False)
class DepthMaps:
    """This holds a depth map for each selected view, with the region and the grid that they were rendered for."""

    views: Sequence[View]
    maps: Sequence[DepthMap]
    region: Region
    grid: VoxelGrid
    matcher: Matcher | None  # of the photos, if stereo has checked the maps
    min_weight: float = 0.0  # A voxel counts as unobserved unless its weights in the maps add up to more.

    @property
    def device(self) -> torch.device:
        return self.maps[0].depth.device

    @property
    def min_views(self) -> int:
        """Unless stereo has checked it, a surface that only one or two of many views show is likely a floater."""
        return min(1 + len(self.maps) // 8, 3) if self.matcher is None else 1

    def surface_points(self, depth_map: DepthMap, stride: int) -> np.ndarray:
        """Return the points [N, 3] of every `stride`th row and column of one map that lie within the region."""
        points = depth_map.unproject(self.region.far / self.grid.voxel_size, stride).cpu().numpy().T
        return points[self.region.contains(self.grid.to_world(points))]

    def votes(self, points: np.ndarray, tolerance: float) -> np.ndarray:
        """Add up the maps' votes [3, N] on the points [N, 3], within `tolerance` voxels. A full vote counts 1."""
        planar = self.maps[0].on_device(np.ascontiguousarray(points.T))
        tolerances = self.maps[0].on_device(tolerance * self.grid.voxel_lengths(points))

        def add_up(chunk: tuple[Tensor, Tensor]) -> Tensor:
            total = torch.zeros_like(chunk[0], dtype=torch.int32)
            for depth_map in self.maps:
                total += depth_map.votes(*chunk, self.region.median_depth / self.grid.voxel_size)
            return total

        chunks = zip(planar.split(_CHUNK, 1), tolerances.split(_CHUNK), strict=True)
        return torch.cat(list(map_views(add_up, chunks, self.device)), 1).cpu().numpy() / np.float32(255)

    def confidence(self, points: np.ndarray, tolerance: float) -> np.ndarray:
        """Return the share [N] of the votes that are for a surface at the points [N, 3]. Few votes give a low one."""
        support, _, doubt = self.votes(points, tolerance)
        return support / (support + doubt + _PRIOR_DOUBT) * (support > self.min_views - 1)

    def check_not_empty(self, found: np.ndarray) -> None:
        if not len(found) and self.region.crop:
            raise NvsError(NOTHING_IN_BOUNDS)
        if not len(found):
            raise NvsError(
                "There is nothing to mesh: the model's views do not agree on any surface outside the masks. "
                f"{TRAIN_LONGER}, or try a lower --resolution."
            )
