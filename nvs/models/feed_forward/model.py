"""The model of a feed-forward method is its network and the source photos, so a stored run needs nothing else."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nvs.errors import NvsError
from nvs.geometry.camera import Camera
from nvs.geometry.selection import EVERYTHING, Selection
from nvs.geometry.view_selection import evenly_spaced
from nvs.models.base import WHITE, Model, Rendering, Viewpoint, selected
from nvs.models.feed_forward.network import Network, RenderedRays, Sources
from nvs.models.feed_forward.scenes import Bounds, PosedImage, PosedScene
from nvs.models.image_based.photos import numbered, stored_images
from nvs.models.image_based.rig import CameraRig, SceneExtent
from nvs.models.method import TrainingSet
from nvs.models.rays import soft_median
from nvs.project.views import View

NETWORK = "network."  # the prefix of the network's tensors, in a run's model and in a file of weights
_MAX_POINTS = 5000


@dataclass(frozen=True, eq=False)
class BoundedScene:
    """This is a capture's cameras, and what gives the depth range of these and of any other camera."""

    extent: SceneExtent
    stated_bounds: np.ndarray  # [photos, 2] as the dataset gives them, or [0, 2]

    @staticmethod
    def around(views: Sequence[View], extent: SceneExtent) -> "BoundedScene":
        """The cameras of the `extent` are those of the `views`, at any size."""
        points = extent.points[evenly_spaced(len(extent.points), _MAX_POINTS)].astype(np.float64)
        stated = [view.depth_bounds for view in views]
        bounds = np.array(stated if all(stated) else [], np.float64).reshape(-1, 2)
        return BoundedScene(SceneExtent(extent.rig, points), bounds)

    @property
    def cameras(self) -> Sequence[Camera]:
        return self.extent.rig.cameras

    @property
    def typical_depth(self) -> float:
        return self.extent.rig.typical_depth

    def bounds(self, camera: Camera) -> Bounds:
        """Blend the bounds that the dataset states for the nearest photos, or else bracket the points in view."""
        if len(self.stated_bounds):
            indices, weights = zip(*self.extent.rig.nearest(camera, 2), strict=True)
            near, far = (np.array(weights) @ self.stated_bounds[list(indices)]).tolist()
            return near, far
        least, greatest = self.extent.inv_depth_range(camera)
        return 1 / greatest, 1 / least


@dataclass(frozen=True, eq=False)
class PhotoScene(BoundedScene):
    """This is a `PosedScene` of photos in memory."""

    pixels: Sequence[Tensor]  # uint8 [3 or 4, H, W], with straight alpha
    masks: Sequence[Tensor | None]  # bool [H, W]

    @classmethod
    def of(cls, data: TrainingSet, extent: SceneExtent, kept: Sequence[int], max_size: int) -> Self:
        """Take the photos `kept`, shrunk to at most `max_size` pixels each way."""
        views = [data.photos.views[index] for index in kept]
        photos = list(data.photos.iterate(kept, scale_to_fit(views, max_size)))
        rig = replace(extent.rig, cameras=[photo.camera for photo in photos])
        bounded = cls.around(views, replace(extent, rig=rig))
        pixels, masks = [each.pixels for each in photos], [each.mask for each in photos]
        return cls(bounded.extent, bounded.stated_bounds, pixels, masks)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        rig = CameraRig.from_tensors(tensors)
        pixels = stored_images(tensors, rig, channels=(3, 4))
        points, bounds = (tensors[name].cpu().numpy() for name in ("points", "bounds"))
        if points.shape[1:] != (3,) or bounds.shape not in ((0, 2), (len(pixels), 2)) or not (bounds > 0).all():
            raise ValueError("the points or the depth bounds are malformed")
        masks = [tensors.get(f"mask.{index}") for index in range(len(pixels))]
        return cls(SceneExtent(rig, points), bounds, pixels, masks)

    def tensors(self) -> dict[str, Tensor]:
        arrays = {"points": torch.from_numpy(self.extent.points), "bounds": torch.from_numpy(self.stated_bounds)}
        return self.extent.rig.tensors() | arrays | numbered(image=self.pixels, mask=self.masks)

    def image(self, index: int) -> PosedImage:
        camera = self.cameras[index]
        return PosedImage.from_pixels(camera, self.pixels[index], self.bounds(camera), self.masks[index])


def scale_to_fit(views: Sequence[View], max_size: int) -> float:
    return min(1, max_size / max(max(view.camera.width, view.camera.height) for view in views))


class NetworkModel(Model):
    """This is a network with no scene, as in pretraining. It cannot render."""

    def __init__(self, network: Network) -> None:
        self.network = network

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def tensors(self) -> dict[str, Tensor]:
        return self.network.state_dict(prefix=NETWORK)

    def clear_cache(self) -> None:
        """Call this when the weights have changed."""


class FeedForwardModel(NetworkModel):
    def __init__(
        self,
        network: Network,
        scene: PhotoScene,
        choose_sources: Callable[[PosedScene, Camera], list[int]],
        cached: int,
        has_geometry: bool,
    ) -> None:
        """The features of the last `cached` photos are kept."""
        super().__init__(network)
        self.scene, self._choose_sources, self._selection = scene, choose_sources, EVERYTHING
        self._has_geometry = has_geometry
        # These refer to the network and the scene alone, so that no reference cycle keeps a model in memory.
        self._encoded_image = lru_cache(cached)(partial(_encode_image, network, scene))
        self._encoded_scene = lru_cache(1)(partial(_encode_scene, network, self._encoded_image))

    @property
    def has_geometry(self) -> bool:
        return self._has_geometry

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | self.scene.tensors()

    def clear_cache(self) -> None:
        self._encoded_image.cache_clear()
        self._encoded_scene.cache_clear()

    def _restricted_to(self, selection: Selection) -> "FeedForwardModel":
        self._require_geometry("be cropped")
        restricted = copy.copy(self)
        restricted._selection = selection
        return restricted

    @torch.no_grad()
    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        if geometry:
            self._require_geometry("give depth, normals, points or a mesh")
        camera, keeps = viewpoint.camera, partial(selected, self._selection) if self._selection else None
        encoding = self._encoded_scene(tuple(self._choose_sources(self.scene, camera)))
        chunks = [
            torch.cat([rendered.rgba, _inv_depths(rendered)]) if geometry else rendered.rgba
            for rendered in self.network.render_view(encoding, camera, self.scene.bounds(camera), keeps)
        ]
        channels = torch.cat(chunks, 1).float().view(-1, camera.height, camera.width)
        no_holes = torch.zeros_like(channels[0], dtype=torch.bool)
        # A network learns its scenes over white, so that is what shows through wherever it is not quite opaque.
        rig = replace(self.scene.extent.rig, background=WHITE)
        return replace(
            rig.to_rendering(viewpoint, channels[:4], no_holes, channels[4:] if geometry else None), holes=None
        )

    def _require_geometry(self, purpose: str) -> None:
        if not self.has_geometry:
            raise NvsError(
                f"This run's method predicts each ray's colour and has no geometry, so it cannot {purpose}. "
                "Train another method, such as splat."
            )


def _encode_image(network: Network, scene: PosedScene, index: int) -> tuple[PosedImage, Any]:
    image = scene.image(index)
    return image, network.encode_image(image)


def _encode_scene(network: Network, encoded: Callable[[int], tuple[PosedImage, Any]], indices: tuple[int, ...]) -> Any:
    return network.encode_scene(Sources(*zip(*map(encoded, indices), strict=True)))


def _inv_depths(rendered: RenderedRays) -> Tensor:
    """Return [2, R]: the median and the mean inverse depth, or 0 where there is none."""
    weights, depths = rendered.weights, rendered.depths
    assert weights is not None and depths is not None
    return torch.stack([soft_median(weights, 1 / depths), (weights / depths).sum(1) / weights.sum(1).clamp(min=1e-6)])
