"""Depth-image warping renders a new view by reprojecting photos that have depth maps (Chen and Williams 1993).

The depth maps of the nearest photos are warped forward into z-buffers, and vote on each pixel's depth. The colors are
then warped backward through that depth, and blended.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from nvs.geometry.camera import Camera
from nvs.geometry.selection import Selection
from nvs.models.base import Model, Rendering, Viewpoint
from nvs.models.image_based.photos import numbered, reproject, sample, sample_image, stored_images, stored_maps
from nvs.models.image_based.rig import CameraRig, selected_pixels
from nvs.models.rays import pixel_grid

EMPTY, UNKNOWN = 0.0, -1.0  # in place of an inverse depth
NUM_SOURCE_VIEWS = 6

_DEPTH_TOLERANCE = 0.025  # of the sum of an inverse depth and the scene's typical one
_POINTS_PER_PIXEL = 1.3  # along each side, so that a surface that is stretched a little does not crack
_MAX_UPSAMPLING = 3.0
_EDGE_WEIGHT = 0.02  # of a pixel at a depth discontinuity, whose color is partly another surface's


@dataclass(frozen=True, eq=False)
class _SourceView:
    """This is a photo that has been set up for one new view."""

    camera: Camera
    image: Tensor  # uint8 [4, H, W], with straight alpha
    inv_depth: Tensor  # [h, w]
    is_smooth: Tensor  # bool [h, w]: false at depth discontinuities
    weight: float


class WarpModel(Model):
    def __init__(self, rig: CameraRig, images: Sequence[Tensor], inv_depth: Sequence[Tensor]) -> None:
        """Each camera has a uint8 image [4, H, W] with straight alpha, and an `inv_depth` map [h, w] of any size."""
        self.rig, self.images, self.inv_depth = rig, images, inv_depth
        self._is_smooth = [self._agree(_dilate(each), -_dilate(-each)) for each in inv_depth]

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "WarpModel":
        rig = CameraRig.from_tensors(tensors)
        return cls(rig, stored_images(tensors, rig), stored_maps(tensors, "inv_depth", rig, torch.float32))

    @property
    def device(self) -> torch.device:
        return self.images[0].device

    def tensors(self) -> dict[str, Tensor]:
        return self.rig.tensors() | numbered(image=self.images, inv_depth=self.inv_depth)

    def _restricted_to(self, selection: Selection) -> "WarpModel":
        """Pixels whose points are not selected lose their depth, so that other photos show what lies behind them."""
        maps = [
            torch.where(selected_pixels(selection, camera, inv_depth) | (inv_depth <= 0), inv_depth, UNKNOWN)
            for camera, inv_depth in zip(self.rig.cameras, self.inv_depth, strict=True)
        ]
        return WarpModel(self.rig, self.images, maps)

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        camera, chosen = viewpoint.camera, self.rig.nearest(viewpoint.camera, NUM_SOURCE_VIEWS)
        grid = pixel_grid(camera, self.device)
        sources = [
            _SourceView(self.rig.cameras[n], self.images[n], self.inv_depth[n], self._is_smooth[n], weight)
            for n, weight in chosen
        ]
        inv_depth = self._vote_on_depth([self._forward_warp(each, camera) for each in sources], sources, camera, grid)
        sums = grid.new_zeros(5, camera.height, camera.width)
        for source in sources:
            sums += self._backward_warp(source, camera, grid, inv_depth)
        holes = sums[4] == 0
        rgba = (sums[:4] / sums[4].clamp(min=1e-20)).clamp_(0, 1)
        found = torch.stack([inv_depth * (rgba[3] > 0.5), inv_depth * ~holes]) if geometry else None
        return self.rig.to_rendering(viewpoint, rgba, holes, found)

    def _forward_warp(self, source: _SourceView, camera: Camera) -> Tensor:
        """Return a z-buffer [H, W]: the greatest inverse depth of a photo's points in each pixel, or 0."""
        dense = source.camera.scaled(min(_POINTS_PER_PIXEL * camera.fx / source.camera.fx, _MAX_UPSAMPLING))
        inv_depth = functional.interpolate(
            source.inv_depth[None, None], (dense.height, dense.width), mode="nearest-exact"
        )[0, 0]
        coords, values = reproject(dense, camera, pixel_grid(dense, self.device), inv_depth)
        # A border of one pixel takes what falls outside.
        columns, rows = (
            ((each + 1) * (side / 2) + 1).clamp_(0, side + 1).long()
            for each, side in zip(coords.unbind(-1), (camera.width, camera.height), strict=True)
        )
        found = inv_depth.new_zeros(camera.height + 2, camera.width + 2)
        found.view(-1).scatter_reduce_(0, (rows * (camera.width + 2) + columns).flatten(), values.flatten(), "amax")
        found = found[1:-1, 1:-1]
        return torch.where(found > 0, found, _dilate(found))  # This closes cracks; errors are voted down later.

    def _vote_on_depth(
        self, candidates: list[Tensor], sources: list[_SourceView], camera: Camera, grid: Tensor
    ) -> Tensor:
        """Pick the nearest candidate [H, W] that more photos show than see through, or else the least contradicted."""
        # The z-buffers give a pixel on a silhouette to the foreground, so the background is added as a candidate.
        behind = -_dilate(-torch.stack(candidates).amax(0))
        chosen, best = torch.zeros_like(behind), torch.full_like(behind, -torch.inf)
        for candidate in (*candidates, behind):
            support, conflict = torch.zeros(2, *behind.shape, device=self.device)
            for source in sources:
                coords, inv_depth = reproject(camera, source.camera, grid, candidate)
                found = sample(source.inv_depth[None] - UNKNOWN, coords, "nearest")[0] + UNKNOWN
                agrees = self._agree(inv_depth, found)
                support += source.weight**0.5 * agrees
                conflict += source.weight**0.5 * (~agrees & (found >= EMPTY) & (found < inv_depth))
            rank = torch.where(support > conflict, candidate, support - conflict)
            better = (rank > best) & (support > 0)
            chosen, best = torch.where(better, candidate, chosen), torch.where(better, rank, best)
        return chosen

    def _backward_warp(self, source: _SourceView, camera: Camera, grid: Tensor, inv_depth: Tensor) -> Tensor:
        """Return a photo's premultiplied RGBA and 1, times its weight, as [5, H, W]. It is 0 where depths disagree."""
        coords, expected = reproject(camera, source.camera, grid, inv_depth)
        maps = torch.stack([source.inv_depth, torch.where(source.is_smooth, 1, _EDGE_WEIGHT)])
        found, edge_weight = sample(maps, coords, "nearest")
        weights = source.weight * edge_weight * (self._agree(expected, found) & (inv_depth > 0))
        return torch.cat([sample_image(source.image, coords, camera.fx / source.camera.fx) * weights, weights[None]])

    def _agree(self, inv_depth: Tensor, found: Tensor) -> Tensor:
        return (found > 0) & ((inv_depth - found).abs() < _DEPTH_TOLERANCE * (found + 1 / self.rig.typical_depth))


def _dilate(values: Tensor) -> Tensor:
    """Return the maximum over 3 by 3 pixels of [H, W]."""
    padded = functional.pad(values[None], (1, 1, 1, 1), "replicate")[0]
    rows = torch.maximum(torch.maximum(padded[:-2], padded[2:]), padded[1:-1])
    return torch.maximum(torch.maximum(rows[:, :-2], rows[:, 2:]), rows[:, 1:-1])
