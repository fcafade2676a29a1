"""Drawing a new view from photos that have depth, by warping the nearest ones into it. (Chen and Williams 1993)"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from nvs.geometry.camera import Camera
from nvs.models.base import Model, Rendering, Viewpoint
from nvs.models.image_based.rig import CameraRig
from nvs.models.rays import pixel_grid

EMPTY, UNKNOWN = 0.0, -1.0  # in place of a nearness

NUM_SOURCE_VIEWS = 6
_AGREEMENT = 0.025  # of the sum of a nearness and the scene's typical one
_POINTS_FOR_A_PIXEL = 1.3  # along each side, so that a surface that is stretched a little does not crack
_MOST_ZOOM = 3.0
_BESIDE_AN_OUTLINE = 0.02  # the trust of a pixel there, whose colour is partly something else's


@dataclass(frozen=True, eq=False)
class _Source:
    """A photo, made ready for one new view."""

    transfer: Tensor  # [3, 4]: see Camera.transfer; but to its picture's width and height as 1
    picture: Tensor  # uint8 [4, H, W], with straight alpha
    nearness: Tensor  # [h, w]
    weight: float

    def locate(self, grid: Tensor, nearness: Tensor) -> tuple[Tensor, Tensor]:
        """For the new view's pixels at that `nearness` [H, W]: their places [1, H, W, 2] in the photo, and nearness."""
        x, y, ratio = _carry(self.transfer, grid, nearness)
        inverse = ratio.clamp(min=1e-6).reciprocal()
        return torch.stack([2 * x * inverse - 1, 2 * y * inverse - 1], -1)[None], nearness * inverse


class WarpModel(Model):
    def __init__(self, rig: CameraRig, pictures: Sequence[Tensor], nearness: Sequence[Tensor]) -> None:
        """For each camera, a uint8 picture [4, H, W] with straight alpha, and its `nearness` [h, w] at any size."""
        self.rig, self.pictures, self.nearness = rig, pictures, nearness

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "WarpModel":
        rig = CameraRig.from_tensors(tensors)
        pictures, nearness = (
            [tensors[f"{name}.{n}"] for n in range(len(rig.cameras))] for name in ("picture", "nearness")
        )
        for camera, picture, values in zip(rig.cameras, pictures, nearness, strict=True):
            if (picture.shape, picture.dtype) != ((4, camera.height, camera.width), torch.uint8):
                raise ValueError("a picture is not its camera's size")
            if (values.ndim, values.dtype) != (2, torch.float32) or not (values.numel() and values.isfinite().all()):
                raise ValueError("a map of nearness is not finite float32 [h, w]")
        return cls(rig, pictures, nearness)

    @property
    def device(self) -> torch.device:
        return self.pictures[0].device

    def tensors(self) -> dict[str, Tensor]:
        each = {"picture": self.pictures, "nearness": self.nearness}
        return self.rig.tensors() | {f"{name}.{n}": one for name, many in each.items() for n, one in enumerate(many)}

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        camera, chosen = viewpoint.camera, self.rig.nearest(viewpoint.camera, NUM_SOURCE_VIEWS)
        grid, sources = pixel_grid(camera, self.device), []
        for index, weight in chosen:
            transfer = self.nearness[index].new_tensor(camera.transfer(self.rig.cameras[index].resized(1, 1)))
            sources.append(_Source(transfer, self.pictures[index], self.nearness[index], weight))
        nearness = self._settle([self._z_buffer(index, camera) for index, _ in chosen], sources, grid)
        sums = grid.new_zeros(5, camera.height, camera.width)
        for (index, _), source in zip(chosen, sources, strict=True):
            sums += self._colours(source, grid, nearness, camera.fx / self.rig.cameras[index].fx)
        holes = sums[4] == 0
        planes = (sums[:4] / sums[4].clamp(min=1e-20)).clamp_(0, 1)
        found = torch.stack([nearness * (planes[3] > 0.5), nearness * ~holes]) if geometry else None
        return self.rig.rendering(viewpoint, planes, holes, found)

    def _z_buffer(self, index: int, camera: Camera) -> Tensor:
        """[H, W]: the nearest of a photo's points in each of the camera's pixels, or 0."""
        own = self.rig.cameras[index]
        own = own.scaled(min(_POINTS_FOR_A_PIXEL * camera.fx / own.fx, _MOST_ZOOM))
        nearness = functional.interpolate(
            self.nearness[index][None, None], (own.height, own.width), mode="nearest-exact"
        )[0, 0]
        x, y, ratio = _carry(nearness.new_tensor(own.transfer(camera)), pixel_grid(own, self.device), nearness)
        inverse = ratio.clamp(min=1e-6).reciprocal()
        # A border of one pixel takes what falls outside.
        columns, rows = (
            (each * inverse + 1).clamp_(0, side + 1).long() for each, side in ((x, camera.width), (y, camera.height))
        )
        found = nearness.new_zeros(camera.height + 2, camera.width + 2)
        places, values = rows * (camera.width + 2) + columns, nearness * inverse * (ratio > 0)
        found.view(-1).scatter_reduce_(0, places.flatten(), values.flatten(), "amax")
        found = found[1:-1, 1:-1]
        return torch.where(found > 0, found, _widened(found))  # closes cracks; what is wrong is voted down

    def _settle(self, candidates: list[Tensor], sources: list[_Source], grid: Tensor) -> Tensor:
        """[H, W]: the nearest candidate that more photos show than see through. Failing that, the least denied."""
        # A pixel that an outline only grazes was taken by the nearer side. This gives the farther side its chance.
        behind = -_widened(-torch.stack(candidates).amax(0))
        chosen, best = torch.zeros_like(behind), torch.full_like(behind, -torch.inf)
        for candidate in (*candidates, behind):
            shown, denied = torch.zeros(2, *behind.shape, device=self.device)
            for source in sources:
                places, nearness = source.locate(grid, candidate)
                found = _sample(source.nearness[None] - UNKNOWN, places, "nearest")[0] + UNKNOWN
                agrees = self._agree(nearness, found)
                shown += source.weight**0.5 * agrees
                denied += source.weight**0.5 * (~agrees & (found >= EMPTY) & (found < nearness))
            rank = torch.where(shown > denied, candidate, shown - denied)
            better = (rank > best) & (shown > 0)
            chosen, best = torch.where(better, candidate, chosen), torch.where(better, rank, best)
        return chosen

    def _colours(self, source: _Source, grid: Tensor, nearness: Tensor, zoom: float) -> Tensor:
        """[5, H, W]: a photo's colour times alpha, its alpha, and 1; all times its weight, or 0 where it disagrees."""
        places, wanted = source.locate(grid, nearness)
        own = source.nearness
        smooth = self._agree(_widened(own), -_widened(-own))
        found, trust = _sample(torch.stack([own, torch.where(smooth, 1, _BESIDE_AN_OUTLINE)]), places, "nearest")
        picture = source.picture / 255
        picture[:3] *= picture[3]
        if zoom < 0.75:
            size = [max(1, round(zoom * side)) for side in picture.shape[1:]]
            picture = functional.interpolate(picture[None], size, mode="area")[0]
        weights = source.weight * trust * (self._agree(wanted, found) & (nearness > 0))
        return torch.cat([_sample(picture, places, "bicubic", "border") * weights, weights[None]])

    def _agree(self, nearness: Tensor, found: Tensor) -> Tensor:
        return (found > 0) & ((nearness - found).abs() < _AGREEMENT * (found + 1 / self.rig.depth))


def _carry(transfer: Tensor, grid: Tensor, nearness: Tensor) -> Tensor:
    """[3, H, W]: pixels through a camera's `transfer`."""
    return (transfer[:, :3] @ grid.flatten(1)).view_as(grid).addcmul_(transfer[:, 3, None, None], nearness)


def _sample(planes: Tensor, places: Tensor, mode: str, outside: str = "zeros") -> Tensor:
    return functional.grid_sample(planes[None], places, mode, outside, align_corners=False)[0]


def _widened(values: Tensor) -> Tensor:
    """[H, W]: the greatest within a pixel of each."""
    padded = functional.pad(values[None], (1, 1, 1, 1), "replicate")[0]
    rows = torch.maximum(torch.maximum(padded[:-2], padded[2:]), padded[1:-1])
    return torch.maximum(torch.maximum(rows[:, :-2], rows[:, 2:]), rows[:, 1:-1])
