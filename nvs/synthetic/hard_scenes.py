"""These captures are hard for multi-view stereo: plain walls, forward motion under a sky, and reflections.

Their exact depth (`scene.surface`) and distance to the surface (`scene.distance`) are the truth that meshing is tuned
against. The photos have noise and changing exposure. Each function takes the number of photos and their size, and
bakes its colors only as finely as that size needs, so a small capture is quick to make.
"""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.synthetic import materials
from nvs.synthetic.capture import SyntheticCapture
from nvs.synthetic.materials import facade, marbled, plain, stone
from nvs.synthetic.scene import Solid, SyntheticScene
from nvs.synthetic.shapes import Cuboid, Cylinder, Sphere, Vector
from nvs.synthetic.still_life import PHOTO_COUNT, PHOTO_SIZE, photo_cameras

_NOISE, _STOPS = 1.5 / 255, 0.3
_WIDE_FOCAL = 0.75  # of the longer side, as on a phone's main camera


@cache
def plain_room(count: int = 40, size: tuple[int, int] = PHOTO_SIZE) -> SyntheticCapture:
    """This is a room of 5 x 4 x 2.6 m about the Z axis, with a wooden floor at Z = 0 and plain walls and ceiling.

    The cameras go round its table, and look across at the far side.
    """
    texel = 4 / max(size)
    legs = [Cuboid((x, y, 0.35), (0.03, 0.03, 0.35)) for x in (-0.5, 0.5) for y in (-0.3, 0.3)]
    solids = [
        Solid(_between((-2.5, -2, -0.001), (2.5, 2, 2.6), hollow=True), plain(0xE8E2D4), 3 * texel),
        Solid(_between((-2.6, -2.1, -0.02), (2.6, 2.1, 0)), lambda points: materials.wood(0.3 * points), texel),
        Solid(_between((-0.6, -0.4, 0.7), (0.6, 0.4, 0.74)), plain(0xDDE3E6), texel),
        *(Solid(leg, materials.wood, texel) for leg in legs),
        Solid(Sphere((0.2, 0.1, 0.89), (0.15, 0.15, 0.15)), materials.globe, texel / 2),
        Solid(Cuboid((-0.25, -0.1, 0.77), (0.16, 0.11, 0.03), 20), marbled(0x4E1220, 0x9E2B33, 0xEBC07A), texel / 2),
        Solid(_between((-2.5, 0.3, 0), (-2.05, 1.6, 1.1)), materials.wood, texel),
        Solid(_between((-0.9, 1.97, 1.1), (0.3, 2, 1.9)), lambda points: materials.globe(0.4 * points), texel),
        Solid(_between((2.47, -1.2, 1.0), (2.5, -0.4, 2.0)), marbled(0x0E3440, 0x1E7078, 0xD8E6C8), texel),
        Solid(_between((-1.6, -2, 0), (-0.7, -1.95, 2.05)), lambda points: materials.wood(0.5 * points[::-1]), texel),
        Solid(Cylinder((1.9, 1.5, 0.25), (0.25, 0.25, 0.25)), lambda points: materials.porcelain(0.5 * points), texel),
    ]
    poses = []
    for azimuth in np.arange(count) * 2 * np.pi / count:
        position = np.array([1.8 * np.cos(azimuth), 1.4 * np.sin(azimuth), 1.5 + 0.1 * np.sin(5 * azimuth)])
        aim = np.array([0.3 * np.sin(4 * azimuth), 0.3 * np.cos(5 * azimuth), 1.05 + 0.35 * np.sin(7 * azimuth)])
        poses.append(look_at(position, aim))
    return SyntheticCapture(SyntheticScene(solids), _wide_cameras(poses, size), _NOISE, _STOPS)


@cache
def street(count: int = PHOTO_COUNT, size: tuple[int, int] = PHOTO_SIZE) -> SyntheticCapture:
    """This is a level road at Z = 0 along the Y axis, in metres, between houses and under a sky at infinity.

    The cameras move 36 m along it and look ahead, so the road ahead has next to no parallax.
    """
    texel = 20 / max(size)
    solids = [
        Solid(Cylinder((0, 0, -50.002), (300, 300, 50)), stone(0x66804A, 0.05, 0.1), 50 * texel),
        Solid(_between((-3.5, -2, -0.1), (3.5, 80, 0)), materials.road, 0.6 * texel),
    ]
    colors, generator = (0xB5654A, 0xD9C9A0, 0x9AA5A8, 0xC98F5A, 0x8C5A4C), np.random.default_rng(0)
    for side in (-1, 1):
        pavement = Cuboid((4.75 * side, 39, 0), (1.25, 41, 0.12))
        solids.append(Solid(pavement, stone(0xA8A49A, 1.2, 0.12), 0.8 * texel))
        for index, color in enumerate(colors[::side]):
            setback, long, height = generator.uniform((0, 5, 5.8), (1.2, 6.3, 11)).tolist()
            house = Cuboid(
                (side * (8.5 + setback), 8 + 2 * side + 14 * index, height / 2 - 0.1), (2.5, long, height / 2)
            )
            solids.append(Solid(house, facade(color), texel * (1 + index / 4)))
        for y in (14 + 5 * side, 38 + 5 * side):
            solids.append(Solid(Cylinder((4 * side, y, 2), (0.09, 0.09, 2)), stone(0x3C4440, 2, 0.2), texel))
            solids.append(Solid(Sphere((5 * side, y + 6, 0.7), (0.8, 0.8, 0.8)), stone(0x3F6B35, 2, 0.35), texel))
    poses = []
    for y in np.linspace(0, 36, count):
        position = np.array([0.9 + 0.3 * np.sin(0.3 * y), y, 1.6 + 0.03 * np.sin(2 * y)])
        poses.append(look_at(position, position + np.array([0.12 * np.sin(0.5 * y), 1, 0.03 * np.sin(0.8 * y)])))
    scene = SyntheticScene(solids, materials.sky, shadow_scale=8)
    return SyntheticCapture(scene, _wide_cameras(poses, size), _NOISE, _STOPS)


@cache
def glossy_objects(count: int = PHOTO_COUNT, size: tuple[int, int] = PHOTO_SIZE) -> SyntheticCapture:
    """These are a plain glazed ball, a patterned jar and a lacquered box, in place of the demo's still life."""
    texel = 2 / max(size)
    solids = [
        Solid(Cylinder((0, 0, -0.15), (1, 1, 0.15)), materials.terrazzo, texel),
        Solid(Sphere((-0.25, 0.25, 0.34), (0.34, 0.34, 0.34)), plain(0x9E2B33), texel, gloss=0.3),
        Solid(Cylinder((0.48, 0.25, 0.25), (0.2, 0.2, 0.25)), materials.porcelain, texel, gloss=0.15),
        Solid(Cuboid((0.05, -0.45, 0.1), (0.33, 0.22, 0.1), 14), materials.wood, texel, gloss=0.25),
        Solid(Cylinder((0, 0, 1.1), (3.2, 3.2, 1.4), hollow=True), materials.room, 3 * texel),
    ]
    return SyntheticCapture(SyntheticScene(solids), photo_cameras(count, size), _NOISE, _STOPS)


HARD_SCENES: dict[str, Callable[..., SyntheticCapture]] = {
    "room": plain_room,
    "street": street,
    "glossy": glossy_objects,
}


def _between(low: Vector, high: Vector, hollow: bool = False) -> Cuboid:
    (x, y, z), (long, wide, tall) = np.add(low, high).tolist(), np.subtract(high, low).tolist()
    return Cuboid((x / 2, y / 2, z / 2), (long / 2, wide / 2, tall / 2), hollow=hollow)


def _wide_cameras(poses: Iterable[np.ndarray], size: tuple[int, int]) -> list[Camera]:
    (width, height), focal = size, _WIDE_FOCAL * max(size)
    return [Camera(width, height, focal, focal, width / 2, height / 2, pose) for pose in poses]
