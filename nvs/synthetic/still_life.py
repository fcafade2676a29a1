"""This is the demo scene: a globe, books, a jar and fruit on a terrazzo plinth, in a round room.

Z is up. The plinth's top is the disc of radius 1 about the origin.
"""

from functools import cache
from pathlib import Path

import numpy as np

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.synthetic import materials
from nvs.synthetic.capture import SyntheticCapture
from nvs.synthetic.materials import Material
from nvs.synthetic.scene import Solid, SyntheticScene
from nvs.synthetic.shapes import Cuboid, Cylinder, Sphere

PHOTO_COUNT = 30
PHOTO_SIZE = (512, 384)
SUBJECT = np.array([0.0, 0.0, 0.16])  # what the cameras look at

_TEXEL = 0.004  # about a pixel of the default photos


@cache
def still_life(backdrop: bool = True) -> SyntheticScene:
    """Without its backdrop, the plinth floats in empty space."""
    solids = [
        Solid(Cylinder((0, 0, -0.15), (1, 1, 0.15)), materials.terrazzo, _TEXEL),
        Solid(Cylinder((-0.22, 0.3, 0.04), (0.2, 0.2, 0.04)), materials.wood, _TEXEL),
        Solid(Sphere((-0.22, 0.3, 0.39), (0.32, 0.32, 0.32)), materials.globe, _TEXEL),
        Solid(Cylinder((0.48, 0.3, 0.2), (0.17, 0.17, 0.2)), materials.porcelain, _TEXEL),
        Solid(Cylinder((0.48, 0.3, 0.425), (0.185, 0.185, 0.025)), materials.wood, _TEXEL),
        Solid(Sphere((0.48, 0.3, 0.485), (0.045, 0.045, 0.045)), materials.wood, _TEXEL),
        *_book((0.14, -0.42, 0), (0.33, 0.23, 0.06), 14, materials.marbled(0x4E1220, 0x9E2B33, 0xEBC07A)),
        *_book((0.14, -0.42, 0.12), (0.27, 0.19, 0.05), -16, materials.marbled(0x0E3440, 0x1E7078, 0xD8E6C8)),
        Solid(Sphere((0.2, -0.43, 0.325), (0.105, 0.105, 0.105)), materials.peel, _TEXEL),
        Solid(Sphere((-0.42, -0.46, 0.11), (0.11, 0.11, 0.11)), materials.peel, _TEXEL),
        Solid(Cuboid((-0.66, -0.12, 0.1), (0.1, 0.1, 0.1), 35), materials.wood, _TEXEL),
    ]
    if backdrop:
        solids.append(Solid(Cylinder((0, 0, 1.1), (3.2, 3.2, 1.4), hollow=True), materials.room, 3 * _TEXEL))
    return SyntheticScene(solids)


def _book(
    foot: tuple[float, float, float], half_size: tuple[float, float, float], turn: float, cover: Material
) -> list[Solid]:
    (x, y, z), (long, wide, thick), board = foot, half_size, 0.011
    pages = Cuboid((x, y, z + thick), (long - 0.012, wide - 0.012, thick - 2 * board), turn)
    boards = [Cuboid((x, y, level), (long, wide, board), turn) for level in (z + board, z + 2 * thick - board)]
    return [Solid(pages, materials.pages, _TEXEL), *(Solid(shape, cover, _TEXEL) for shape in boards)]


def photo_cameras(count: int = PHOTO_COUNT, size: tuple[int, int] = PHOTO_SIZE) -> list[Camera]:
    """The cameras go once round the plinth, rising, dipping and wavering as a person would. All share one lens."""
    width, height = size
    focal = 1.05 * max(size)
    cameras = []
    for azimuth in np.arange(count) * 2 * np.pi / count:
        elevation = np.radians(29 + 10 * np.sin(3 * azimuth))
        distance = 2.45 + 0.15 * np.cos(2 * azimuth)
        outward = np.array([np.sin(azimuth), -np.cos(azimuth), np.tan(elevation)]) * np.cos(elevation)
        aim = SUBJECT + 0.05 * np.sin(np.array([5, 7, 4]) * azimuth)
        pose = look_at(SUBJECT + distance * outward, aim)
        cameras.append(Camera(width, height, focal, focal, width / 2, height / 2, pose))
    return cameras


def write_photos(folder: Path, count: int = PHOTO_COUNT, size: tuple[int, int] = PHOTO_SIZE) -> dict[str, Camera]:
    """Photograph the scene into `folder`. Return the exact camera of each file, by its name."""
    return SyntheticCapture(still_life(), photo_cameras(count, size)).write_photos(folder)
