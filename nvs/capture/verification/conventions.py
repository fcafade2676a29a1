"""This module finds the usual mistakes in exported cameras: wrong axes, inverses, handedness and focal length."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations, product

import numpy as np
from scipy.optimize import minimize_scalar

from nvs.capture.shots import Shot
from nvs.capture.verification.correspondences import Correspondences
from nvs.geometry.poses import FLIP_YZ, invert_rigid, rigid

_MIRROR = np.diag([-1.0, 1, 1, 1])
_FOCAL_LENGTHS = np.geomspace(0.3, 8, 25)  # in long sides
_SAMPLE, _COARSE_SAMPLE = 3000, 300  # matches
# A correction must fit this many times better than the source's cameras: if it leaves only noise, and otherwise.
_MIN_GAIN, _MIN_ROUGH_GAIN = 1.6, 6.0
_MAX_ERROR = 3.0  # times the noise
_TIE = 1.3  # a correction that fits within this factor of the best is as good, and the simpler one wins
_MIN_LOG_ZOOM = 0.025

# These are the ways in which the matrices [N, 4, 4] in the source's file may have been meant.
_CONVENTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "": lambda matrices: matrices,
    "their matrices are inverted": invert_rigid,
    "their rotations are transposed": lambda each: rigid(each[..., :3, :3].swapaxes(-1, -2), each[..., :3, 3]),
    "their frame is left-handed": lambda matrices: _MIRROR @ matrices @ _MIRROR,
}


@dataclass(frozen=True, eq=False)
class Correction:
    convention: str  # a key of _CONVENTIONS
    axes: np.ndarray  # [4, 4], a rotation of each camera's own axes
    file_axes: np.ndarray  # [4, 4], from a pose's axes to those of the source's format
    zoom: float = 1.0  # the factor for the focal lengths

    def poses(self, poses: np.ndarray) -> np.ndarray:
        return _CONVENTIONS[self.convention](poses @ self.file_axes) @ self.file_axes @ self.axes

    def applied(self, shot: Shot) -> Shot:
        assert shot.lens is not None and shot.pose is not None
        lens = replace(shot.lens, fx=shot.lens.fx * self.zoom, fy=shot.lens.fy * self.zoom)
        return replace(shot, lens=lens, pose=self.poses(shot.pose))

    def __str__(self) -> str:
        mistakes = [self.convention] if self.convention else []
        if np.array_equal(self.axes, FLIP_YZ):
            mistakes.append("their y and z axes are reversed, as between OpenCV and OpenGL")
        elif not np.array_equal(self.axes, np.eye(4)):
            mistakes.append("their axes are not those of the format")
        if self.zoom != 1:
            mistakes.append(f"their focal length is {1 / self.zoom:.3g} times the true one")
        return ", and ".join(mistakes)


def find_correction(
    matches: Correspondences, poses: np.ndarray, faces: np.ndarray, noise: float, *, opencv: bool, zooms: bool
) -> Correction | None:
    """Return the simplest correction that fits the matches far better than the source's cameras do, if there is one.

    Each view's pose is `poses @ faces`, both [N, 4, 4]: the pose of its shot, and the rotation from there.
    `noise` is the error that right cameras would have, `opencv` says that the source's format has OpenCV's axes, and
    `zooms` whether the focal lengths may be changed.
    """
    sample, coarse = matches.sample(_SAMPLE), matches.sample(_COARSE_SAMPLE)

    def error(correction: Correction, chosen: Correspondences = sample) -> float:
        return float(np.median(chosen.zoomed(correction.zoom).errors(correction.poses(poses) @ faces)))

    def with_best_zoom(correction: Correction) -> Correction:
        factors = _FOCAL_LENGTHS / np.median(matches.focals)
        corrected = correction.poses(poses) @ faces
        start = np.log(min(factors, key=lambda factor: np.median(coarse.zoomed(factor).errors(corrected))))

        def cauchy_loss(log_zoom: float) -> float:
            return float(np.log1p((sample.zoomed(np.exp(log_zoom)).errors(corrected) / (2 * noise)) ** 2).mean())

        found = minimize_scalar(cauchy_loss, bounds=(start - 0.3, start + 0.3), options={"xatol": 1e-4}).x
        return replace(correction, zoom=float(np.exp(found))) if abs(found) > _MIN_LOG_ZOOM else correction

    candidates = list(_corrections(FLIP_YZ if opencv else np.eye(4)))
    stated_error = error(candidates[0])
    if stated_error < noise:
        return None
    if stated_error < _MAX_ERROR * noise:  # A wrong convention is never so near.
        del candidates[1:]
    if zooms:
        factors = _FOCAL_LENGTHS[::3] / np.median(matches.focals)
        promising = sorted(candidates, key=lambda each: min(error(replace(each, zoom=z), coarse) for z in factors))[:4]
        candidates += [with_best_zoom(each) for each in candidates if each in promising or each is candidates[0]]
    errors = np.array([error(each) for each in candidates])
    best = int(np.argmax(errors <= _TIE * errors.min()))
    found = candidates[best]
    if errors[best] < _MAX_ERROR * noise:
        return found if _MIN_GAIN * errors[best] < stated_error else None
    # Another convention and a free focal length together can bend wrong cameras to a rough fit.
    is_one_mistake = found.zoom == 1 or (not found.convention and np.array_equal(found.axes, np.eye(4)))
    return found if is_one_mistake and _MIN_ROUGH_GAIN * errors[best] < stated_error else None


def _corrections(file_axes: np.ndarray) -> Iterator[Correction]:
    """Yield every convention with each of the 24 ways to label a camera's axes. The first changes nothing."""
    signed = [
        np.eye(3)[list(order)] * signs for order in permutations(range(3)) for signs in product((1, -1), repeat=3)
    ]
    rotations = [rigid(each, np.zeros(3)) for each in signed if np.linalg.det(each) > 0]
    for group in rotations[:2], rotations[2:]:  # The first two are OpenGL's and OpenCV's.
        for convention, axes in product(_CONVENTIONS, group):
            yield Correction(convention, axes, file_axes)
