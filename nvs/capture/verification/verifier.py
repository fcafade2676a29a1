"""The verifier checks a posed source's cameras and points against its images.

The images are matched without the cameras' help, and each match is measured against the cameras' epipolar geometry.
Errors are in long sides of the image, so 0.01 is about half a degree through an ordinary lens.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from nvs import progress
from nvs.capture.features import Features
from nvs.capture.shots import CameraStats, Capture, Shot
from nvs.capture.triangulation import intersect
from nvs.capture.verification.calibration import LensCorrection, fit_lens
from nvs.capture.verification.conventions import Correction, find_correction
from nvs.capture.verification.correspondences import find_correspondences, likely_pairs
from nvs.errors import NvsError
from nvs.geometry.view_graph import detached_groups
from nvs.project.views import View

_NOISE = 0.25  # the median error of correct cameras, in pixels of the image that was searched
_REFINE_ERROR = 0.002  # a larger median error is worth refining in training
_OUTLIER_ERROR, _OUTLIER_FACTOR = 0.012, 6  # a misplaced camera must exceed both
_MAX_ERROR, _MIN_INLIER_RATIO = 0.035, 0.2  # a larger median error is refused, unless that share of the matches fits
_MIN_PAIRS, _MIN_MATCHES = 2, 20
_NEIGHBOURS = 6
_MIN_POINTS, _POINT_TOLERANCE, _MIN_NEAR_RATIO = 100, 0.03, 0.15  # the tolerance is a share of the depth
_REMEDY = "Export the cameras again, or give the folder of pictures instead, to have them estimated."


@dataclass(frozen=True, eq=False)
class Verdict:
    stats: dict[str, CameraStats]  # by shot name
    misplaced: list[str]
    points_fit: bool


class Verifier:
    """The `views` and their `features` were made from `shots`, which repeats a panorama for each of its views."""

    def __init__(
        self, capture: Capture, shots: Sequence[Shot], views: Sequence[View], features: Sequence[Features]
    ) -> None:
        self._capture, self._shots, self._views, self._features = capture, shots, views, features
        self._names, self._shot_of = np.unique([shot.name for shot in shots], return_inverse=True)
        self._poses = np.stack([view.camera.pose for view in views])
        self._tried = likely_pairs(features, self._shot_of)
        self._matches = find_correspondences(features, self._tried)
        self._noise = _NOISE / float(np.median([max(each.camera.width, each.camera.height) for each in features]))

    def correction(self) -> Correction | LensCorrection | None:
        """Find a correction of all cameras. The dataset's own test and validation views take no part."""
        training = np.array([view.split in (None, "train") for view in self._views])
        matches = self._matches[training[self._matches.views].all(1)]
        if len(np.unique(matches.views, axis=0)) < _MIN_PAIRS:
            return None
        poses = np.stack([shot.pose for shot in self._shots if shot.pose is not None])
        faces, zooms = np.linalg.solve(poses, self._poses), not any(shot.is_panorama for shot in self._shots)
        found = find_correction(matches, poses, faces, self._noise, opencv=self._capture.kind == "colmap", zooms=zooms)
        if found and np.median(matches.zoomed(found.zoom).errors(found.poses(poses) @ faces)) < _OUTLIER_ERROR:
            return found
        lens, *others = {shot.lens for shot in self._shots}
        if lens is None or lens.is_panorama or others:
            return None
        return fit_lens(lens, matches, poses, faces, self._noise)

    def verdict(self) -> Verdict:
        """Check each camera and the points. Raise NvsError if the cameras as a whole contradict the images."""
        if not len(self._matches):
            return Verdict({}, [], points_fit=True)
        errors = self._matches.errors(self._poses)
        median_error, tolerance = float(np.median(errors)), max(_REFINE_ERROR, 3 * self._noise)
        # In a dynamic scene, correct cameras contradict the matches too.
        is_static = len({view.time for view in self._views}) == 1
        is_matched = len(np.unique(self._matches.views)) > max(2, len(self._views) / 3)
        is_hopeless = median_error > _MAX_ERROR and np.mean(errors < 2 * tolerance) < _MIN_INLIER_RATIO
        if is_static and is_matched and is_hopeless:
            raise NvsError(
                f"The source's cameras do not belong to its pictures: matched features lie {median_error:.0%} of the "
                "picture from where they allow, and no other axes, inverse or lens explains that. They may be listed "
                f"in another order, or come from other pictures. {_REMEDY}"
            )
        limit = max(_OUTLIER_ERROR, _OUTLIER_FACTOR * min(median_error, 3 * float(np.quantile(errors, 0.25))))
        misplaced = self._misplaced(limit) if is_static else []
        if 2 * len(misplaced) > len(self._names):
            raise NvsError(f"Most of the source's cameras contradict its pictures. {_REMEDY}")
        if is_static and median_error > tolerance:
            progress.note(
                f"The cameras fit the pictures only to {median_error:.1%} of their size, which would blur the model. "
                "Train with --refine-poses, or give the folder of pictures instead, to have the cameras estimated."
            )
        return Verdict(self._stats(limit), misplaced, median_error > tolerance or self._points_fit(errors < tolerance))

    def _misplaced(self, limit: float) -> list[str]:
        """A doppelganger contradicts a correct camera too, so a suspect is also matched with its nearest cameras."""
        suspects = np.flatnonzero(np.isin(self._shot_of, self._contradicted(limit) + self._displaced(limit)))
        pairs = {(min(view, other), max(view, other)) for view in suspects.tolist() for other in self._nearest(view)}
        if untried := sorted(pairs - set(self._tried)):
            self._matches += find_correspondences(self._features, untried)
        return self._names[self._displaced(limit) or self._contradicted(limit)].tolist()

    def _pairs(self, limit: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the pairs of shots [P, 2] that match, their counts [P], and whether [P] most are within `limit`."""
        pairs, pair_of, counts = np.unique(
            self._shot_of[self._matches.views], axis=0, return_inverse=True, return_counts=True
        )
        return pairs, counts, 2 * np.bincount(pair_of.ravel(), self._matches.errors(self._poses) < limit) >= counts

    def _displaced(self, limit: float) -> list[int]:
        """Return the shots of groups that fit together but not with the rest, as when tracking restarted."""
        pairs, counts, fits = self._pairs(limit)
        return detached_groups(pairs, counts, self._pairs(limit / 3)[2], ~fits & (counts >= _MIN_MATCHES))

    def _contradicted(self, limit: float) -> list[int]:
        """Return the shots whose best pairs contradict them. The worst goes first, which clears its partners."""
        pairs, counts, fits = self._pairs(limit)
        found: list[int] = []
        while True:
            left = ~np.isin(pairs, found).any(1)
            against, best_for, best_against, total = np.zeros((4, len(self._names)))
            for side in pairs.T:
                np.add.at(against, side, left & ~fits & (counts >= _MIN_MATCHES))
                np.add.at(total, side, counts * left * np.where(fits, -1, 1))
                np.maximum.at(best_for, side, counts * (left & fits))
                np.maximum.at(best_against, side, counts * (left & ~fits))
            failing = (against >= _MIN_PAIRS) & ((2 * best_for < best_against) | (total > 2 * best_for))
            if not failing.any():
                return found
            found.append(int(np.argmax(np.where(failing, total, -np.inf))))

    def _nearest(self, view: int) -> list[int]:
        distances = np.linalg.norm(self._poses[:, :3, 3] - self._poses[view, :3, 3], axis=1)
        usable = (self._poses[:, :3, 2] @ self._poses[view, :3, 2] > 0.5) & (self._shot_of != self._shot_of[view])
        return [int(other) for other in np.argsort(distances) if usable[other]][:_NEIGHBOURS]

    def _stats(self, limit: float) -> dict[str, CameraStats]:
        views, errors = self._matches.views.ravel(), np.repeat(self._matches.errors(self._poses), 2)
        pixels = errors * np.array([max(view.camera.width, view.camera.height) for view in self._views])[views]
        order = np.argsort(self._shot_of[views], kind="stable")
        shots, starts = np.unique(self._shot_of[views][order], return_index=True)
        return {
            str(name): CameraStats(len(own), float(np.median(pixels[own])), float(np.mean(errors[own] < limit)))
            for name, own in zip(self._names[shots], np.split(order, starts[1:]), strict=True)
        }

    def _points_fit(self, inliers: np.ndarray) -> bool:
        """Tell whether the source's points lie where the `inliers` intersect, and not in another frame."""
        matches, given = self._matches[np.flatnonzero(inliers)].sample(5000), self._capture.points
        if min(len(matches), len(given)) < _MIN_POINTS:
            return True
        origins, tracks = self._poses[matches.views, :3, 3], np.repeat(np.arange(len(matches)), 2)
        focals = matches.focals.ravel() * _NOISE / self._noise
        found, valid = intersect(origins.reshape(-1, 3), matches.rays(self._poses).reshape(-1, 3), focals, tracks)
        found, origins = found[valid[::2]], origins[valid[::2], 0]
        if len(found) < _MIN_POINTS:
            return True
        given, radii = given[:: len(given) // 100_000 + 1], _POINT_TOLERANCE * np.linalg.norm(found - origins, axis=1)
        # Either cloud may be the sparser, or cover only a part of the other.
        covered = KDTree(given).query(found)[0] < radii
        distances, nearest = KDTree(found).query(given)
        return bool(max(covered.mean(), np.mean(distances < radii[nearest])) > _MIN_NEAR_RATIO)
