"""Self-calibration fits a posed source's intrinsics to its matches, with the poses fixed."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares

from nvs.capture.shots import Shot
from nvs.capture.verification.correspondences import Correspondences
from nvs.geometry.lens import Lens, lens_fault

# These are the possible mistakes, the simplest first, with the entries of `change` in `_changed` that correct each.
_MISTAKES = {
    "their horizontal focal length": [0],
    "their vertical focal length": [1],
    "their principal point": [2, 3],
    "their distortion": [4, 5],
    "their focal lengths and principal point": [0, 1, 2, 3],
    "their whole lens": [0, 1, 2, 3, 4, 5],
}
_SAMPLE = 1000  # matches
_MAX_ERROR, _MIN_GAIN, _TIE = 2.0, 3.0, 1.3  # times the noise; times better than the stated lens; times the best fit
_PRIOR_WEIGHT = 0.1  # keeps what the camera's motion does not determine at its stated value


@dataclass(frozen=True)
class LensCorrection:
    mistake: str  # a key of _MISTAKES
    lens: Lens

    def applied(self, shot: Shot) -> Shot:
        return replace(shot, lens=self.lens)

    def __str__(self) -> str:
        return f"{self.mistake} had to be fitted to the matches"


def fit_lens(
    lens: Lens, matches: Correspondences, poses: np.ndarray, faces: np.ndarray, noise: float
) -> LensCorrection | None:
    """Return the simplest change to the shared `lens` that leaves only `noise`, if there is one.

    Each view's pose is `poses @ faces`, both [N, 4, 4], as in `find_correction`.
    """
    matches = matches.sample(_SAMPLE)
    stated_error = float(np.median(matches.errors(poses @ faces)))
    # Without a baseline, a false lens can make the homographies of a planar scene pass for rotations.
    if stated_error < _MAX_ERROR * noise or not np.ptp(poses[:, :3, 3], axis=0).any():
        return None
    rays = matches.rays(faces) * (1, -1, -1)  # in the OpenCV axes of the source's cameras
    stated = rays[..., :2] / rays[..., 2:]
    pixels = lens.pixels(stated)  # [M, 2, 2], in the source's images

    def errors(other: Lens) -> np.ndarray:
        plane = stated
        for _ in range(12):  # the usual fixed-point inversion of distortion
            plane = (plane + other.plane(pixels) - other.plane(other.pixels(plane))).clip(-10, 10)
        focal = np.sqrt(other.fx * other.fy) / max(lens.width, lens.height)
        return Correspondences(matches.views, plane * (focal, -focal), np.full((len(plane), 2), focal)).errors(poses)

    def fitted(free: list[int]) -> Lens:
        def changed(values: np.ndarray) -> Lens:
            return _changed(lens, values @ np.eye(6)[free])

        def residuals(values: np.ndarray) -> np.ndarray:
            return np.append(errors(changed(values)) / noise, _PRIOR_WEIGHT * np.sqrt(len(matches)) * values)

        return changed(least_squares(residuals, np.zeros(len(free)), bounds=(-4, 4), loss="soft_l1", max_nfev=25).x)

    found = [LensCorrection(mistake, fitted(free)) for mistake, free in _MISTAKES.items()]
    medians = np.array([np.inf if lens_fault(each.lens) else np.median(errors(each.lens)) for each in found])
    best = int(np.argmax(medians <= _TIE * medians.min()))
    return found[best] if medians[best] < min(_MAX_ERROR * noise, stated_error / _MIN_GAIN) else None


def _changed(lens: Lens, change: np.ndarray) -> Lens:
    """`change` [6] holds the logarithms of factors for fx and fy, a shift in long sides, and additions to k1 and k2."""
    fx, fy = (np.exp(change[:2]) * (lens.fx, lens.fy)).tolist()
    cx, cy = (change[2:4] * max(lens.width, lens.height) + (lens.cx, lens.cy)).tolist()
    lens = replace(lens, fx=fx, fy=fy, cx=cx, cy=cy)
    if not change[4:].any():
        return lens
    if lens.is_pinhole:
        return replace(lens, model="SIMPLE_RADIAL", coefficients=(float(change[4]),))
    # A term that the source does without stays unused, because it would run away in the corners.
    radial = [value and value + float(more) for value, more in zip(lens.coefficients, change[4:], strict=False)]
    return replace(lens, coefficients=(*radial, *lens.coefficients[2:]))
