"""The method `light-field` takes no training steps: it rebins the photos into a light slab, which is in light_slab.py.

The camera plane is fitted to the photos. Each node's image is blended from the photos around it through coarse depth
maps, as in the depth-corrected Lumigraph (Gortler et al. 1996). A photo that lies on a node is taken as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from torch import Tensor

from nvs import progress
from nvs.errors import NvsError
from nvs.geometry.camera import Camera
from nvs.geometry.epipolar import angles_between
from nvs.geometry.poses import nearest_rotation, rigid
from nvs.models.base import Focusing
from nvs.models.image_based.blending import Blending
from nvs.models.image_based.depth_maps import CoarseDepth, filled_inv_depth
from nvs.models.image_based.light_slab import LightSlab
from nvs.models.image_based.photos import SourcePhotoMethod, SourcePhotos
from nvs.models.image_based.rig import SceneExtent
from nvs.models.method import NoOpTrainer, TrainingSet, Traits
from nvs.models.settings import setting

_MAX_TURN, _NOTABLE_TURN = 45, 20  # degrees between a photo's axis and the slab's
_NOTABLE_OFFSET = 0.2  # of a photo from the camera plane, as a share of the scene's depth
_NOTABLE_GHOSTS = 2  # pixels between the images that neighboring nodes give of one point
_MAX_WINDOW = 1.5  # A node's image spans at most this many times a photo's field of view, each way.
_MIN_EXTENT = 1e-3  # of the scene's depth: a shorter side of the camera plane gets one node
_DEPTH_SAMPLES = 1000  # from each node
_REBINNING = Blending(count=4)


@dataclass(frozen=True)
class LightField(SourcePhotoMethod):
    name: ClassVar[str] = "light-field"
    purpose: ClassVar[str] = "no training: rays by two planes, which can be refocused; for a grid of photos"
    traits: ClassVar[Traits] = Traits(takes_steps=False)

    focus: float | None = setting(None, "[1e-6, 1e9]", "The focal plane's depth. By default the scene's median.")
    aperture: float = setting(0.0, "[0, 1]", "The aperture's width, as a share of the camera plane's longer side.")
    nodes_per_gap: int = setting(2, "[1, 8]", "The grid is this many times as fine as the photos' spacing.")
    max_texels: int = setting(
        64_000_000, "[1000, 1e10]", "The most texels of all nodes. To fit, the grid and then the images get coarser."
    )

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> NoOpTrainer:
        extent = SceneExtent.estimate(data, seed)
        kept = self.kept_photos(extent.rig)
        facing, plane = _fit_camera_plane([extent.rig.cameras[index] for index in kept], extent.rig.typical_depth)
        kept = [kept[index] for index in facing]
        photos, coarse = SourcePhotos.read(data.photos, extent.rig, kept), CoarseDepth.estimate(data, extent, kept)
        cameras, columns = self._grid(photos.rig.cameras, plane, extent.rig.typical_depth)
        images, masks, depths = zip(
            *(_rebin(photos, coarse, each) for each in progress.track("Rebinning", cameras)), strict=True
        )
        near, median, far = np.percentile(np.concatenate(depths), [5, 50, 95]).tolist()
        focusing = Focusing(self.focus or median, self.aperture, near, far)
        model = LightSlab(SourcePhotos(replace(extent.rig, cameras=cameras), images, masks), columns, focusing, coarse)
        _describe(model)
        return self._trainer(model)

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> NoOpTrainer:
        return self._trainer(self.load(state))

    def load(self, tensors: dict[str, Tensor]) -> LightSlab:
        return LightSlab.from_tensors(tensors)

    def _trainer(self, model: LightSlab) -> NoOpTrainer:
        return NoOpTrainer(model, {"photos": len(model.depth.model.images), "nodes": len(model.nodes.images)})

    def _grid(self, photos: Sequence[Camera], plane: np.ndarray, depth: float) -> tuple[list[Camera], int]:
        """Return the nodes' cameras, row by row, and the number in a row. They span the photos' positions."""
        positions = np.array([each.position - plane[:3, 3] for each in photos]) @ plane[:3, :2]
        low, size = positions.min(0), np.ptp(positions, axis=0)
        lens, gaps = _node_camera(photos, plane), _gaps(np.where(size > _MIN_EXTENT * depth, size, 0), len(photos))
        for factor in range(self.nodes_per_gap, 0, -1):
            if (texels := (factor * gaps + 1).prod() * lens.width * lens.height) <= self.max_texels:
                break
        lens = lens.scaled(min(1, (self.max_texels / texels) ** 0.5))
        across, up = (
            start + side * (np.linspace(0, 1, factor * count + 1) if count else np.array([0.5]))
            for start, side, count in zip(low, size, gaps, strict=True)
        )
        return [lens.at(plane @ rigid(np.eye(3), np.array([u, v, 0]))) for v in up for u in across], len(across)


def _fit_camera_plane(cameras: Sequence[Camera], depth: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the cameras that face about one way, and their mean pose [4, 4]."""
    poses = np.array([each.pose for each in cameras])
    turns = np.degrees(angles_between(poses[:, :3, 2], nearest_rotation(poses[:, :3, :3].mean(0))[:, 2]))
    facing, instead = np.flatnonzero(turns < _MAX_TURN), "Use --method lumigraph or splat"
    if 2 * len(facing) <= len(cameras):
        raise NvsError(
            f"This capture does not suit two planes: {len(cameras) - len(facing)} of its {len(cameras)} photos face "
            f"over {_MAX_TURN} degrees away from their mean direction. {instead}, or pick one side with --sources."
        )
    plane = rigid(nearest_rotation(poses[facing, :3, :3].mean(0)), poses[facing, :3, 3].mean(0))
    offset = np.abs((poses[facing, :3, 3] - plane[:3, 3]) @ plane[:3, 2]).max() / depth
    if turns.max() > _NOTABLE_TURN or offset > _NOTABLE_OFFSET:
        progress.note(
            f"This capture suits two planes poorly: its photos turn by up to {turns.max():.0f} degrees, and leave the "
            f"camera plane by up to {offset:.0%} of the scene's depth. "
            + f"{len(cameras) - len(facing)} that face away are left out. " * (len(facing) < len(cameras))
            + f"{instead}."
        )
    return facing, plane


def _gaps(size: np.ndarray, count: int) -> np.ndarray:
    """Return how many gaps [2] lie along each side of a rectangle, if `count` photos fill it as a square grid would."""
    if not size.any():
        return np.zeros(2, int)
    # This solves (width x + 1) (height x + 1) = count for the photos in a unit of length, x.
    density = 2 * (count - 1) / (size.sum() + np.sqrt(size.sum() ** 2 + 4 * size.prod() * (count - 1)))
    return np.maximum(np.rint(size * density), size > size.max() / 3).astype(int)  # Two photos may lie diagonally.


def _node_camera(photos: Sequence[Camera], plane: np.ndarray) -> Camera:
    """Return a camera at the `plane`'s pose that takes in the photos' directions, with pixels of their size."""
    width, height, fx, fy, cx, cy = np.median([(c.width, c.height, c.fx, c.fy, c.cx, c.cy) for c in photos], 0).tolist()
    camera, size = Camera(round(width), round(height), fx, fy, cx, cy, plane), np.array([width, height])
    corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    directions = np.concatenate([each.directions(corners * (each.width, each.height)) for each in photos])
    pixels, depths = camera.project(camera.position + directions)
    margin = (_MAX_WINDOW - 1) / 2 * size
    pixels = np.vstack([pixels[depths > 0], corners * size]).clip(-margin, size + margin)
    left, top, right, bottom = np.rint([*pixels.min(0), *pixels.max(0)]).astype(int).tolist()
    return camera.cut((left, top, right, bottom))


def _rebin(photos: SourcePhotos, coarse: CoarseDepth, camera: Camera) -> tuple[Tensor, Tensor, np.ndarray]:
    """Return a node's image, uint8 [4, H, W]; where [H, W] any photo has its rays; and a sample of its depths."""
    found = coarse.inv_depth(camera)
    filled = filled_inv_depth(found, photos.rig.typical_depth)
    rgba, holes = _REBINNING.render(photos, camera, filled)
    rgba[:3] /= rgba[3].clamp(min=1e-6)
    shown = (found[found > 0] if found.any() else filled.flatten()).cpu().numpy()
    return rgba.clamp_(max=1).mul_(255).round_().byte(), ~holes, 1 / shown[:: len(shown) // _DEPTH_SAMPLES + 1]


def _describe(model: LightSlab) -> None:
    """Say where to focus, and how far the grid is from the sampling that its scene needs (Chai et al. 2000)."""
    focusing, (columns, rows) = model.focusing, model.counts
    progress.note(
        f"The light field has {columns} x {rows} nodes. Its scene lies at depths from {focusing.near:.3g} to "
        f"{focusing.far:.3g}, and it is focused at {focusing.focus:.3g}. `nvs render --focus --aperture` change that."
    )
    defocus = max(abs(1 / depth - 1 / focusing.focus) for depth in (focusing.near, focusing.far))
    if (ghosts := model.nodes.rig.cameras[0].fx * model.spacing.max() * defocus) > _NOTABLE_GHOSTS:
        progress.note(
            f"Away from the focal plane things show double, up to {ghosts:.0f} pixels apart. To be sharp at every "
            "depth, take photos closer together, or use --method lumigraph."
        )
