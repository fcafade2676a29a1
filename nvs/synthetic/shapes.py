"""These are convex solids with exact ray intersections, normals and signed distances.

Within nvs.synthetic, vectors are planar, [3, N]: NumPy is several times as fast that way. A shape's local frame
is rotated about Z and centered on it; its unit frame also divides by the half sizes, so that it just fills [-1, 1]^3.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

Vector = tuple[float, float, float]
Span = tuple[np.ndarray, np.ndarray]  # where lines enter and leave; a miss is NaN, or leaves before it enters


def length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt((vectors * vectors).sum(0))


@dataclass(frozen=True)
class Shape(ABC):
    center: Vector
    half_size: Vector
    turn: float = 0.0  # degrees about Z
    hollow: bool = False  # a room: solid everywhere but inside

    @cached_property
    def _axes(self) -> np.ndarray:
        cos, sin = np.cos(np.radians(self.turn)), np.sin(np.radians(self.turn))
        return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]], np.float32)

    @cached_property
    def _center(self) -> np.ndarray:
        return np.array(self.center, np.float32)[:, None]

    @cached_property
    def _half(self) -> np.ndarray:
        return np.array(self.half_size, np.float32)[:, None]

    def to_unit(self, points: np.ndarray) -> np.ndarray:
        return self._to_local(points - self._center) / self._half

    def corners(self) -> np.ndarray:
        """Return the corners [3, 8] of a box that holds the shape."""
        return self._to_world((2 * np.indices((2, 2, 2)).reshape(3, 8) - 1) * self._half) + self._center

    def surface_towards(self, unit_directions: np.ndarray) -> np.ndarray:
        """Return the world points at which rays from the center leave the shape."""
        return self._to_world(unit_directions / self._gauge(unit_directions) * self._half) + self._center

    def hit(self, origin: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the multiple [N] of each direction from `origin` [3, 1 or N] to the surface, or infinity."""
        with np.errstate(divide="ignore", invalid="ignore"):
            enter, leave = self._intersect(self.to_unit(origin), self._to_local(directions) / self._half)
            t = leave if self.hollow else enter
            return np.where((enter <= leave) & (t > 0), t, np.inf)

    def normal(self, points: np.ndarray) -> np.ndarray:
        """Return the unit normals at points of the surface. They point out of the solid."""
        normals = self._to_world(self._outward(self.to_unit(points)))
        return normals / length(normals) * (-1 if self.hollow else 1)

    def signed_distance(self, points: np.ndarray) -> np.ndarray:
        """The result [N] is negative inside the solid."""
        excess = self._excess(self._to_local(points - self._center))
        distance = length(np.maximum(excess, 0)) + np.minimum(excess.max(0), 0)
        return -distance if self.hollow else distance

    # These avoid matmul, since BLAS would start its own threads under those that render the photos.
    def _to_world(self, vectors: np.ndarray) -> np.ndarray:
        return np.einsum("ij,jn->in", self._axes, vectors) if self.turn else vectors

    def _to_local(self, vectors: np.ndarray) -> np.ndarray:
        return np.einsum("ji,jn->in", self._axes, vectors) if self.turn else vectors

    @abstractmethod
    def _gauge(self, unit: np.ndarray) -> np.ndarray:
        """Return the norm whose unit ball is the shape."""

    @abstractmethod
    def _intersect(self, origin: np.ndarray, directions: np.ndarray) -> Span:
        """The rays are in the unit frame."""

    @abstractmethod
    def _outward(self, unit: np.ndarray) -> np.ndarray:
        """Return local normals, of any length."""

    @abstractmethod
    def _excess(self, local: np.ndarray) -> np.ndarray:
        """Return how far [K, N] points lie beyond the surface in each of K perpendicular directions."""


class Sphere(Shape):
    """All three half sizes are its radius."""

    def _gauge(self, unit: np.ndarray) -> np.ndarray:
        return length(unit)

    def _intersect(self, origin: np.ndarray, directions: np.ndarray) -> Span:
        return _intersect_ball(origin, directions)

    def _outward(self, unit: np.ndarray) -> np.ndarray:
        return unit

    def _excess(self, local: np.ndarray) -> np.ndarray:
        return length(local)[None] - self.half_size[0]


class Cuboid(Shape):
    def _gauge(self, unit: np.ndarray) -> np.ndarray:
        return np.abs(unit).max(0)

    def _intersect(self, origin: np.ndarray, directions: np.ndarray) -> Span:
        return _intersect_slabs(origin, directions)

    def _outward(self, unit: np.ndarray) -> np.ndarray:
        return unit * (np.abs(unit) == self._gauge(unit))

    def _excess(self, local: np.ndarray) -> np.ndarray:
        return np.abs(local) - self._half


class Cylinder(Shape):
    """It stands upright, and the first two half sizes are its radius."""

    def _gauge(self, unit: np.ndarray) -> np.ndarray:
        return np.maximum(length(unit[:2]), np.abs(unit[2]))

    def _intersect(self, origin: np.ndarray, directions: np.ndarray) -> Span:
        # The offset lets a ray that runs exactly along the axis meet the side far away instead of nowhere.
        side = _intersect_ball(origin[:2], directions[:2] + 1e-12)
        ends = _intersect_slabs(origin[2:], directions[2:])
        return np.maximum(side[0], ends[0]), np.minimum(side[1], ends[1])

    def _outward(self, unit: np.ndarray) -> np.ndarray:
        on_side = length(unit[:2]) > np.abs(unit[2])
        return unit * np.stack([on_side, on_side, ~on_side])

    def _excess(self, local: np.ndarray) -> np.ndarray:
        return np.stack([length(local[:2]), np.abs(local[2])]) - self._half[1:]


def _intersect_ball(origin: np.ndarray, directions: np.ndarray) -> Span:
    """Intersect lines with the unit ball, in any number of dimensions."""
    square = (directions * directions).sum(0)
    middle = -(origin * directions).sum(0) / square
    nearest = origin + middle * directions
    half_chord = np.sqrt((1 - (nearest * nearest).sum(0)) / square)
    return middle - half_chord, middle + half_chord


def _intersect_slabs(origin: np.ndarray, directions: np.ndarray) -> Span:
    """Intersect lines with the cube [-1, 1], in any number of dimensions."""
    low, high = (-1 - origin) / directions, (1 - origin) / directions
    return np.minimum(low, high).max(0), np.maximum(low, high).min(0)
