"""This module draws the tileable, mipmapped textures that all procedural scenes share.

Dead leaves (Baradad et al. 2021) and 1/f noise have the statistics of photos. Stripes, tiles and lettering add the
repetition and the lines of man-made things. The fourth channel is an opacity, which cuts flat shapes into foliage,
fences and lace.
"""

from functools import cache

import cv2
import numpy as np

NUM_TEXTURES = 48
TEXTURE_SIZE = 256
NUM_LEVELS = 8


@cache
def texture_bank() -> np.ndarray:
    """Return uint8 RGBA [NUM_TEXTURES, 2 S, S, 4]. The mip level of side s starts at row 2 (S - s) and column 0."""
    rng = np.random.default_rng(0)
    bank = np.zeros((NUM_TEXTURES, 2 * TEXTURE_SIZE, TEXTURE_SIZE, 4), np.uint8)
    painters = (_dead_leaves, _fractal_noise, _dead_leaves, _fractal_noise, _tiles, _lettering)
    cutters = (_fronds, _blobs, _fronds, _lattice, _blobs)
    for index, levels in enumerate(bank):
        color = painters[index % len(painters)](rng).astype(np.float32)
        color = 128 + 48 * (color - color.mean((0, 1))) / color.std((0, 1)).clip(1e-6)
        image: np.ndarray = np.dstack([color.clip(0, 255), cutters[index % len(cutters)](rng)]).astype(np.uint8)
        for level in range(NUM_LEVELS):
            side = TEXTURE_SIZE >> level
            levels[2 * (TEXTURE_SIZE - side) :][:side, :side] = image
            image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return bank


def _fractal_noise(rng: np.random.Generator, channels: int = 3, lowest: float = 1.0) -> np.ndarray:
    """Return noise [S, S, channels] whose spectrum falls as a power of frequency above `lowest` cycles."""
    down, across = np.fft.fftfreq(TEXTURE_SIZE)[:, None], np.fft.rfftfreq(TEXTURE_SIZE)
    stretch = rng.choice([1, 1, 3, 8])  # A stretched spectrum gives grain, like that of wood or fur.
    frequency = np.hypot(down * stretch, across) * TEXTURE_SIZE
    amplitude = frequency.clip(lowest) ** -(rng.uniform(0.7, 1.7) if lowest == 1 else 2.5)
    phases = np.exp(2j * np.pi * rng.random((channels, *amplitude.shape)))
    return np.fft.irfft2(amplitude * phases).transpose(1, 2, 0)


def _dead_leaves(rng: np.random.Generator) -> np.ndarray:
    count, smallest = 1500, rng.uniform(2, 6)
    canvas = np.full((TEXTURE_SIZE, TEXTURE_SIZE, 3), 128, np.uint8)
    radii = (smallest / np.sqrt(rng.uniform(0.005, 1, count)))[:, None, None]  # The density falls as the cube.
    corners = rng.choice([3, 4, 12])
    angles = 2 * np.pi * (rng.random((count, 1)) + np.arange(corners) / corners)
    outlines = radii * np.stack([np.cos(angles), rng.uniform(0.3, 1) * np.sin(angles)], -1)
    outlines += rng.uniform(0, TEXTURE_SIZE, (count, 1, 2))
    for outline, color in zip(outlines.astype(np.int32), rng.integers(0, 256, (count, 3)).tolist(), strict=True):
        cv2.fillConvexPoly(canvas, outline, color)
    return canvas


def _tiles(rng: np.random.Generator) -> np.ndarray:
    rows, columns = rng.choice([1, 4, 8, 16]), rng.choice([4, 8, 16, 32])
    colors = rng.uniform(0, 1, (rows, columns, 3))
    tiles = colors.repeat(TEXTURE_SIZE // rows, 0).repeat(TEXTURE_SIZE // columns, 1)
    tiles[:: TEXTURE_SIZE // rows] = tiles[:, :: TEXTURE_SIZE // columns] = rng.uniform(-1, 0)
    grain = _fractal_noise(rng)
    return tiles + 0.08 * grain / grain.std()


def _lettering(rng: np.random.Generator) -> np.ndarray:
    canvas = np.full((TEXTURE_SIZE, TEXTURE_SIZE, 3), 128, np.uint8)
    for _ in range(rng.integers(6, 40)):
        word, place = "".join(map(chr, rng.integers(48, 123, 6))), rng.integers(-20, TEXTURE_SIZE, 2).tolist()
        ink = rng.integers(0, 256, 3).tolist()
        cv2.putText(canvas, word, place, cv2.FONT_HERSHEY_SIMPLEX, rng.uniform(0.3, 1.2), ink, int(rng.integers(1, 3)))
    return canvas


def _blobs(rng: np.random.Generator) -> np.ndarray:
    noise = _fractal_noise(rng, 1, rng.uniform(3, 16))[..., 0]
    return (128 + 200 * (noise / noise.std() - rng.uniform(-0.3, 0.8))).clip(0, 255)


def _fronds(rng: np.random.Generator) -> np.ndarray:
    """Return the opacity [S, S] of stems with a row of leaves on either side."""
    canvas = np.zeros((TEXTURE_SIZE, TEXTURE_SIZE), np.uint8)
    for _ in range(rng.integers(5, 12)):
        start, heading, count = rng.uniform(0, TEXTURE_SIZE, 2), rng.uniform(0, 360), rng.integers(6, 18)
        length, width, bend = rng.uniform(6, 16), int(rng.integers(1, 5)), rng.normal(0, 4)
        for leaf in range(count):
            heading += bend
            end = start + (2 * width + 4) * _unit(heading)
            cv2.line(canvas, start.astype(int).tolist(), end.astype(int).tolist(), 255, 2)
            half = length * (1 - 0.7 * leaf / count)
            for angle in (heading - 65, heading + 65):
                center = (end + half * _unit(angle)).astype(int).tolist()
                cv2.ellipse(canvas, center, (int(half), width), angle, 0, 360, 255, -1)
            start = end
    return canvas


def _lattice(rng: np.random.Generator) -> np.ndarray:
    rows, columns = (np.arange(TEXTURE_SIZE) % rng.choice([16, 32, 64, 256]) < rng.integers(2, 8) for _ in range(2))
    return 255 * (rows[:, None] | columns)


def _unit(degrees: float) -> np.ndarray:
    return np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
