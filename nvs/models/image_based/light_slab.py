"""A light slab (Levoy and Hanrahan 1996) holds the color of each ray by where it meets two planes.

Here (u, v) is a node of a regular grid on the camera plane, and (s, t) is a pixel of that node's image. All nodes face
along the plane's normal, so the st plane lies at infinity. To render, each ray is reparameterized by a focal plane, and
gathers the nodes within an aperture (Isaksen et al. 2000). With no aperture that is quadrilinear interpolation.
"""

import copy
from dataclasses import astuple

import numpy as np
import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.geometry.selection import EVERYTHING, Selection
from nvs.models.base import Focusing, Model, Rendering, Viewpoint
from nvs.models.image_based.depth_maps import CoarseDepth
from nvs.models.image_based.photos import SourcePhotos, sample_image
from nvs.models.image_based.rig import selected_pixels, surface_maps
from nvs.models.rays import pixel_grid

_MIN_APERTURE = 0.01  # in the nodes' spacing; the box filter of a smaller one would lose its digits


class LightSlab(Model):
    def __init__(self, nodes: SourcePhotos, columns: int, focusing: Focusing, depth: CoarseDepth) -> None:
        """The `nodes` run row by row, to the right and up. The `depth` is for geometry, and never for color."""
        self.nodes, self.depth, self._focusing, self._selection = nodes, depth, focusing, EVERYTHING
        first, last = nodes.rig.cameras[0], nodes.rig.cameras[-1]
        self.counts = columns, len(nodes.images) // columns
        self._extent = (last.position - first.position) @ first.pose[:3, :2]
        self.spacing = self._extent / (np.array(self.counts) - 1).clip(1)  # 0 along a side with one node

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "LightSlab":
        nodes, (columns, *numbers) = SourcePhotos.from_tensors(tensors), tensors["slab"].tolist()
        if len(numbers) != 4 or not np.isfinite([columns, *numbers]).all():
            raise ValueError("the slab must be five finite numbers")
        focusing = Focusing(*numbers)
        if min(focusing.focus, focusing.near, focusing.far) <= 0 or not 0 <= focusing.aperture <= 1:
            raise ValueError("a depth or the aperture is out of range")
        if columns < 1 or len(nodes.images) % int(columns):
            raise ValueError("the nodes do not fill their grid")
        return cls(nodes, int(columns), focusing, CoarseDepth.from_tensors(tensors))

    @property
    def device(self) -> torch.device:
        return self.nodes.images[0].device

    @property
    def focusing(self) -> Focusing:
        return self._focusing

    def tensors(self) -> dict[str, Tensor]:
        slab = torch.from_numpy(np.array([self.counts[0], *astuple(self._focusing)], np.float64))
        return self.nodes.tensors() | self.depth.tensors() | {"slab": slab}

    def _restricted_to(self, selection: Selection) -> "LightSlab":
        """A ray's color cannot be taken apart, so a pixel goes blank if the nearest point in it is not selected."""
        restricted = copy.copy(self)
        restricted._selection = selection
        return restricted

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        camera = viewpoint.camera
        focus = self._focusing.focus if viewpoint.focus is None else viewpoint.focus
        sums = self._gather(
            camera, focus, self._focusing.aperture if viewpoint.aperture is None else viewpoint.aperture
        )
        rgba, holes, found = (sums[:4] / sums[4].clamp(min=1e-20)).clamp_(0, 1), sums[4] == 0, None
        if geometry or self._selection:
            inv_depth = self.depth.inv_depth(camera)
            if self._selection:
                rgba *= (inv_depth > 0) & selected_pixels(self._selection, camera, inv_depth)
            found = surface_maps(inv_depth, rgba) if geometry else None
        return self.nodes.rig.to_rendering(viewpoint, rgba, holes, found)

    def _gather(self, camera: Camera, focus: float, aperture: float) -> Tensor:
        """Return the weighted sums [5, H, W] of premultiplied RGBA, and of 1."""
        first, grid = self.nodes.rig.cameras[0], pixel_grid(camera, self.device).flatten(1)
        # The rays are taken to the first node's axes, where the camera plane is z = 0 and the focal plane z = -focus.
        axes = first.pose[:3, :3].T
        origin = axes @ (camera.position - first.position)
        rays = grid.new_tensor(axes @ np.linalg.inv(camera.projection()[:, :3])) @ grid
        ahead = (rays[2] < -1e-6) & bool(origin[2] > -focus)
        slopes = rays[:2] / (-rays[2]).clamp(min=1e-6)
        crossings = grid.new_tensor(origin[:2, None]) + float(origin[2]) * slopes  # (u, v) [2, R]
        across, up = (
            node_weights(crossing, count, spacing, aperture * self._extent.max()) * ahead
            for crossing, count, spacing in zip(crossings, self.counts, self.spacing.tolist(), strict=True)
        )
        # This is where each ray's point on the focal plane lies in the first node's image, from -1 to 1.
        scale = 2 * np.array([first.fx / first.width, -first.fy / first.height])
        center = 2 * np.array([first.cx / first.width, first.cy / first.height]) - 1
        places = (slopes + crossings / focus).T * grid.new_tensor(scale) + grid.new_tensor(center)
        sums = grid.new_zeros(5, grid.shape[1])
        for row in up.any(1).nonzero()[:, 0].tolist():
            for column in across.any(1).nonzero()[:, 0].tolist():
                weights, node = across[column] * up[row], row * self.counts[0] + column
                if len(pixels := weights.nonzero()[:, 0]):
                    coords = (places[pixels] - grid.new_tensor(scale * self.spacing * (column, row) / focus))[
                        None, None
                    ]
                    rgba = sample_image(self.nodes.images[node], coords, camera.fx / first.fx, "bilinear")[:, 0]
                    weights = weights[pixels] * self.nodes.shows(node, coords)[0]
                    sums.index_add_(1, pixels, torch.cat([rgba * weights, weights[None]]))
        return sums.view(5, camera.height, camera.width)


def node_weights(crossings: Tensor, count: int, spacing: float, aperture: float) -> Tensor:
    """Return the weights [count, R] of a line of nodes, for rays that cross it at `crossings` [R] from the first.

    They are linear interpolation's, averaged over a box as wide as the `aperture`. A ray that misses the line is taken
    at its nearest end.
    """
    if count == 1:
        return torch.ones_like(crossings)[None]
    offsets = (crossings / spacing).clamp(0, count - 1) - torch.arange(count, device=crossings.device)[:, None]
    if (width := aperture / spacing) < _MIN_APERTURE:
        return (1 - offsets.abs()).clamp(min=0)
    above, below = ((offsets + side * width / 2).clamp(-1, 1) for side in (1, -1))
    return ((above - above * above.abs() / 2) - (below - below * below.abs() / 2)) / width  # the tent's integral
