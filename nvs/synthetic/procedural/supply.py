"""This module hands random scenes to `nvs pretrain`, as `generated:scenes`."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from nvs.geometry.camera import Camera
from nvs.models.feed_forward.scenes import PosedImage, SceneSupply
from nvs.synthetic.procedural.scenes import ProceduralCapture, random_capture

_VIEWS, _SIZE = 12, (160, 128)
_INTERLEAVED, _USES = 16, 6  # So many scenes take turns, and each gives so many examples.


@dataclass(frozen=True, eq=False)
class CapturedScene:
    capture: ProceduralCapture
    slack: tuple[float, float]  # factors on the exact near and far bounds, since those of real captures are loose
    typical_depth: float = 1.0

    @property
    def cameras(self) -> list[Camera]:
        return self.capture.cameras

    def image(self, index: int) -> PosedImage:
        depth, pixels = self.capture.depths[index], torch.from_numpy(self.capture.images[index]).permute(2, 0, 1)
        near, far = np.percentile(depth[::4, ::4], [0.5, 99.5]).tolist()
        bounds = self.slack[0] * near, self.slack[1] * far
        image = PosedImage.from_pixels(self.cameras[index], pixels.contiguous(), bounds)
        return PosedImage(image.camera, image.rgba, bounds, depth=torch.from_numpy(depth))


def generated_scenes(seed: int) -> SceneSupply:
    @lru_cache(_INTERLEAVED)
    def scene(generation: int, place: int) -> CapturedScene:
        rng = np.random.default_rng([seed, generation, place])
        return CapturedScene(random_capture(rng, _VIEWS, *_SIZE), (rng.uniform(0.7, 1), rng.uniform(1, 3)))

    return lambda number: scene(number // (_INTERLEAVED * _USES), number % _INTERLEAVED)
