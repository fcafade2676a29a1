"""This module estimates a depth map for each photo by a plane sweep, and fills the gaps in depth maps.

`warp` keeps the maps. A light field or a lumigraph keeps small ones, and warps those for a rough depth in any view.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs import progress
from nvs.geometry.camera import Camera
from nvs.geometry.view_selection import StereoPartners
from nvs.models.base import Viewpoint
from nvs.models.image_based.depth_image_warping import EMPTY, UNKNOWN, WarpModel
from nvs.models.image_based.rig import SceneExtent
from nvs.models.method import TrainingSet
from nvs.models.plane_sweep import SmallPhoto, plane_sweep, project_to_pixels, small_photo
from nvs.models.pull_push import pull_push
from nvs.models.rays import inverse

_NUM_NEIGHBORS = 4
_MIN_PLANES, _MAX_PLANES = 24, 128
_DISPARITY_STEP = 1.5  # pixels between planes, in the neighbor with the longest baseline
_CONSISTENCY_TOLERANCE = 1.0  # in planes
_MAX_THREADS = 8  # Each holds a cost volume.
_COARSE_SIDE = 256  # pixels, on the long side
_COARSE_PREFIX = "coarse."  # of the stored tensors' names
_FILL_POWER = 4  # of the depths that are averaged


def estimate_depth_maps(photos: list[SmallPhoto], extent: SceneExtent) -> list[np.ndarray]:
    """Return each photo's inverse depth [H, W]. Depths that no neighbor's map confirms are filled in."""
    cameras = [camera for camera, _ in photos]
    if len(photos) == 1:
        progress.note("One photo gives no depth, so it is shown as a plane.")
        return [_where_opaque(photos[0], 1 / extent.rig.typical_depth)]
    partners = StereoPartners(cameras, np.full(len(cameras), extent.rig.typical_depth))
    planes = [
        _sweep_planes(camera, [cameras[n] for n in partners.of(ref, _NUM_NEIGHBORS)], extent)
        for ref, camera in enumerate(cameras)
    ]

    def swept(ref: int) -> np.ndarray:
        return plane_sweep([photos[index] for index in (ref, *partners.of(ref, _NUM_NEIGHBORS))], planes[ref])[0]

    def cross_checked(ref: int) -> np.ndarray:
        camera, consistent = cameras[ref], np.zeros(raw[ref].size, bool)
        depths = np.nan_to_num(1 / raw[ref])[..., None]
        points = (camera.position + camera.directions(camera.pixel_centres()) * depths).reshape(-1, 3).T
        for other in partners.of(ref, 2 * _NUM_NEIGHBORS):
            pixels, inside, inv_depth = project_to_pixels(cameras[other], points)
            step = planes[other][1] - planes[other][0]
            consistent |= inside & (np.abs(raw[other].take(pixels) - inv_depth) < _CONSISTENCY_TOLERANCE * step)
        known = consistent.reshape(raw[ref].shape) & ~np.isnan(raw[ref])
        filled = cv2.medianBlur(pull_push(np.where(known, raw[ref], 0), known), 5) if known.any() else UNKNOWN
        return _where_opaque(photos[ref], filled)

    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool:
        try:
            sweeps = [pool.submit(swept, ref) for ref in range(len(photos))]
            raw = [sweep.result() for sweep in progress.track("Sweeping for depth", sweeps)]
            return list(pool.map(cross_checked, range(len(photos))))
        finally:
            pool.shutdown(cancel_futures=True)


def _where_opaque(photo: SmallPhoto, inv_depth: np.ndarray | float) -> np.ndarray:
    alpha = photo[1][..., 3]
    return np.select([np.isnan(alpha), alpha == 0], [UNKNOWN, EMPTY], inv_depth).astype(np.float32)


def _sweep_planes(camera: Camera, others: list[Camera], extent: SceneExtent) -> np.ndarray:
    far, near = extent.inv_depth_range(camera)
    baseline = max(float(np.linalg.norm(other.position - camera.position)) for other in others)
    count = np.clip(camera.fx * baseline * (near - far) / _DISPARITY_STEP, _MIN_PLANES, _MAX_PLANES)
    return np.linspace(far, near, int(count))


@dataclass(frozen=True, eq=False)
class CoarseDepth:
    """This gives a rough depth for any view, from the depth maps of small copies of the photos."""

    model: WarpModel

    @classmethod
    def estimate(cls, data: TrainingSet, extent: SceneExtent, kept: Sequence[int]) -> "CoarseDepth":
        photos = [small_photo(data.photos, index, _COARSE_SIDE) for index in kept]
        images = [np.rint(255 * np.nan_to_num(image)).astype(np.uint8).transpose(2, 0, 1).copy() for _, image in photos]
        on_device = (
            [torch.from_numpy(each).to(data.device) for each in arrays]
            for arrays in (images, estimate_depth_maps(photos, extent))
        )
        return cls(WarpModel(replace(extent.rig, cameras=[camera for camera, _ in photos]), *on_device))

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "CoarseDepth":
        own = {
            name.removeprefix(_COARSE_PREFIX): each for name, each in tensors.items() if name.startswith(_COARSE_PREFIX)
        }
        return cls(WarpModel.from_tensors(own))

    def tensors(self) -> dict[str, Tensor]:
        return {_COARSE_PREFIX + name: each for name, each in self.model.tensors().items()}

    def inv_depth(self, camera: Camera) -> Tensor:
        """Return [H, W], which is 0 where nothing is known. It is rendered no finer than the photos' copies."""
        small = camera.scaled(min(1, self.model.rig.cameras[0].fx / camera.fx))
        geometry = self.model.render(Viewpoint(small), geometry=True).geometry
        assert geometry is not None
        size = camera.height, camera.width
        return functional.interpolate(inverse(geometry.mean_depth)[None, None], size, mode="nearest-exact")[0, 0]


def filled_inv_depth(inv_depth: Tensor, typical_depth: float) -> Tensor:
    """Give the pixels [H, W] that have no surface an inverse depth from those around them. This runs on the CPU.

    A gap mostly shows what lies behind its surroundings, so the mean is of a power of depth, which favors the far side.
    """
    values = inv_depth.cpu().numpy() * typical_depth
    if not (known := values > 0).any():
        return torch.full_like(inv_depth, 1 / typical_depth)
    filled = pull_push(values.clip(1e-4, 1e4) ** -_FILL_POWER * known, known) ** (-1 / _FILL_POWER) / typical_depth
    return torch.where(inv_depth > 0, inv_depth, inv_depth.new_tensor(filled))
