"""Placing cameras on the Earth.

Coordinates are degrees north and east, and metres up. Local axes point east, north and up.
"""

from collections.abc import Callable

import numpy as np

from nvs.geometry.poses import fit_similarity, rigid, transform_points

_EQUATOR, _ECCENTRICITY_SQUARED = 6_378_137.0, 6.69437999014e-3  # WGS 84
_FEWEST = 4
_TRIALS = 100
# Spreads are standard deviations, which must exceed a length in metres, and a multiple of the fit's error. The first
# allows for receivers that drift smoothly, which no error of the fit would show.
_FOR_SCALE = (3.0, 5.0)  # along the cameras' longest direction
_FOR_UP = (5.0, 15.0)  # across it


def fixes_to_enu(coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Readings [N, 3] as metres [N, 3] from one of them; that one [3]; and which [N] have an altitude.

    The others get the median altitude.
    """
    coordinates = np.array(coordinates, np.float64).reshape(-1, 3)
    has_altitude = np.isfinite(coordinates[:, 2]) & (coordinates[:, 2] != 0)  # some receivers write 0 for none
    coordinates[~has_altitude, 2] = np.median(coordinates[has_altitude, 2]) if has_altitude.any() else 0
    # One of the readings, because a mean of longitudes fails where they change sign.
    origin = coordinates[np.argsort(coordinates[:, 0])[len(coordinates) // 2]] if len(coordinates) else np.zeros(3)
    return to_enu(coordinates, origin), origin, has_altitude


def locate_origin(positions: np.ndarray, coordinates: np.ndarray) -> dict[str, float | None] | None:
    """Where on Earth the origin of `positions` [N, 3] lies, which are metres east, north and up already.

    None if their readings `coordinates` [N, 3] trace another path.
    """
    if len(positions) < _FEWEST:
        return None
    local, reference, has_altitude = fixes_to_enu(coordinates)
    offsets = local - positions
    misses = np.linalg.norm((offsets - np.median(offsets, 0))[:, :2], axis=1)
    if np.median(misses) > 0.5 * np.linalg.norm(positions[:, :2].std(0)):
        return None
    agreeing = misses <= 4 * _typical(misses) + 1e-6
    height = np.median(offsets[has_altitude if has_altitude.any() else agreeing, 2])
    north, east, altitude = from_enu(np.append(offsets[agreeing, :2].mean(0), height), reference).tolist()
    return {"latitude": north, "longitude": east, "altitude": altitude if has_altitude.any() else None}


def to_enu(coordinates: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """[N, 3] metres from the coordinates `origin` [3], along its axes."""
    return (_from_centre(coordinates) - _from_centre(origin)) @ _axes(origin).T


def from_enu(position: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """The reverse of `to_local`, for one position [3]."""
    x, y, z = _from_centre(origin) + position @ _axes(origin)
    north, across = np.radians(origin[0]), np.hypot(x, y)
    for _ in range(6):
        north = np.arctan2(z + _ECCENTRICITY_SQUARED * _curvature_radius(north) * np.sin(north), across)
    altitude = across * np.cos(north) + z * np.sin(north) - _EQUATOR**2 / _curvature_radius(north)
    return np.array([np.degrees(north), np.degrees(np.arctan2(y, x)), altitude])


def fit_similarity_3d(positions: np.ndarray, local: np.ndarray) -> np.ndarray | None:
    """The [4, 4] similarity from `positions` [N, 3] to their GPS readings. None if those do not settle the tilt."""
    return _fit(fit_similarity, positions, local, axis=1, least=_FOR_UP)


def fit_similarity_2d(positions: np.ndarray, local: np.ndarray) -> np.ndarray | None:
    """The same for `positions` that have Z up already, whatever the altitudes. None if they do not settle the scale."""
    return _fit(_level_similarity, positions * (1, 1, 0), local * (1, 1, 0), axis=0, least=_FOR_SCALE)


def gps_residuals(positions: np.ndarray, local: np.ndarray) -> np.ndarray | None:
    """How many metres [N] `positions` [N, 3] lie from their GPS readings, under the similarity that suits most.

    None if the readings are too few or too close together to tell.
    """
    fit = _fit(fit_similarity, positions, local, axis=0, least=_FOR_SCALE)
    return None if fit is None else np.linalg.norm(transform_points(fit, positions) - local, axis=1)


def _fit(
    solve: Callable[[np.ndarray, np.ndarray], np.ndarray],
    positions: np.ndarray,
    local: np.ndarray,
    axis: int,
    least: tuple[float, float],
) -> np.ndarray | None:
    """By least median of squares, since a receiver's first readings may be from wherever it was last switched on."""
    if len(positions) < _FEWEST:
        return None

    def misses(chosen: np.ndarray) -> np.ndarray:
        if not np.ptp(positions[chosen], axis=0).any():
            return np.full(len(positions), np.inf)
        return np.linalg.norm(transform_points(solve(positions[chosen], local[chosen]), positions) - local, axis=1)

    random = np.random.default_rng(0)
    best = min((misses(random.choice(len(positions), 3, replace=False)) for _ in range(_TRIALS)), key=_typical)
    agreeing = best <= 4 * _typical(best) + 1e-6
    error = np.sqrt(np.mean(misses(agreeing)[agreeing] ** 2))
    spread = np.linalg.svd(local[agreeing] - local[agreeing].mean(0), compute_uv=False)[axis] / np.sqrt(agreeing.sum())
    return solve(positions[agreeing], local[agreeing]) if spread > max(least[0], least[1] * error) else None


def _typical(misses: np.ndarray) -> float:
    """Beyond the median, so that the three that a trial was fitted to never decide alone."""
    return float(np.sort(misses)[max(_FEWEST - 1, 2 * len(misses) // 3)])


def _level_similarity(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    ours, theirs = ((points - points.mean(0)) @ (1, 1j, 0) for points in (source, target))
    factor = np.vdot(ours, theirs) / np.vdot(ours, ours)
    linear = np.array([[factor.real, -factor.imag, 0], [factor.imag, factor.real, 0], [0, 0, abs(factor)]])
    return rigid(linear, target.mean(0) - linear @ source.mean(0))


def _curvature_radius(north: np.ndarray) -> np.ndarray:
    return _EQUATOR / np.sqrt(1 - _ECCENTRICITY_SQUARED * np.sin(north) ** 2)


def _from_centre(coordinates: np.ndarray) -> np.ndarray:
    north, east, altitude = np.radians(coordinates[..., 0]), np.radians(coordinates[..., 1]), coordinates[..., 2]
    radius = _curvature_radius(north)
    across, along = (
        (radius + altitude) * np.cos(north),
        (radius * (1 - _ECCENTRICITY_SQUARED) + altitude) * np.sin(north),
    )
    return np.stack([across * np.cos(east), across * np.sin(east), along], -1)


def _axes(origin: np.ndarray) -> np.ndarray:
    north, east = np.radians(origin[:2])
    up = np.array([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)])
    eastward = np.array([-np.sin(east), np.cos(east), 0])
    return np.stack([eastward, np.cross(up, eastward), up])
