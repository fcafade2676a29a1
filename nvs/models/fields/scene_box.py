"""Where a capture's subject is, how large, and how finely it was photographed."""

from dataclasses import astuple, dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.geometry.poses import nearest_rotation
from nvs.geometry.view_selection import evenly_spaced
from nvs.models.base import WHITE, Color
from nvs.models.rays import Rays, pixel_angle

_FORWARD = np.cos(np.radians(25))
_UNPOSED_NEAR = 0.35
_MOST_PHOTOS = 1 << 20


@dataclass(frozen=True)
class SceneBox:
    """The frame that a field works in. Lengths other than the centre and the radius are in radii."""

    x: float  # of the centre, in the project frame
    y: float
    z: float
    radius: float
    near: float  # nothing is nearer to a camera than this
    distance: float  # from a camera to what it sees, typically
    footprint: float  # of a pixel at that distance
    bounded: bool  # whether all that the photos show lies within -1 to 1

    @classmethod
    def from_tensor(cls, values: Tensor) -> "SceneBox":
        x, y, z, radius, near, distance, footprint, bounded = values.tolist()
        if not (values.isfinite().all() and min(radius, near, distance, footprint) > 0):
            raise ValueError("the stage's lengths must be finite and above 0")
        return cls(x, y, z, radius, near, distance, footprint, bool(bounded))

    def to_tensor(self) -> Tensor:
        return torch.tensor(astuple(self), dtype=torch.float64, device="cpu")

    def place(self, points: Tensor) -> Tensor:
        """Points [3, ...] of the project frame, in this one."""
        return torch.stack([points[0] - self.x, points[1] - self.y, points[2] - self.z]) / self.radius

    def normalize_rays(self, rays: Rays) -> Rays:
        return replace(rays, origins=self.place(rays.origins))


@dataclass(frozen=True, eq=False)
class SceneInfo:
    """All that a method is told of the capture when it composes a field."""

    box: SceneBox
    background: Color
    hull: Tensor | None = None  # of a bounded stage, as the occupancy sampler takes it and stores it
    ndc_transform: Tensor | None = (
        None  # if all cameras face one way: float64 [3, 4] from the stage to their mean's axes
    )
    photos: int = 0  # to train on
    time_range: tuple[float, float] = (0.0, 1.0)  # the times of the moments 0 and 1

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "SceneInfo":
        (red, green, blue), ndc_transform = tensors["background"].tolist(), tensors.get("outlook")
        if ndc_transform is not None and (ndc_transform.shape != (3, 4) or not ndc_transform.isfinite().all()):
            raise ValueError("the outlook must be finite and [3, 4]")
        (first, last), photos = tensors["span"].tolist(), int(tensors["photos"])
        if not (0 < last - first < np.inf and 0 <= photos <= _MOST_PHOTOS):
            raise ValueError("the span of time or the number of photos is out of range")
        box = SceneBox.from_tensor(tensors["stage"])
        return cls(box, (red, green, blue), tensors.get("sampler.hull"), ndc_transform, photos, (first, last))

    def tensors(self) -> dict[str, Tensor]:
        facts = {"background": self.background, "photos": self.photos, "span": self.time_range}
        tensors = {name: torch.tensor(values, dtype=torch.float64, device="cpu") for name, values in facts.items()}
        ndc_transform = {} if self.ndc_transform is None else {"outlook": self.ndc_transform}
        return {"stage": self.box.to_tensor()} | tensors | ndc_transform

    def moment(self, time: float | None) -> float:
        first, last = self.time_range
        return 0.0 if time is None else min(max((time - first) / (last - first), 0.0), 1.0)


def find_outlook(cameras: list[Camera], box: SceneBox) -> Tensor | None:
    """None unless the cameras face one way, and stand near one plane across it."""
    poses = np.array([camera.pose for camera in cameras])
    positions = (poses[:, :3, 3] - (box.x, box.y, box.z)) / box.radius
    axes, middle = nearest_rotation(poses[:, :3, :3].mean(0)), positions.mean(0)
    turned, ahead = poses[:, :3, 2] @ axes[:, 2] < _FORWARD, np.abs((positions - middle) @ axes[:, 2]) > box.near / 2
    return None if (turned | ahead).any() else torch.from_numpy(np.column_stack([axes.T, -axes.T @ middle]))


def unposed_scenery(cameras: list[Camera], has_alpha: bool) -> SceneInfo:
    """For cameras that all stand in one place. Photos cannot tell the scale, so the scene is put one unit away."""
    x, y, z = (cameras[0].position + cameras[0].forward).tolist()
    box = SceneBox(x, y, z, 1.0, _UNPOSED_NEAR, 1.0, _spread(cameras), bounded=False)
    return SceneInfo(box, WHITE if has_alpha else (0.5, 0.5, 0.5), ndc_transform=find_outlook(cameras, box))


def object_stage(cameras: list[Camera], centre: np.ndarray, radius: float) -> SceneBox:
    distance = max(0.5, float(np.median([np.linalg.norm(camera.position - centre) for camera in cameras])) / radius)
    x, y, z = centre.tolist()
    return SceneBox(x, y, z, radius, 0.02 * distance, distance, distance * _spread(cameras), bounded=True)


def open_stage(cameras: list[Camera], points: np.ndarray, inner_share: float, near_share: float) -> SceneBox:
    """Around `inner_share` of the `points` [N, 3], each counted as often as it is in view.

    The near limit is `near_share` of the distance to the nearest points: bare surfaces have none, and may be nearer.
    """
    points, cameras = (
        points[:: -(-len(points) // 20_000)],
        [cameras[index] for index in evenly_spaced(len(cameras), 300)],
    )
    seen = [visible for camera in cameras if len(visible := points[camera.sees(points)])]
    ranges = [np.linalg.norm(points[camera.sees(points)] - camera.position, axis=1) for camera in cameras]
    ranges = [each for each in ranges if len(each)] or [np.linalg.norm(points - cameras[0].position, axis=1)]
    counted = np.concatenate(seen or [points])
    centre, distance = np.median(counted, 0), float(np.median([np.median(each) for each in ranges])) or 1.0
    radius = max(float(np.quantile(np.abs(counted - centre).max(1), inner_share)), 0.05 * distance)
    near = max(near_share * float(min(np.quantile(each, 0.01) for each in ranges)), 0.01 * distance)
    x, y, z = centre.tolist()
    return SceneBox(
        x, y, z, radius, near / radius, distance / radius, distance / radius * _spread(cameras), bounded=False
    )


def _spread(cameras: list[Camera]) -> float:
    return float(np.median([pixel_angle(camera) for camera in cameras]))
