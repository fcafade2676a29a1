"""These are procedural solid textures. Each maps world points [3, N] to sRGB colors [3, N].

Most are made of noise at several scales and never repeat, because repeating patterns mislead feature matching.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

Material = Callable[[np.ndarray], np.ndarray]

_PERIOD = 64


@cache
def _lattice() -> np.ndarray:
    """Return random values on a periodic grid, with the first layer of each axis repeated at its end."""
    values = np.random.default_rng(0).uniform(-1, 1, (_PERIOD,) * 3).astype(np.float32)
    return np.pad(values, (0, 1), mode="wrap").ravel()


@cache
def _tilt(seed: int) -> np.ndarray:
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(3, 3)))[0].astype(np.float32)


def noise(points: np.ndarray, frequency: float, seed: int) -> np.ndarray:
    """Return value noise [N] in [-1, 1]. The lattice is tilted, so that no flat surface meets its period."""
    position = np.einsum("ij,jn->in", _tilt(seed) * frequency, points) + 7.3 * seed
    cell = np.floor(position)
    t = position - cell
    t *= t * (3 - 2 * t)
    strides = ((_PERIOD + 1) ** 2, _PERIOD + 1, 1)
    x, y, z = cell.astype(np.intp) & (_PERIOD - 1)
    corner = x * strides[0] + y * strides[1] + z

    def blend(offset: int, axis: int) -> np.ndarray:
        if axis == 3:
            return _lattice()[offset:].take(corner)
        low = blend(offset, axis + 1)
        return low + (blend(offset + strides[axis], axis + 1) - low) * t[axis]

    return blend(0, 0)


def fractal_noise(points: np.ndarray, frequency: float, seed: int, octaves: int = 4) -> np.ndarray:
    """Return a sum [N] of octaves of noise, which is mostly within [-1, 1]."""
    return np.sum([0.55**k * noise(points, frequency * 2.1**k, seed + k) for k in range(octaves)], axis=0)


def _rgb(code: int) -> np.ndarray:
    return np.array([[code >> 16], [code >> 8 & 255], [code & 255]], np.float32) / 255


def _ramp(values: np.ndarray, stops: dict[float, int]) -> np.ndarray:
    colors = np.hstack([_rgb(code) for code in stops.values()])
    return np.array([np.interp(values, list(stops), channel) for channel in colors], np.float32)


def _over(base: np.ndarray, code: int, cover: np.ndarray) -> np.ndarray:
    return base + (_rgb(code) - base) * cover.clip(0, 1)


def terrazzo(points: np.ndarray) -> np.ndarray:
    color = _rgb(0xE9E0D0) * (1 + 0.04 * noise(points, 5, 1))
    chips = ((34, 0x8E877E), (24, 0x3B4048), (17, 0xD9A441), (12, 0x47786F), (9, 0xB9563A))
    for seed, (frequency, code) in enumerate(chips, 2):
        color = _over(color, code, (noise(points, frequency, seed) - 0.56) * 300 / frequency)
    return color


def room(points: np.ndarray) -> np.ndarray:
    """This is a floor of veined slate, below a mural of misty hills."""
    broad, fine = fractal_noise(points, 1.3, 10, 3), noise(points, 13, 14)
    floor = _ramp(broad + 0.22 * fine, {-1: 0x2F4550, -0.1: 0x4D6872, 0: 0x8AA0A3, 0.1: 0x55707A, 1: 0x384E5C})
    layers = {-0.25: 0x2C5148, 0.05: 0x4C7A5E, 0.08: 0x6F9683, 0.4: 0x93B2A4, 0.43: 0xB4C6C0, 0.8: 0xCBD5D0}
    wall = _ramp(points[2] + 0.3 * broad + 0.05 * fine, {**layers, 0.83: 0xF4D9B0, 2: 0xBBD3E6})
    return np.where(points[2] < -0.299, floor, wall)


def wood(points: np.ndarray) -> np.ndarray:
    along_grain = points * np.array([[0.2], [1], [1]], np.float32)
    rings = np.sin(22 * fractal_noise(along_grain, 4, 20, 2)) * 0.5 + noise(along_grain, 60, 23) * 0.5
    return _ramp(rings, {-1: 0x5A3419, 0: 0x94602F, 1: 0xC08E55})


def globe(points: np.ndarray) -> np.ndarray:
    sea = {-1: 0x123A6B, -0.15: 0x1F65A0, 0.06: 0x62B8CC}
    land = {0.09: 0xEBDDA8, 0.2: 0x6FA04E, 0.45: 0x2F6B3A, 0.7: 0x96784C, 0.95: 0xFAF6EE}
    return _ramp(fractal_noise(points, 6, 30, 5), {**sea, **land})


def porcelain(points: np.ndarray) -> np.ndarray:
    """This is white, with blue blossoms and tendrils."""
    pattern = fractal_noise(points, 17, 40, 2)
    color = _over(_rgb(0xF7F5EE), 0x4F79BE, 2 - np.abs(pattern + 0.15) * 22)
    return _over(color, 0x1B3582, (pattern - 0.33) * 14)


def peel(points: np.ndarray) -> np.ndarray:
    return _ramp(fractal_noise(points, 16, 50), {-1: 0xE2600F, 0: 0xF78C1C, 1: 0xFFB737})


def marbled(dark: int, middle: int, light: int) -> Material:
    """Return swirled paper in three inks, each given as 0xRRGGBB."""

    def paint(points: np.ndarray) -> np.ndarray:
        return _ramp(np.sin(7 * fractal_noise(points, 7, 60, 3)), {-0.8: dark, -0.3: middle, 0.65: middle, 0.95: light})

    return paint


def pages(points: np.ndarray) -> np.ndarray:
    leaves = noise(points * np.array([[0.04], [0.04], [1]], np.float32), 130, 70)
    return _ramp(leaves, {-1: 0xC9B994, 1: 0xFFF8E2})


def plain(code: int) -> Material:
    """Return one color, given as 0xRRGGBB, which leaves nothing to match."""
    return lambda points: _rgb(code).repeat(points.shape[1], 1)


def stone(code: int, frequency: float, contrast: float) -> Material:
    """Return a color that is mottled by about `contrast`, in blotches of about 1 / `frequency` and finer grain."""

    def paint(points: np.ndarray) -> np.ndarray:
        grain = noise(points, frequency, 80) + noise(points, 3.3 * frequency, 81) + noise(points, 9 * frequency, 82)
        return _rgb(code) * (1 + contrast * grain)

    return paint


def road(points: np.ndarray) -> np.ndarray:
    """This is faintly mottled asphalt, with worn dashes along the Y axis."""
    x, y, _ = points
    dashes = (np.abs(x) < 0.08) & (np.sin(1.3 * y + np.sin(0.37 * y)) > 0.2)
    return _over(stone(0x6B6C70, 0.9, 0.06)(points), 0xE6E4DA, dashes * (0.75 + 0.25 * noise(points, 7, 90)))


def facade(code: int) -> Material:
    """Return stained masonry with rows of windows. The curtains differ from each window to the next."""

    def paint(points: np.ndarray) -> np.ndarray:
        along, up = points[0] + points[1], points[2]
        outside = np.maximum(np.abs(along % 2.3 - 1.15) - 0.5, np.abs(up % 2.9 - 1.7) - 0.7)
        wall = _over(stone(code, 0.7, 0.11)(points), 0xF2F0E8, (outside < 0.1).astype(np.float32))
        return np.where(
            outside < 0, _ramp(noise(points, 2.5, 91), {-0.2: 0x1E2833, 0.3: 0x3D4F63, 0.4: 0xB9AE98}), wall
        )

    return paint


def sky(directions: np.ndarray) -> np.ndarray:
    """This maps unit directions to a blue sky with soft clouds, above a hazy ridge of far hills."""
    height = directions[2]
    color = _ramp(height, {0: 0xD5E2EE, 0.2: 0x9FC1E8, 0.8: 0x5188D2})
    color = _over(color, 0xF8F8F6, 1.6 * fractal_noise(directions * np.array([[1], [1], [3]], np.float32), 3, 95, 3))
    return _over(color, 0x8296A3, (0.04 + 0.025 * noise(directions, 9, 99) - height) * 300)
