"""This module composes random scenes and photographs them, for networks to learn multi-view stereo from.

As in MegaSynth (Jiang et al. 2025) and LRM-Zero (Xie et al. 2024), the scenes mean nothing. What carries over to real
ones is variety: in shapes, depths, textures, camera motion and the faults of photos. Z is up, and the cameras look at
things about one unit away.
"""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.geometry.poses import rigid
from nvs.synthetic.procedural.textures import NUM_TEXTURES
from nvs.synthetic.procedural.tracer import BOX, CYLINDER, ELLIPSOID, ProceduralScene, Shapes

Rig = Literal["forward", "orbit", "walk"]

_CLEARANCE = 0.35  # No shape comes nearer to a camera.


@dataclass(frozen=True, eq=False)
class ProceduralCapture:
    cameras: list[Camera]  # They are in no order, except along a walk.
    images: np.ndarray  # uint8 sRGB [V, H, W, 3]
    depths: np.ndarray  # float32 [V, H, W], exact and positive at every pixel's center


def random_capture(
    rng: np.random.Generator, views: int, width: int, height: int, rig: Rig | None = None, flaws: bool = True
) -> ProceduralCapture:
    """Photograph a new scene. `flaws` are blur, noise, changes of exposure, and errors of a fraction of a pixel."""
    cameras = random_cameras(rng, views, width, height, rig or get_args(Rig)[rng.choice(3, p=[0.45, 0.4, 0.15])])
    scene = random_scene(rng, cameras)
    # A capture has each flaw to its own degree, and often not at all.
    blur, noise, gain, error = flaws * rng.random(4) ** 2 * (0.9, 0.015, 0.08, 0.8)
    images, depths = [], []
    for camera in cameras:
        image, depth = scene.render(camera)
        color = cv2.GaussianBlur(image[..., :3], (5, 5), 0.2 + blur * rng.uniform(0.6, 1.2))
        color *= 1 + gain * (rng.normal() + 0.2 * rng.normal(size=3))
        color += noise * rng.standard_normal((height, width, 1), np.float32)
        images.append(np.rint(255 * color.clip(0, 1)).astype(np.uint8))
        depths.append(depth)
    stated = [camera.at(camera.pose @ _rotation(rng.normal(0, error / camera.fx, 3))) for camera in cameras]
    return ProceduralCapture(stated, np.stack(images), np.stack(depths))


def random_cameras(rng: np.random.Generator, views: int, width: int, height: int, rig: Rig) -> list[Camera]:
    """Return cameras that look at the origin from about one unit away. Long lenses stand for crops of large photos."""
    focal = max(width, height) * _log_uniform(rng, 0.7, 2.5)
    spread = _log_uniform(rng, 0.06, 0.35)
    if rig == "forward":
        positions = spread * rng.uniform(-1, 1, (views, 3)) * (1, 0.15, rng.uniform(0.1, 1)) - (0, 1, 0)
        targets = (positions + np.array([0, 1, 0])) * rng.uniform(0, 0.8)
    elif rig == "orbit":
        azimuth, elevation = 3 * spread * rng.uniform(-1, 1, (2, views)) * [[1], [rng.uniform(0.05, 0.6)]]
        around = np.column_stack([np.sin(azimuth), -np.cos(azimuth), np.tan(elevation)]) * np.cos(elevation)[:, None]
        positions, targets = around * np.exp(rng.normal(0, 0.5 * spread, (views, 1))), np.zeros((views, 3))
    else:
        heading = rng.normal(0, 0.6)
        along = 1.5 * spread * np.linspace(-1, 1, views)[:, None] * (np.sin(heading), np.cos(heading), 0)
        targets = along + rng.normal(0, 0.05 * spread, (views, 3))
        positions = targets - (0, 1, 0)
    targets = targets + rng.normal(0, rng.uniform(0, 0.1) * width / focal, (views, 3))
    pitch = _rotation(np.array([-rng.uniform(-0.1, 0.9 if rig == "orbit" else 0.4), 0, 0]))
    rolls = rng.normal(0, 0.1) + rng.normal(0, _log_uniform(rng, 0.005, 0.2), views)
    lens = Camera(width, height, focal, focal, width / 2, height / 2, np.eye(4))
    return [
        lens.at(pitch @ look_at(position, target) @ _rotation(np.array([0, 0, roll])))
        for position, target, roll in zip(positions, targets, rolls, strict=True)
    ]


def random_scene(rng: np.random.Generator, cameras: list[Camera]) -> ProceduralScene:
    """Fill the cameras' view with solids, rods and foliage, within a room or under a distant dome."""
    positions = np.array([camera.position for camera in cameras])
    view_size = max(cameras[0].width, cameras[0].height) / cameras[0].fx  # at a depth of 1
    farthest = float(_log_uniform(rng, 1.3, 6))
    level = min(-rng.uniform(0.05, 0.5) * view_size, positions[:, 2].min() - 1.01 * _CLEARANCE)  # the ground's
    level = level if rng.random() < 0.6 else -np.inf

    def scatter(most: int, smallest: float, largest: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return centers [N, 3] in view, sizes [N, 1] between two shares of the picture, and tile sizes [N]."""
        count, camera = int(rng.integers(most // 4, most + 1)), cameras[rng.integers(len(cameras))]
        rays = camera.directions(rng.uniform(-0.25, 1.25, (count, 2)) * (camera.width, camera.height))
        to_ground = (camera.position[2] - level) / (-rays[:, 2:]).clip(1e-6)
        depths = np.minimum(_log_uniform(rng, 0.65, farthest, (count, 1)), to_ground * rng.uniform(0.8, 1, (count, 1)))
        sizes = view_size * depths * _log_uniform(rng, smallest, largest, (count, 1))
        return camera.position + depths * rays, sizes, view_size * depths[:, 0]

    def group(kinds: list[int], centers: np.ndarray, half_sizes: np.ndarray, tiles: np.ndarray) -> Shapes:
        return random_shapes(rng, rng.choice(kinds, len(centers)), centers, half_sizes, tiles)

    groups = []
    for most, smallest, largest in ((8, 0.1, 0.35), (40, 0.015, 0.12)):
        centers, sizes, tiles = scatter(most, smallest, largest)
        half_sizes = sizes * _log_uniform(rng, 0.35, 1.4, centers.shape)
        groups.append(group([BOX, CYLINDER, ELLIPSOID], centers, half_sizes, tiles))
    if rng.random() < 0.6:
        centers, sizes, tiles = scatter(20, 0.002, 0.015)
        groups.append(group([BOX, CYLINDER], centers, sizes * (1, 1, 40), tiles))
    if rng.random() < 0.7:
        centers, sizes, tiles = scatter(20, 0.12, 0.45)
        cards = group([CYLINDER], centers, sizes * (1, 1, 0.001), tiles)
        tile_sizes = tiles[:, None] * _log_uniform(rng, 0.5, 2.5, (len(cards), 2))
        groups.append(replace(cards, cutouts=np.ones(len(cards), bool), tile_sizes=tile_sizes))
    if np.isfinite(level):
        ground = group([BOX], np.array([[0, 0, level - 1]]), np.array([[30.0, 30, 1]]), np.array([1.5 * view_size]))
        groups.append(replace(ground, rotations=np.eye(3)[None]))
    shapes = Shapes.join(groups)
    local = np.einsum("nji,nvj->nvi", shapes.rotations, positions - shapes.centers[:, None])
    distances = np.linalg.norm((np.abs(local) - shapes.half_sizes[:, None]).clip(0), axis=2).min(1)
    radius = farthest * (rng.uniform(0.9, 1.3) if rng.random() < 0.8 else 10)
    radius = max(radius, np.linalg.norm(positions - positions.mean(0), axis=1).max() + 2 * _CLEARANCE)
    room = group(
        [BOX, BOX, ELLIPSOID], positions.mean(0)[None], np.full((1, 3), radius), np.array([radius * view_size])
    )
    sun = rng.normal(size=3) + np.array([0, -0.5, 1])
    shapes = Shapes.join([shapes[distances > _CLEARANCE], room])
    return ProceduralScene(shapes, sun / np.linalg.norm(sun), rng.uniform(0.4, 0.9))


def random_shapes(
    rng: np.random.Generator, kinds: np.ndarray, centers: np.ndarray, half_sizes: np.ndarray, tile_sizes: np.ndarray
) -> Shapes:
    """Give N shapes random rotations and materials. Their textures repeat after roughly `tile_sizes` [N]."""
    count = len(kinds)
    # Things in one scene often look alike, as leaves do, so that color alone does not tell them apart.
    saturation = rng.uniform(0.02, 0.22)
    palette = rng.uniform(0.12, 0.9, (4, 1)) + rng.normal(0, saturation, (4, 3))
    colors = palette[rng.integers(4, size=count)] + rng.normal(0, rng.uniform(0.01, 0.12), (count, 3))
    contrast = _log_uniform(rng, 0.06, 0.6, (count, 2, 1, 1)) * rng.choice([1, 0.08], (count, 1, 1, 1), p=[0.85, 0.15])
    tints = contrast * (rng.normal(0, 0.7, (count, 2, 1, 3)) + rng.normal(0, 2 * saturation, (count, 2, 3, 3)))
    return Shapes(
        kinds,
        centers,
        Rotation.from_quat(rng.normal(size=(count, 4))).as_matrix(),
        half_sizes,
        colors.clip(0.03, 1),
        rng.integers(NUM_TEXTURES, size=(count, 2)),
        tints,
        tile_sizes[:, None] * _log_uniform(rng, 0.5, 2.5, (count, 2)) * (1, 3),
        np.zeros(count, bool),
        rng.uniform(0, 0.5, count) * (rng.random(count) < 0.3),
    )


def _log_uniform(rng: np.random.Generator, low: float, high: float, shape: tuple[int, ...] = ()) -> np.ndarray:
    return np.exp(rng.uniform(np.log(low), np.log(high), shape))


def _rotation(vector: np.ndarray) -> np.ndarray:
    """Return the [4, 4] matrix of a rotation vector."""
    return rigid(Rotation.from_rotvec(vector).as_matrix(), np.zeros(3))
