"""The sky and the far background are ordinary splats on a dome, so far away that they show almost no parallax.

They need no kernel of their own, and any viewer of a splat file draws them. Only their distance sets them apart.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from nvs.geometry.gravity import fibonacci_sphere
from nvs.geometry.poses import transform_points
from nvs.kernels.splat_layout import LOG_SCALE, POSITION, QUATERNION
from nvs.models.init.environment_map import EnvironmentMap, direction_cells
from nvs.models.init.sky import HORIZON

_RIG_MARGIN, _SCENE_MARGIN = 5.0, 3.0  # The sky begins at least so many times as far out as the cameras and the points.
_RIG_DISTANCE, _MIN_DISTANCE = 100.0, 8.0  # The dome lies so many times as far out as the cameras, and as that.
_MAX_DRIFT = 1.5  # times its distance
_SPHERE_SPLATS = 3000  # on the whole sphere, at the start
_SCALE = 0.6  # of their spacing


class SkyDome(NamedTuple):
    """Everything farther than `radius` from the point (x, y, z) counts as infinitely far."""

    x: float
    y: float
    z: float
    radius: float
    distance: float  # of the dome's splats

    @classmethod
    def around(cls, cameras: np.ndarray, points: np.ndarray) -> "SkyDome":
        """Enclose the positions of the `cameras` [C, 3] and the `points` [N, 3], except for stray ones."""
        centre = cameras.mean(0)
        rig, scene = (np.linalg.norm(each - centre, axis=1) for each in (cameras, points))
        radius = float(max(_RIG_MARGIN * rig.max(), _SCENE_MARGIN * np.quantile(scene, 0.98)))
        x, y, z = centre.tolist()
        return cls(x, y, z, radius, max(_RIG_DISTANCE * float(rig.max()), _MIN_DISTANCE * radius))

    def transformed(self, matrix: np.ndarray) -> "SkyDome":
        """Apply a rigid [4, 4] matrix."""
        x, y, z = transform_points(matrix, np.array([self[:3]]))[0].tolist()
        return self._replace(x=x, y=y, z=z)

    def contains(self, positions: Tensor) -> Tensor:
        """Tell which `positions` [N, 3, ...] are in the sky, as bool [N, ...]."""
        return self._distances(positions) > self.radius

    def cover(self, environment: EnvironmentMap, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the positions [N, 3], colors [N, 3] and scales [N] of at most `most` splats, on a Fibonacci lattice.

        They cover all that is above the horizon, so that the sky goes on where no photo looked, and whatever else the
        `environment` has.
        """
        count = min(most, _SPHERE_SPLATS)
        directions = fibonacci_sphere(count)
        cells = direction_cells(directions)
        kept = (directions[:, 2] > HORIZON) | np.isfinite(environment.colors[cells, 0])
        scales = np.full(kept.sum(), _SCALE * self.distance * np.sqrt(4 * np.pi / count))
        return np.array(self[:3]) + self.distance * directions[kept], environment.extended().colors[cells[kept]], scales

    def maintain(self, table: Tensor) -> Tensor:
        """Move back the splats that have drifted out, and return which are the sky's, bool [splats].

        No photo can tell their distance, so Adam moves them at random. They are scaled about the centre, which leaves
        their look from the cameras as it was.
        """
        positions = table[:, POSITION:LOG_SCALE]
        distances = self._distances(positions)
        factors = (_MAX_DRIFT * self.distance / distances).clamp(max=1)
        for axis, centre in enumerate(self[:3]):
            positions[:, axis] += (positions[:, axis] - centre) * (factors - 1)
        table[:, LOG_SCALE:QUATERNION] += factors.log()[:, None]
        return (distances > self.radius).flatten()

    def _distances(self, positions: Tensor) -> Tensor:
        x, y, z = positions.unbind(1)
        return ((x - self.x).square() + (y - self.y).square() + (z - self.z).square()).sqrt()
