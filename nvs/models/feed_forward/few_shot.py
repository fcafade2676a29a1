"""What pixelNeRF and SRT share: they see a whole scene in a few photos from any side, and learn from several at once.

B counts the examples of a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs.models.feed_forward.method import FeedForwardMethod
from nvs.models.feed_forward.network import Network, RenderedRays, Sources, TargetRays
from nvs.models.feed_forward.scenes import Example, PosedImage, PosedScene, nearest_views, over_white
from nvs.models.settings import setting


@dataclass(frozen=True)
class FewShotMethod(FeedForwardMethod):
    max_size: int = setting(128, "[16, 1024]", "The side of the square to which source photos are resized.", fixed=True)
    fewest_sources: int = setting(1, "[1, 64]", "A step has from so many sources to num_sources, at random.")
    targets_per_example: int = setting(2, "[1, 64]", "The photos of a scene that share an example's rays.")
    neighborhood: int = setting(50, "[2, 10000]", "An example's photos are among so many nearest to a random one.")

    def draw_examples(self, scenes: Sequence[PosedScene], rng: np.random.Generator) -> list[Example]:
        """Sources and targets are random, so that the network learns to render views that are far from any source."""
        most = min(self.num_sources, self.neighborhood - 1, *(len(scene.cameras) - 1 for scene in scenes))
        count, examples = rng.integers(min(self.fewest_sources, most), most + 1), []
        for scene in scenes:
            views = list(range(len(scene.cameras)))
            if len(views) > self.neighborhood:
                views = nearest_views(scene, scene.cameras[rng.choice(views)])[: self.neighborhood]
            rng.shuffle(views)
            examples.append(Example.of(scene, views[:count], views[count : count + self.targets_per_example]))
        return examples


class FewShotNetwork(Network):
    """A subclass gives `encode` and `render_targets`, which both work on whole batches."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def encode(self, sources: Sequence[Sequence[PosedImage]], rgba: Tensor) -> list[Any]:
        """Return the encoding of each of B sets of V `sources`, whose pixels are `rgba` [B, V, 4, size, size]."""
        raise NotImplementedError

    def encode_examples(self, examples: Sequence[Example]) -> list[Any]:
        sources = [example.sources for example in examples]
        rgba = torch.stack([self._resized(image.inpainted().rgba) for images in sources for image in images])
        return self.encode(sources, rgba.unflatten(0, (len(sources), -1)))

    def encode_scene(self, sources: Sources) -> Any:
        return self.encode_examples([Example(sources.images, [])])[0]

    def render_rays(self, encoding: Any, target: TargetRays) -> RenderedRays:
        return self.render_targets([encoding], [target])[0]

    def _resized(self, rgba: Tensor) -> Tensor:
        if rgba.shape[1:] == (self.size, self.size):
            return rgba
        return functional.interpolate(rgba[None], self.size, mode="bilinear", antialias=True)[0]


def colors_over_white(rgba: Tensor) -> Tensor:
    """Turn `rgba` [B, V, 4, H, W] into an image encoder's input [B V, 3, H, W]."""
    return over_white(rgba.flatten(0, 1).transpose(0, 1)).transpose(0, 1)


def view_space(image: PosedImage) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the axes [3, 3] as rows, the origin [3] and the unit of length of a photo's view space.

    It has the camera's axes, and the near and far planes at z = 1 and -1. So what a network sees in it depends neither
    on the world's frame nor on its scale.
    """
    camera, (near, far) = image.camera, image.bounds
    return camera.pose[:3, :3].T, camera.position + (near + far) / 2 * camera.forward, (far - near) / 2
