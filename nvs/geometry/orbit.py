"""Looping camera paths that stay where the photos were taken. Z is up; `distance` is as in paths.py.

A capture gets the first track that suits it:
- round a subject, where the cameras turn towards one: a full circle, or an arc over the side that was seen;
- a pan, where they look outwards from one place;
- else a small loop among the most cameras that look one way: forward-facing and downward captures, and walks.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d

from nvs.geometry.focus import find_focus
from nvs.geometry.paths import UP, look_at

# From a phase (one loop is 2 pi) and a lift (-1 to 1, across the track; 0 is on it) to a pose.
Track = Callable[[float, float], np.ndarray]

_WIDEST_GAP = np.radians(50)  # between neighbouring photos; a wider one may hold a wall
_NARROWEST_ARC = np.radians(20)
_WIDEST_SWING = np.radians(75)  # to each side; more is too fast to watch
_STEEP = np.sin(np.radians(72))  # beyond this, a direction's bearing says little
_SMOOTHING = np.radians(17)
_BEARINGS = np.linspace(0, 2 * np.pi, 72, endpoint=False)


def orbit(poses: np.ndarray, distance: float, frames: int) -> np.ndarray:
    """[frames, 4, 4] once along the track that suits the poses [N, 4, 4]. The first frame follows on from the last."""
    track = _choose_track(poses, distance)
    return np.array([track(phase, 0.0) for phase in np.linspace(0, 2 * np.pi, frames, endpoint=False)])


def spiral(poses: np.ndarray, distance: float, frames: int) -> np.ndarray:
    """Twice along the orbit, while rising and sinking once; on a small loop, while moving in and out."""
    track = _choose_track(poses, distance)
    return np.array([track(2 * phase, np.sin(phase)) for phase in np.linspace(0, 2 * np.pi, frames, endpoint=False)])


def resize_orbit(loop: np.ndarray, poses: np.ndarray, distance: float, radius: float, height: float) -> np.ndarray:
    """An orbit or spiral [frames, 4, 4] of the poses, `radius` times as far from what it looks at, and then raised by
    `height` times that far. It still looks at the same things."""
    subject = find_focus(poses) if _round_subject(poses) else None

    def moved(pose: np.ndarray) -> np.ndarray:
        reach = distance if subject is None else np.linalg.norm(pose[:3, 3] - subject.point)
        target, back = pose[:3, 3] - reach * pose[:3, 2], pose[:3, 2]
        up = UP if subject or abs(back[2]) < _STEEP else pose[:3, 1]
        return look_at(target + radius * reach * (back + height * UP), target, up)

    return np.array([moved(pose) for pose in loop])


def _choose_track(poses: np.ndarray, distance: float) -> Track:
    return _round_subject(poses) or _pan(poses, distance) or _small_loop(poses, distance)


@dataclass(frozen=True)
class _Sweep:
    """The bearings that a path covers: all of them, or `swing` to each side of `middle`."""

    middle: float
    swing: float | None

    def bearing(self, phase: float) -> float:
        return self.middle + (phase if self.swing is None else self.swing * np.sin(phase))

    def lift(self, phase: float, lift: float) -> float:
        """An arc goes out above its middle line and comes back below, so that it never stops to turn."""
        return lift if self.swing is None else 0.5 * np.cos(phase) + 0.6 * lift


def _sweep(bearings: np.ndarray) -> _Sweep | None:
    """Over the unbroken run of bearings that holds most photos. None if that is too narrow to be worth it."""
    ordered = np.sort(bearings)
    breaks = np.flatnonzero(np.diff(ordered, append=ordered[0] + 2 * np.pi) > _WIDEST_GAP) + 1
    if not len(breaks):
        return _Sweep(bearings[0], None)
    twice = np.append(ordered, ordered + 2 * np.pi)
    run = max(np.split(twice, np.append(breaks, breaks[0] + len(ordered)))[1:-1], key=len)
    low, high = np.percentile(run, [5, 95])
    return _Sweep((low + high) / 2, min(0.45 * (high - low), _WIDEST_SWING)) if high - low > _NARROWEST_ARC else None


def _profile(bearings: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> CubicSpline:
    """A smooth function from a bearing to [2, K]: a usual value of the photos' [N, K] there, and their spread.

    The value is `wanted` [K] wherever the photos nearby allow it, so that an even capture gets a true circle.
    """
    weights = np.exp((np.cos(_BEARINGS[:, None] - bearings) - 1) / _SMOOTHING**2)
    weights /= weights.sum(1, keepdims=True)
    mean = weights @ values
    spread = np.sqrt(np.einsum("bn,bnk->bk", weights, (values - mean[:, None]) ** 2))
    usual = wanted.clip(mean - 0.8 * spread, mean + 0.8 * spread)
    table = gaussian_filter1d(np.stack([usual, spread], axis=1), 2, axis=0, mode="wrap")
    return CubicSpline(np.append(_BEARINGS, 2 * np.pi), np.concatenate([table, table[:1]]), bc_type="periodic")


def _angles(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bearings and elevations of directions [N, 3]."""
    x, y, z = directions.T
    return np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))


def _direction(bearing: float, elevation: float) -> np.ndarray:
    elevation = np.clip(elevation, -1.4, 1.4)  # short of the pole, where a level camera would flip
    return np.array([np.cos(bearing) * np.cos(elevation), np.sin(bearing) * np.cos(elevation), np.sin(elevation)])


def _round_subject(poses: np.ndarray) -> Track | None:
    if (subject := find_focus(poses)) is None:
        return None
    offsets = poses[subject.inliers, :3, 3] - subject.point
    radii = np.linalg.norm(offsets, axis=1)
    beside = np.abs(offsets[:, 2]) < _STEEP * radii
    if beside.mean() < 0.5:
        return None
    bearings, elevations = _angles(offsets[beside])
    if (sweep := _sweep(bearings)) is None:
        return None
    log_radii = np.log(radii[beside])
    # The farther photos frame the whole subject; the nearer ones are close-ups.
    wanted = np.array([np.percentile(log_radii, 80), np.median(elevations)])
    profile = _profile(bearings, np.column_stack([log_radii, elevations]), wanted)

    def track(phase: float, lift: float) -> np.ndarray:
        bearing = sweep.bearing(phase)
        (log_radius, elevation), (_, spread) = profile(bearing)
        outward = _direction(bearing, elevation + spread * sweep.lift(phase, lift))
        return look_at(subject.point + np.exp(log_radius) * outward, subject.point)

    return track


def _pan(poses: np.ndarray, distance: float) -> Track | None:
    level = np.abs(poses[:, 2, 2]) < _STEEP
    if level.mean() < 0.5:
        return None
    positions = poses[level, :3, 3]
    bearings, elevations = _angles(-poses[level, :3, 2])
    sweep = _sweep(bearings)
    if sweep is None or (sweep.swing is not None and sweep.swing < _NARROWEST_ARC):
        return None
    values = np.column_stack([positions, elevations])
    profile = _profile(bearings, values, np.median(values, axis=0))
    # On a walk, photos that face one way are far apart, and their average may lie inside a wall.
    if np.percentile(np.linalg.norm(profile(bearings)[:, 0, :3] - positions, axis=1), 75) > 0.35 * distance:
        return None

    def track(phase: float, lift: float) -> np.ndarray:
        bearing = sweep.bearing(phase)
        usual, spread = profile(bearing)
        position = usual[:3] + UP * spread[2] * sweep.lift(phase, lift)
        return look_at(position, position + _direction(bearing, usual[3] + spread[3] * sweep.lift(phase, lift)))

    return track


def _small_loop(poses: np.ndarray, distance: float) -> Track:
    positions, forwards = poses[:, :3, 3], -poses[:, :3, 2]

    def likeness(index: int) -> np.ndarray:
        """Positive for the cameras that are within one distance and 30 degrees of this one."""
        near = 1 - ((positions - positions[index]) ** 2).sum(1) / distance**2
        return near.clip(0) * (forwards @ forwards[index] > np.cos(np.radians(30)))

    anchor = max(range(len(poses)), key=lambda index: likeness(index).sum())
    group = likeness(anchor) > 0
    centre, forward = positions[group].mean(0), forwards[group].mean(0)
    forward /= np.linalg.norm(forward)
    offsets = positions[group] - centre
    variances, axes = np.linalg.eigh(offsets.T @ offsets / len(offsets))
    radii = np.maximum(1.1 * np.sqrt(variances.clip(0)), 0.02 * distance)  # a little parallax, even from one spot
    minor, major = (axes * radii).T[1:]
    # Fixing on one point shows depth best, but on a wide loop it would turn the camera away from what was seen.
    sideways = max(float(np.linalg.norm(np.cross(axis, forward))) for axis in (minor, major))
    follow = max(0.0, 1 - 0.12 * distance / sideways)
    dolly = max(np.std(offsets @ forward), 0.08 * distance)
    up = UP if abs(forward[2]) < _STEEP else poses[anchor, :3, 1]

    def track(phase: float, lift: float) -> np.ndarray:
        offset = major * np.sin(phase) + minor * np.cos(phase)
        position = centre + offset + forward * dolly * lift
        aside = offset - forward * (offset @ forward)
        return look_at(position, position + forward * distance - (1 - follow) * aside, up)

    return track
