"""This module assembles random objects, and photographs them from all round as ShapeNet's are for few-view methods.

An object is a body with lumps, rods and plates on it. As in furniture and vehicles, most parts are upright and many
come in mirrored pairs. It just fits the unit ball, which just fits each picture.
"""

from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import torch

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.models.feed_forward.scenes import PosedImage, SceneSupply
from nvs.synthetic.procedural.scenes import random_shapes
from nvs.synthetic.procedural.tracer import BOX, CYLINDER, ELLIPSOID, ROUND_AXES, ProceduralScene, Shapes

_SIZE = 64  # pixels
_DISTANCE = 2.7
_LOWEST, _HIGHEST = np.sin(np.radians([-15, 60]))  # the heights of a camera at a distance of 1
_VIEWS = 16
_BODY = (0.2, 0.25, 0.3), (0.5, 0.6, 0.7)  # the least and the greatest half sizes
_LUMP, _ROD, _PLATE = (0.12, 0.35), ((0.05, 0.05, 0.3), (0.11, 0.11, 0.6)), ((0.2, 0.2, 0.04), (0.5, 0.5, 0.09))
# Photographing an object takes as long as learning from it, so each serves several examples, with other sources.
_POOL, _USES = 128, 4
_TRAINING, _UNSEEN = 0, 1  # streams of random numbers


@dataclass(frozen=True, eq=False)
class PhotographedObject:
    """This is a `PosedScene`, which renders each image once."""

    scene: ProceduralScene
    cameras: list[Camera]
    typical_depth: float = _DISTANCE
    _images: dict[int, PosedImage] = field(default_factory=dict)

    def image(self, index: int) -> PosedImage:
        if index not in self._images:
            rgba = torch.from_numpy(self.scene.render(self.cameras[index])[0]).permute(2, 0, 1).contiguous()
            self._images[index] = PosedImage(self.cameras[index], rgba, (_DISTANCE - 1, _DISTANCE + 1))
        return self._images[index]


def generated_objects(seed: int) -> SceneSupply:
    """Supply objects without end. Examples go round a pool of them several times, and then on to the next pool."""

    @lru_cache(2 * _POOL)
    def make(index: int) -> PhotographedObject:
        return _photographed(np.random.default_rng([_TRAINING, seed, index]))

    return lambda number: make(number // (_POOL * _USES) * _POOL + number % _POOL)


def unseen_object(index: int) -> PhotographedObject:
    """Return an object for scoring, which no seed of `generated_objects` supplies."""
    return _photographed(np.random.default_rng([_UNSEEN, index]))


def _photographed(rng: np.random.Generator) -> PhotographedObject:
    sun = rng.normal(size=3) + np.array([0, 0, 1.5])
    scene = ProceduralScene(_random_object(rng), sun / np.linalg.norm(sun), rng.uniform(0.5, 0.8))
    azimuths, heights = rng.uniform(0, 2 * np.pi, _VIEWS), rng.uniform(_LOWEST, _HIGHEST, _VIEWS)
    across = np.sqrt(1 - heights**2)
    positions = _DISTANCE * np.column_stack([across * np.cos(azimuths), across * np.sin(azimuths), heights])
    focal = _SIZE / 2 * (_DISTANCE**2 - 1) ** 0.5
    lens = Camera(_SIZE, _SIZE, focal, focal, _SIZE / 2, _SIZE / 2, np.eye(4))
    return PhotographedObject(scene, [lens.at(look_at(position, np.zeros(3))) for position in positions])


def _random_object(rng: np.random.Generator) -> Shapes:
    """Return a body and two to five parts, each of which may be mirrored into two or four."""
    count = int(rng.integers(3, 7))
    ranges = [_BODY, *((_LUMP, _ROD, _PLATE)[kind] for kind in rng.integers(3, size=count - 1))]
    half_sizes = np.array([rng.uniform(low, high, 3) for low, high in ranges])
    kinds = rng.choice([BOX, CYLINDER, ELLIPSOID], count, p=[0.45, 0.3, 0.25])
    parts = random_shapes(rng, kinds, np.zeros((count, 3)), half_sizes, np.full(count, 2.0))
    for index in range(count):
        if index == 0 or rng.random() < 0.7:
            parts.rotations[index] = np.eye(3)[rng.permutation(3)]
        if index:  # It cuts into an earlier part, which is most often the body.
            parent, direction = int(rng.integers(index)) * (rng.random() < 0.4), rng.normal(size=3)
            offset = _surface_towards(parts, parent, direction) + 0.5 * _surface_towards(parts, index, direction)
            parts.centers[index] = parts.centers[parent] + offset
    for mirror, share in ((np.array([-1, 1, 1]), rng.choice([0.2, 1])), (np.array([1, -1, 1]), 0.25)):
        if len(copied := parts[1 + np.flatnonzero(rng.random(len(parts) - 1) < share)]):
            rotations = copied.rotations * mirror[:, None]
            parts = Shapes.join([parts, replace(copied, centers=copied.centers * mirror, rotations=rotations)])
    middle = (_extent(parts, np.eye(3)) - _extent(parts, -np.eye(3))) / 2
    parts = replace(parts, centers=parts.centers - middle)
    directions = rng.normal(size=(400, 3))
    radius = 1.02 * _extent(parts, directions / np.linalg.norm(directions, axis=1, keepdims=True)).max()
    return replace(parts, centers=parts.centers / radius, half_sizes=parts.half_sizes / radius)


def _surface_towards(parts: Shapes, index: int, direction: np.ndarray) -> np.ndarray:
    """Return the offset [3] from a part's centre to its surface along a `direction` [3]."""
    unit = direction @ parts.rotations[index] / parts.half_sizes[index]
    return direction / max(np.abs(unit).max(), np.linalg.norm(unit * ROUND_AXES[parts.kinds[index]]))


def _extent(parts: Shapes, directions: np.ndarray) -> np.ndarray:
    """Return the support function [D] of all the parts: how far they reach along unit `directions` [D, 3]."""
    local, is_round = directions @ parts.rotations * parts.half_sizes[:, None], ROUND_AXES[parts.kinds][:, None]
    reach = np.linalg.norm(local * is_round, axis=2) + np.abs(local * (1 - is_round)).sum(2)
    return (parts.centers @ directions.T + reach).max(0)
