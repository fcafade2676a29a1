"""The method `ibrnet`: its settings, and the crops that it trains on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from nvs.geometry.camera import Camera, Window
from nvs.models.feed_forward.ibrnet.network import STRIDE, IBRNetwork, loosened
from nvs.models.feed_forward.method import FeedForwardMethod
from nvs.models.feed_forward.model import FeedForwardModel, PhotoScene
from nvs.models.feed_forward.network import Network
from nvs.models.feed_forward.scenes import Bounds, Example, PosedImage, PosedScene, nearest_views
from nvs.models.method import Traits
from nvs.models.settings import setting

_WEIGHTS = Path(__file__).with_name("weights.safetensors")
_MARGIN = 12  # pixels of context around the part of a source that a target's rays cross
_CANDIDATES = 3
_FEWEST_SOURCES = 2


@dataclass(frozen=True)
class IBRNet(FeedForwardMethod):
    name: ClassVar[str] = "ibrnet"
    purpose: ClassVar[str] = "no training: a pretrained network blends the nearest photos (Wang et al. 2021)"
    traits: ClassVar[Traits] = Traits(is_pretrained=True, shipped_weights=_WEIGHTS, paper_steps=250_000, paper_hours=24)

    num_sources: int = 10
    rays_per_step: int = 4096
    max_grad_norm: float = 5.0
    encoder_width: int = setting(128, "[2, 1024]", "The channels of the image encoder.", fixed=True)
    features: int = setting(32, "[2, 256]", "The channels of the coarse feature maps.", fixed=True)
    width: int = setting(32, "[1, 512]", "The channels of a sample in the ray transformer.", fixed=True)
    heads: int = setting(4, "[1, 16]", "The ray transformer's heads of attention.", fixed=True)
    coarse_samples: int = setting(96, "[2, 512]", "The most samples of a coarse ray. Short baselines take fewer.")
    middle_samples: int = setting(64, "[2, 256]", "The samples of a ray at half the resolution.")
    fine_samples: int = setting(64, "[2, 256]", "The samples of each pixel's ray.")
    crop_size: int = setting(96, "[8, 8192]", "The side of the crop of a target photo that a step looks at.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise ValueError(f"heads must divide width, and {self.heads} does not divide {self.width}")

    def small(self) -> Self:
        return replace(
            self, encoder_width=32, features=8, width=16, heads=1, middle_samples=16, fine_samples=8, crop_size=72,
            rays_per_step=48**2, muon=True, weight_decay=0.1, lr=2.5e-3, tuning_lr=1e-3,
        )  # fmt: skip

    def make_network(self) -> IBRNetwork:
        samples = self.coarse_samples, self.middle_samples, self.fine_samples
        return IBRNetwork(self.encoder_width, self.features, self.width, self.heads, samples)

    def _model(self, network: Network, scene: PhotoScene) -> FeedForwardModel:
        """Tuning changes only the fine pass. The others learned from exact depth, and its weights would spoil them."""
        for name, values in network.named_parameters():
            values.requires_grad_(name.startswith("fine."))
        return super()._model(network, scene)

    def draw_example(self, scene: PosedScene, rng: np.random.Generator) -> Example:
        """Pretraining prepares for any number of sources."""
        return self._draw(scene, lambda index, window: scene.image(index).cut(window), rng, vary_sources=True)

    def draw_tuning_examples(self, scene: PhotoScene, rng: np.random.Generator) -> list[Example]:
        crop = partial(_crop_photo, scene)
        return [self._draw(scene, crop, rng, vary_sources=False) for _ in range(self.examples_per_step)]

    def _draw(
        self, scene: PosedScene, crop: Callable[[int, Window], PosedImage], rng: np.random.Generator, vary_sources: bool
    ) -> Example:
        """Take a crop of a target, preferably a detailed one, and only the parts of its sources that its rays cross."""
        index = int(rng.integers(len(scene.cameras)))
        size = np.array([scene.cameras[index].width, scene.cameras[index].height])
        corners = rng.integers(0, (size - self.crop_size).clip(0) + 1, (_CANDIDATES, 2))
        crops = [crop(index, (*at.tolist(), *np.minimum(at + self.crop_size, size).tolist())) for at in corners]
        detail = np.array([float(each.rgba.diff().square().sum()) + 1e-6 for each in crops])
        target = crops[rng.choice(len(crops), p=detail / detail.sum())]
        others = [other for other in nearest_views(scene, scene.cameras[index]) if other != index][: self.num_sources]
        if vary_sources:
            others = others[: rng.integers(_FEWEST_SOURCES, self.num_sources + 3)]
        windows = (footprint(target.camera, target.bounds, scene.cameras[other]) for other in others)
        return Example([crop(*each) for each in zip(others, windows, strict=True)], [target])


def footprint(camera: Camera, bounds: Bounds, source: Camera) -> Window:
    """Return a window of the `source` that holds all it sees of the camera's frustum, on the features' grid."""
    corners = np.array([[0, 0], [camera.width, 0], [0, camera.height], [camera.width, camera.height]])
    pixels, depths = source.project(camera.position + np.multiply.outer(bounds, camera.directions(corners)))
    size = np.array([source.width, source.height])
    if depths.min() <= 0:
        return 0, 0, source.width, source.height
    low = ((pixels.min((0, 1)) - _MARGIN).clip(0, (size - _MARGIN).clip(0)) // STRIDE * STRIDE).astype(int)
    high = np.minimum(np.ceil((pixels.max((0, 1)).clip(0) + _MARGIN) / STRIDE) * STRIDE, size).astype(int)
    return (*low.tolist(), *high.tolist())


def _crop_photo(scene: PhotoScene, index: int, window: Window) -> PosedImage:
    """A project's photos are large, so they are cut before they are converted."""
    left, top, right, bottom = window
    camera, pixels, mask = scene.cameras[index], scene.pixels[index][:, top:bottom, left:right], scene.masks[index]
    mask = None if mask is None else mask[top:bottom, left:right]
    return PosedImage.from_pixels(camera.cut(window), pixels, loosened(scene.bounds(camera)), mask)
