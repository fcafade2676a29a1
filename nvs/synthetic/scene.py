"""This module ray-casts solids under baked light.

A point of a matte solid has one color from every side, so photos agree. A glossy solid also mirrors its surroundings.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nvs.geometry.camera import Camera
from nvs.synthetic.cube_map import CubeMap
from nvs.synthetic.materials import Material
from nvs.synthetic.shapes import Shape, length

GAMMA = 2.2  # A color is the light to the power of its inverse.

_SUN = np.array([[0.48], [-0.6], [0.64]], np.float32)  # the unit direction towards it
_SUNLIGHT = np.array([[0.80], [0.72], [0.58]], np.float32)
_SKYLIGHT = np.array([[0.47], [0.50], [0.56]], np.float32)
_SHADOW_TEXELS = 4  # Shadows are soft, so they are baked this many times coarser than colors.
_RAYS_PER_BAND = 1 << 16
_SHININESS = 60  # the exponent of the sun's Phong highlight
_RAY_OFFSET = 1e-3  # A reflected ray starts this far off the surface, so that it cannot meet it again by rounding.


@dataclass(frozen=True)
class Solid:
    shape: Shape
    material: Material
    texel: float  # the spacing at which its colors are baked
    gloss: float = 0.0  # the share of light that it mirrors when seen head-on


@dataclass(frozen=True)
class GBuffer:
    """This is what the ray through each pixel's center meets. All is 0 where it meets nothing."""

    depth: np.ndarray  # [H, W] along the optical axis
    normal: np.ndarray  # [H, W, 3]


class SyntheticScene:
    def __init__(self, solids: Sequence[Solid], sky: Material | None = None, shadow_scale: float = 1.0) -> None:
        """A `sky` colors unit directions, and has no depth. Shadows reach about as far as `shadow_scale`."""
        self.solids, self.sky, self._shadow_scale = tuple(solids), sky, shadow_scale

    def distance(self, points: np.ndarray) -> np.ndarray:
        """Return the distance [N] from points [N, 3] to the nearest surface, which may be hidden inside a solid."""
        return np.abs(_union_sdf([solid.shape for solid in self.solids], points.T))

    def surface(self, camera: Camera) -> GBuffer:
        depth = np.zeros((camera.height, camera.width), np.float32)
        normal = np.zeros((camera.height, camera.width, 3), np.float32)
        for index, pixels, depths, points in self._cast(camera):
            depth.reshape(-1)[pixels] = depths
            normal.reshape(-1, 3)[pixels] = self.solids[index].shape.normal(points).T
        return GBuffer(depth, normal)

    def picture(self, camera: Camera, samples: int = 2) -> np.ndarray:
        """Return premultiplied sRGB and alpha, float32 [H, W, 4], from `samples` x `samples` rays a pixel."""
        fine = camera.resized(camera.width * samples, camera.height * samples)
        planes = np.zeros((4, fine.height * fine.width), np.float32)
        for index, pixels, _, points in self._cast(fine):
            for plane, values in zip(planes, (*self._color(index, points, camera), 1), strict=True):
                plane[pixels] = values
        if self.sky is not None:
            pixels = np.flatnonzero(planes[3] == 0)
            rows, columns = np.divmod(pixels, fine.width)
            directions = fine.directions(np.column_stack([columns, rows]) + 0.5).T.astype(np.float32, order="C")
            planes[:3, pixels], planes[3] = self.sky(directions / length(directions)), 1
        grid = planes.reshape(4, fine.height, fine.width)
        total = np.sum([grid[:, y::samples, x::samples] for y, x in np.ndindex(samples, samples)], axis=0)
        return total.transpose(1, 2, 0) / samples**2

    @cached_property
    def cube_maps(self) -> list[CubeMap]:
        """These hold each solid's lit colors. Baking them takes a moment, so it waits until they are needed."""
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(self._bake, self.solids))

    def _color(self, index: int, points: np.ndarray, camera: Camera) -> np.ndarray:
        """Return the colors [3, N] of a solid's points, with one bounce of reflection by Schlick's Fresnel term."""
        solid, color = self.solids[index], self.cube_maps[index].at(points)
        if not solid.gloss:
            return color
        rays, normals = points - camera.position.astype(np.float32)[:, None], solid.shape.normal(points)
        rays /= length(rays)
        cosine = -(rays * normals).sum(0)
        reflected = rays + 2 * cosine * normals
        fresnel = solid.gloss + (1 - solid.gloss) * (1 - cosine) ** 5
        highlight = (reflected * _SUN).sum(0).clip(0) ** _SHININESS
        mirrored = self._trace(points + _RAY_OFFSET * normals, reflected)
        return (color + fresnel * (mirrored - color) + highlight).clip(0, 1)

    def _trace(self, origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the matte colors [3, N] that rays with unit `directions` meet."""
        distances = np.array([solid.shape.hit(origins, directions) for solid in self.solids])
        nearest, distance = distances.argmin(0), distances.min(0)
        colors = np.zeros_like(directions) if self.sky is None else self.sky(directions)
        for index, cube_map in enumerate(self.cube_maps):
            met = (nearest == index) & np.isfinite(distance)
            colors[:, met] = cube_map.at(origins[:, met] + distance[met] * directions[:, met])
        return colors

    def _cast(self, camera: Camera) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield batches: a solid's index, the flat indices [N] of its pixels, depths [N], points [3, N]."""
        origin = camera.position.astype(np.float32)[:, None]
        right, up, back = camera.pose[:3, :3].T.astype(np.float32)[:, :, None, None]
        xs = ((np.arange(camera.width) + 0.5 - camera.cx) / camera.fx).astype(np.float32)
        ys = ((camera.cy - 0.5 - np.arange(camera.height)) / camera.fy).astype(np.float32)
        windows = [_screen_bounds(solid.shape, camera) for solid in self.solids]
        band = max(1, _RAYS_PER_BAND // camera.width)
        for top in range(0, camera.height, band):
            directions = right * xs + (up * ys[top : top + band, None] - back)  # [3, rows, width]
            depth = np.full(directions.shape[1:], np.inf, np.float32)
            solid_ids = np.full(depth.shape, -1, np.int8)
            for index, (low, high) in enumerate(windows):
                part = np.s_[max(low[1] - top, 0) : max(high[1] - top, 0), low[0] : high[0]]
                if depth[part].size:
                    rays = directions[:, *part].reshape(3, -1)
                    t = self.solids[index].shape.hit(origin, rays).reshape(depth[part].shape)
                    solid_ids[part][t < depth[part]] = index
                    np.minimum(depth[part], t, out=depth[part])
            for index in range(len(self.solids)):
                pixels = np.flatnonzero(solid_ids == index)
                if len(pixels):
                    depths = depth.take(pixels)
                    points = origin + depths * directions.reshape(3, -1).take(pixels, axis=1)
                    yield index, pixels + top * camera.width, depths, points

    def _bake(self, solid: Solid) -> CubeMap:
        shape = solid.shape
        shadows = CubeMap(shape, solid.texel * _SHADOW_TEXELS, lambda points: self._visibility(shape, points))

        def paint(points: np.ndarray) -> np.ndarray:
            normals = shape.normal(points)
            sun, sky = shadows.at(points)
            light = _SUNLIGHT * (sun * (normals * _SUN).sum(0).clip(0)) + _SKYLIGHT * (sky * (0.85 + 0.15 * normals[2]))
            return (solid.material(points) * light ** (1 / GAMMA)).clip(0, 1)

        return CubeMap(shape, solid.texel, paint)

    def _visibility(self, shape: Shape, points: np.ndarray) -> np.ndarray:
        """Return the soft shadow and the ambient occlusion [2, N] at a shape's points, from the others' SDF."""
        others = [solid.shape for solid in self.solids if solid.shape is not shape]
        casters = [other for other in others if not other.hollow]
        sun, sky = np.ones((2, points.shape[1]), np.float32)
        for t in (self._shadow_scale * np.geomspace(0.02, 1.3, 22)).tolist():
            sun = np.minimum(sun, 0.5 + _union_sdf(casters, points + t * _SUN) / (0.3 * t))
        normals = shape.normal(points)
        for t in (self._shadow_scale * np.array([0.02, 0.05, 0.1, 0.2])).tolist():
            sky *= 1 - 0.3 * (1 - _union_sdf(others, points + t * normals) / (1.5 * t)).clip(0, 1)
        sun = sun.clip(0, 1)
        return np.stack([sun * sun * (3 - 2 * sun), sky])


def _union_sdf(shapes: Sequence[Shape], points: np.ndarray) -> np.ndarray:
    nearest = np.full_like(points[0], np.inf)
    for shape in shapes:
        nearest = np.minimum(nearest, shape.signed_distance(points))
    return nearest


def _screen_bounds(shape: Shape, camera: Camera) -> tuple[np.ndarray, np.ndarray]:
    """Return the corners (x, y) of a rectangle of pixels outside which the shape cannot show."""
    size = np.array([camera.width, camera.height])
    pixels, depths = camera.project(shape.corners().T)
    if depths.min() <= 0:
        return 0 * size, size
    return np.floor(pixels.min(0)).clip(0, size).astype(int), np.ceil(pixels.max(0)).clip(0, size).astype(int)
