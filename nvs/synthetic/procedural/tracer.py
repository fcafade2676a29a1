"""This module ray-casts textured ellipsoids, boxes and cylinders, 4 x 4 pixels at a time.

It casts no shadows and follows no bounces, so a small picture takes a few milliseconds. The scenes of
nvs/synthetic/scene.py look better, but bake their light for seconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from nvs.geometry.camera import Camera
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.memory import Memory, broadcast, broadcast3, gather_bytes, load, load3, store, store3
from nvs.kernels.cpu.runtime.simd import (
    LANE_NUMBERS,
    LANES,
    Vec,
    absolute,
    any_lane,
    exp2,
    floor,
    full,
    log2,
    maximum,
    minimum,
    sqrt,
    truncated,
    where,
)
from nvs.kernels.cpu.runtime.vec3 import dot, mix, plus, scaled
from nvs.kernels.formulas import vectors
from nvs.kernels.formulas.vectors import Vector
from nvs.synthetic.procedural.textures import NUM_LEVELS, TEXTURE_SIZE, texture_bank

BOX, CYLINDER, ELLIPSOID = 0, 1, 2  # A cylinder's axis is its own Z.

ROUND_AXES = np.array([[0, 0, 0], [1, 1, 0], [1, 1, 1]])  # of each kind
_SAMPLES = ((0.0, 0.0), (0.39, 0.1), (-0.28, 0.28), (-0.11, -0.38))  # within a pixel; the first gives the depth
_CORNERS = 2.0 * np.indices((2, 2, 2)).reshape(3, 8) - 1
_FAR = 1e30
_PATCH_FLOATS = 4 * LANES  # red, green, blue and depth
# These are the columns of a shape's row, with the camera's position, the rays and the sun in the shape's own axes.
_ORIGIN, _RAYS, _SUN, _HALF, _ROUND, _COLOR, _TINTS, _TEXTURES, _TILES, _CUTOUT, _GLOSS, _ROW = (
    0, 3, 12, 15, 18, 21, 24, 42, 44, 46, 47, 48,
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Shapes:
    """This holds N shapes. A camera inside one sees its walls."""

    kinds: np.ndarray  # [N]
    centers: np.ndarray  # [N, 3]
    rotations: np.ndarray  # [N, 3, 3], whose columns are a shape's axes
    half_sizes: np.ndarray  # [N, 3]
    colors: np.ndarray  # [N, 3] sRGB
    textures: np.ndarray  # [N, 2]: two of the bank's, which are added to the color
    tints: np.ndarray  # [N, 2, 3, 3], from each texture's channels (within +-0.5) to sRGB
    tile_sizes: np.ndarray  # [N, 2]: the length after which each texture repeats
    cutouts: np.ndarray  # bool [N]: the first texture's opacity cuts holes, which suits only flat shapes
    gloss: np.ndarray  # [N], the strength of highlights and reflections

    def __len__(self) -> int:
        return len(self.kinds)

    def __getitem__(self, chosen: np.ndarray) -> "Shapes":
        return Shapes(*(getattr(self, field.name)[chosen] for field in fields(self)))

    @staticmethod
    def join(groups: Sequence["Shapes"]) -> "Shapes":
        return Shapes(*(np.concatenate([getattr(each, field.name) for each in groups]) for field in fields(Shapes)))


@dataclass(frozen=True, eq=False)
class ProceduralScene:
    shapes: Shapes
    sun: np.ndarray  # [3], the unit direction towards it
    ambient: float = 0.6  # the brightness of what faces away from the sun

    def render(self, camera: Camera) -> tuple[np.ndarray, np.ndarray]:
        """Return premultiplied sRGB and alpha [H, W, 4] from four rays a pixel, and the depth [H, W] at its center.

        Both are float32, and 0 where a ray meets nothing.
        """
        table, bounds = self._in_view(camera)
        rows, columns = -(-camera.height // 4), -(-camera.width // 4)
        patches = np.zeros((len(_SAMPLES), rows, columns, 4, LANES), np.float32)
        patches[..., 3, :] = _FAR
        texels = texture_bank().view(np.int32).ravel()
        for out, (x, y) in zip(patches, _SAMPLES, strict=True):
            view = np.array([x + 0.5, y + 0.5, 1 / camera.fx, self.ambient], np.float32)
            _cast(table, bounds, texels, view, columns, out.ravel(), jobs=rows)
        met = patches[..., 3, :] < _FAR
        depth = patches[0, ..., 3:, :] * met[0, ..., None, :]
        patches[..., 3, :] = met
        planes = np.concatenate([patches.mean(0), depth], 2).reshape(rows, columns, 5, 4, 4)
        image = planes.transpose(0, 3, 1, 4, 2).reshape(4 * rows, 4 * columns, 5)[: camera.height, : camera.width]
        return image[..., :4], image[..., 4]

    def _in_view(self, camera: Camera) -> tuple[np.ndarray, np.ndarray]:
        """Return the shapes' rows, flat, and their bounds [N, 4] in patches. Near ones come first, and hide work."""
        shapes = self.shapes
        corners = shapes.centers[..., None] + shapes.rotations @ (shapes.half_sizes[..., None] * _CORNERS)
        pixels, depths = camera.project(corners.transpose(0, 2, 1))
        size, ahead = np.array([camera.width, camera.height]), depths.min(1, keepdims=True) > 0
        low, high = np.where(ahead, pixels.min(1) - 1, 0), np.where(ahead, pixels.max(1) + 1, size)
        bounds = np.hstack([np.floor(low.clip(0, size) / 4), np.ceil(high.clip(0, size) / 4)]).astype(np.int32)
        rays = np.linalg.inv(camera.projection()[:, :3])  # from a pixel (x, y, 1) to a direction of depth 1
        to_local = shapes.rotations.transpose(0, 2, 1)
        origins = to_local @ (camera.position - shapes.centers)[..., None]
        parts = (origins, to_local @ rays, to_local @ self.sun, shapes.half_sizes, ROUND_AXES[shapes.kinds])
        looks = (shapes.colors, shapes.tints, shapes.textures, shapes.tile_sizes, shapes.cutouts, shapes.gloss)
        table = np.hstack([each.reshape(len(shapes), -1) for each in (*parts, *looks)], dtype=np.float32)
        order = np.argsort(depths.max(1))
        order = order[depths.max(1)[order] > 0]
        return table[order].ravel(), bounds[order]


_clamp, _times = bind(vectors.clamp), bind(vectors.times)


@inline
def _apply(table: Memory, at: int, v: Vector) -> Vector:
    """Multiply by the 3 x 3 matrix that starts at `at`."""
    return dot(broadcast3(table, at), v), dot(broadcast3(table, at + 3), v), dot(broadcast3(table, at + 6), v)


@inline
def _intersect(origin: Vector, direction: Vector, round_axes: Vector) -> Vec:
    """Return where rays first meet the cube [-1, 1]^3 cut down to the unit ball in its round axes, or _FAR."""
    enter, leave = full(-_FAR), full(_FAR)
    for axis in range(3):
        inverse = 1.0 / (direction[axis] + 1e-20)
        middle = -origin[axis] * inverse
        enter, leave = maximum(enter, middle - absolute(inverse)), minimum(leave, middle + absolute(inverse))
    origin, direction = _times(origin, round_axes), _times(direction, round_axes)
    inverse = 1.0 / (dot(direction, direction) + 1e-20)
    middle = -dot(origin, direction) * inverse
    nearest = plus(origin, scaled(direction, middle))
    square = (1.0 - dot(nearest, nearest)) * inverse
    half_chord = sqrt(maximum(square, 0.0))
    enter, leave = maximum(enter, middle - half_chord), minimum(leave, middle + half_chord)
    return where((square > 0.0) & (enter <= leave) & (leave > 0.0), where(enter > 0.0, enter, leave), _FAR)


@inline
def _normal(unit: Vector, round_axes: Vector, inverse_half: Vector) -> Vector:
    """Return the unit normal at a point of the surface, given as a share of the half sizes."""
    radial = _times(unit, round_axes)
    largest = maximum(maximum(absolute(unit[0]), absolute(unit[1])), absolute(unit[2]))
    curved = dot(radial, radial) >= largest * largest
    x = where(curved, radial[0], where(absolute(unit[0]) == largest, unit[0], 0.0))
    y = where(curved, radial[1], where(absolute(unit[1]) == largest, unit[1], 0.0))
    z = where(curved, radial[2], where(absolute(unit[2]) == largest, unit[2], 0.0))
    normal = _times((x, y, z), inverse_half)
    return scaled(normal, 1.0 / sqrt(dot(normal, normal) + 1e-30))


@inline
def _lookup(texels: Memory, texture: int, u: Vec, v: Vec, footprint: Vec) -> tuple[Vector, Vec]:
    """Return a texture's color and opacity within +-0.5, bilinearly, at the mip level of a pixel's `footprint`."""
    level = floor(minimum(log2(maximum(footprint * TEXTURE_SIZE, 1.0)), NUM_LEVELS - 1.0))
    side = exp2(-level) * TEXTURE_SIZE
    x, y = u * side - 0.5, v * side - 0.5
    color, opacity = (full(-0.5), full(-0.5), full(-0.5)), full(-0.5)
    for corner in range(4):
        column, row = floor(x) + corner % 2, floor(y) + corner // 2
        weight = (1.0 - absolute(x - column)) * (1.0 - absolute(y - row)) * (1 / 255)
        last = truncated(side) - 1
        places = (truncated(2.0 * (TEXTURE_SIZE - side)) + (truncated(row) & last)) * TEXTURE_SIZE
        found = gather_bytes(texels, places + (truncated(column) & last) + texture * 2 * TEXTURE_SIZE**2)
        color, opacity = plus(color, scaled(found[:3], weight)), opacity + found[3] * weight
    return color, opacity


@inline
def _shade(
    table: Memory, at: int, texels: Memory, view: Memory, point: Vector, normal: Vector, ray: Vector, depth: Vec
) -> tuple[Vector, Vec]:
    """Return the color and the opacity at a `point`. Textures are projected along the axis nearest to the normal."""
    ray = scaled(ray, 1.0 / sqrt(dot(ray, ray)))
    cosine = dot(normal, ray)
    normal = scaled(normal, where(cosine > 0.0, -1.0, 1.0))
    nx, ny, nz = absolute(normal[0]), absolute(normal[1]), absolute(normal[2])
    u, v = where(nx > maximum(ny, nz), point[1], point[0]), where(nz > maximum(nx, ny), point[1], point[2])
    footprint = depth * view[2] / sqrt(absolute(cosine) + 0.01)
    color, opacity = broadcast3(table, at + _COLOR), full(1.0)
    for layer in range(2):
        scale, texture = 1 / table[at + _TILES + layer], int(table[at + _TEXTURES + layer])
        cuts = layer == 0 and table[at + _CUTOUT] > 0  # An outline must not change with the distance.
        shift = table[at + _COLOR + layer]  # Any number will do that differs between shapes.
        texel, alpha = _lookup(texels, texture, u * scale + shift, v * scale, footprint * (0.0 if cuts else scale))
        color, opacity = plus(color, _apply(table, at + _TINTS + 9 * layer, texel)), alpha if cuts else opacity
    sun = broadcast3(table, at + _SUN)
    color = scaled(color, view[3] + (1 - view[3]) * maximum(dot(normal, sun), 0.0))
    if table[at + _GLOSS] > 0:
        mirrored = plus(ray, scaled(normal, 2.0 * absolute(cosine)))
        around = _lookup(texels, int(table[at + _TEXTURES]), 0.2 * mirrored[0], 0.2 * mirrored[1], full(0.01))[0]
        shine = exp2(maximum(60.0 * (dot(mirrored, sun) - 1.0), -100.0)) + 0.6 * around[0]
        color = mix(color, full(1.0), (shine, shine, shine), broadcast(table, at + _GLOSS))
    return (_clamp(color[0], 0.0, 1.0), _clamp(color[1], 0.0, 1.0), _clamp(color[2], 0.0, 1.0)), opacity


@Kernel
def _cast(jobs: Jobs, table: Memory, bounds: Memory, texels: Memory, view: Memory, columns: int, out: Memory) -> None:
    """A job is a row of patches. `view` holds the ray's place in a pixel, a pixel's angle and the ambient light."""
    lanes = load(LANE_NUMBERS, 0)
    down = floor(lanes * 0.25)
    across = lanes - 4.0 * down + view[0]
    for row in jobs:
        for shape in range(len(bounds)):
            if not bounds[shape, 1] <= row < bounds[shape, 3]:
                continue
            at = shape * _ROW
            half, round_axes = broadcast3(table, at + _HALF), broadcast3(table, at + _ROUND)
            origin, inverse_half = broadcast3(table, at + _ORIGIN), (1.0 / half[0], 1.0 / half[1], 1.0 / half[2])
            for column in range(bounds[shape, 0], bounds[shape, 2]):
                ray = _apply(table, at + _RAYS, (across + 4 * column, down + (4 * row + view[1]), full(1.0)))
                depth = _intersect(_times(origin, inverse_half), _times(ray, inverse_half), round_axes)
                patch = (row * columns + column) * _PATCH_FLOATS
                before = load(out, patch + 3 * LANES)
                nearer = depth < before
                if not any_lane(nearer):
                    continue
                depth = where(nearer, depth, 0.0)
                point = plus(origin, scaled(ray, depth))
                normal = _normal(_times(point, inverse_half), round_axes, inverse_half)
                new, opacity = _shade(table, at, texels, view, point, normal, ray, depth)
                shows, old = nearer & (opacity > 0.0), load3(out, patch)
                red, green = where(shows, new[0], old[0]), where(shows, new[1], old[1])
                store3(out, patch, (red, green, where(shows, new[2], old[2])))
                store(out, patch + 3 * LANES, where(shows, depth, before))
