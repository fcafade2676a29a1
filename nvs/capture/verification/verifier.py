"""Holding a posed source's cameras and points against its pictures.

The pictures are matched without the cameras' help, and each match is measured against the epipolar geometry that the
cameras give. Errors are in long sides of the picture, so 0.01 is about half a degree through an ordinary lens.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from nvs import progress
from nvs.capture.features import Features
from nvs.capture.report import CameraFigures
from nvs.capture.shots import Capture, Shot
from nvs.capture.triangulation import intersect
from nvs.capture.verification.calibration import LensCorrection, fit_lens
from nvs.capture.verification.conventions import Correction, find_correction
from nvs.capture.verification.correspondences import correspond, likely_pairs
from nvs.errors import NvsError
from nvs.geometry.view_graph import detached_groups
from nvs.project.views import View

_NOISE = 0.25  # pixels of the picture that was searched: the median error of right cameras
_LOOSE = 0.002  # worth refining in training
_MISPLACED, _TIMES_THE_USUAL = 0.012, 6  # one camera must exceed both
_HOPELESS, _FEWEST_FITTING = 0.035, 0.2  # past what training refines, unless that share of the matches does fit
_FEWEST_PAIRS, _FEWEST_MATCHES = 2, 20
_NEIGHBOURS = 6
_FEWEST_POINTS, _POINT_SLACK, _FEWEST_NEAR = 100, 0.03, 0.15  # a count; a share of the depth; a share of the points
_REMEDY = "Export the cameras again, or give the folder of pictures instead, to have them estimated."


@dataclass(frozen=True, eq=False)
class Verdict:
    figures: dict[str, CameraFigures]  # by shot name
    misplaced: list[str]
    points_fit: bool


class Verifier:
    """`views`, and their `features`, were made from `shots`, which names a panorama once for each of its views."""

    def __init__(
        self, capture: Capture, shots: Sequence[Shot], views: Sequence[View], features: Sequence[Features]
    ) -> None:
        self._capture, self._shots, self._views, self._features = capture, shots, views, features
        self._names, self._owners = np.unique([shot.name for shot in shots], return_inverse=True)
        self._poses = np.stack([view.camera.pose for view in views])
        self._tried = likely_pairs(features, self._owners)
        self._matches = correspond(features, self._tried)
        self._noise = _NOISE / float(np.median([max(each.camera.width, each.camera.height) for each in features]))

    def correction(self) -> Correction | LensCorrection | None:
        """The dataset's own test and validation views have no say in it."""
        training = np.array([view.split in (None, "train") for view in self._views])
        matches = self._matches[training[self._matches.views].all(1)]
        if len(np.unique(matches.views, axis=0)) < _FEWEST_PAIRS:
            return None
        poses = np.stack([shot.pose for shot in self._shots if shot.pose is not None])
        faces, zooms = np.linalg.solve(poses, self._poses), not any(shot.is_panorama for shot in self._shots)
        found = find_correction(matches, poses, faces, self._noise, opencv=self._capture.kind == "colmap", zooms=zooms)
        if found and np.median(matches.zoomed(found.zoom).errors(found.poses(poses) @ faces)) < _MISPLACED:
            return found
        lens, *others = {shot.lens for shot in self._shots}
        if lens is None or lens.is_panorama or others:
            return None
        return fit_lens(lens, matches, poses, faces, self._noise)

    def verdict(self) -> Verdict:
        """Raises NvsError if the cameras as a whole contradict the pictures."""
        if not len(self._matches):
            return Verdict({}, [], points_fit=True)
        errors = self._matches.errors(self._poses)
        usual, tight = float(np.median(errors)), max(_LOOSE, 3 * self._noise)
        # In a scene that moves, right cameras contradict the matches too.
        is_still = len({view.time for view in self._views}) == 1
        is_matched = len(np.unique(self._matches.views)) > max(2, len(self._views) / 3)
        if is_still and is_matched and usual > _HOPELESS and np.mean(errors < 2 * tight) < _FEWEST_FITTING:
            raise NvsError(
                f"The source's cameras do not belong to its pictures: matched features lie {usual:.0%} of the picture "
                "from where they allow, and no other axes, inverse or lens explains that. They may be listed "
                f"in another order, or come from other pictures. {_REMEDY}"
            )
        limit = max(_MISPLACED, _TIMES_THE_USUAL * min(usual, 3 * float(np.quantile(errors, 0.25))))
        misplaced = self._misplaced(limit) if is_still else []
        if 2 * len(misplaced) > len(self._names):
            raise NvsError(f"Most of the source's cameras contradict its pictures. {_REMEDY}")
        if is_still and usual > tight:
            progress.note(
                f"The cameras fit the pictures only to {usual:.1%} of their size, which would blur the model. "
                "Train with --refine-poses, or give the folder of pictures instead, to have the cameras estimated."
            )
        return Verdict(self._figures(limit), misplaced, usual > tight or self._points_fit(errors < tight))

    def _misplaced(self, limit: float) -> list[str]:
        """A look-alike contradicts a right camera too, so a suspect is also matched with the cameras nearest to it."""
        suspects = np.flatnonzero(np.isin(self._owners, self._contradicted(limit) + self._displaced(limit)))
        pairs = {(min(view, other), max(view, other)) for view in suspects.tolist() for other in self._nearest(view)}
        if untried := sorted(pairs - set(self._tried)):
            self._matches += correspond(self._features, untried)
        return self._names[self._displaced(limit) or self._contradicted(limit)].tolist()

    def _pairs(self, limit: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The pairs of shots [P, 2] that match, their matches [P], and whether [P] most are within `limit`."""
        pairs, pair_of, counts = np.unique(
            self._owners[self._matches.views], axis=0, return_inverse=True, return_counts=True
        )
        return pairs, counts, 2 * np.bincount(pair_of.ravel(), self._matches.errors(self._poses) < limit) >= counts

    def _displaced(self, limit: float) -> list[int]:
        """The shots of groups that fit together but not with the rest, as when tracking was lost and begun again."""
        pairs, counts, fits = self._pairs(limit)
        return detached_groups(pairs, counts, self._pairs(limit / 3)[2], ~fits & (counts >= _FEWEST_MATCHES))

    def _contradicted(self, limit: float) -> list[int]:
        """The shots whose best pairs contradict them. The worst is taken first, which clears its partners."""
        pairs, counts, fits = self._pairs(limit)
        found: list[int] = []
        while True:
            left = ~np.isin(pairs, found).any(1)
            against, best_for, best_against, total = np.zeros((4, len(self._names)))
            for side in pairs.T:
                np.add.at(against, side, left & ~fits & (counts >= _FEWEST_MATCHES))
                np.add.at(total, side, counts * left * np.where(fits, -1, 1))
                np.maximum.at(best_for, side, counts * (left & fits))
                np.maximum.at(best_against, side, counts * (left & ~fits))
            failing = (against >= _FEWEST_PAIRS) & ((2 * best_for < best_against) | (total > 2 * best_for))
            if not failing.any():
                return found
            found.append(int(np.argmax(np.where(failing, total, -np.inf))))

    def _nearest(self, view: int) -> list[int]:
        distances = np.linalg.norm(self._poses[:, :3, 3] - self._poses[view, :3, 3], axis=1)
        usable = (self._poses[:, :3, 2] @ self._poses[view, :3, 2] > 0.5) & (self._owners != self._owners[view])
        return [int(other) for other in np.argsort(distances) if usable[other]][:_NEIGHBOURS]

    def _figures(self, limit: float) -> dict[str, CameraFigures]:
        views, errors = self._matches.views.ravel(), np.repeat(self._matches.errors(self._poses), 2)
        pixels = errors * np.array([max(view.camera.width, view.camera.height) for view in self._views])[views]
        order = np.argsort(self._owners[views], kind="stable")
        owners, starts = np.unique(self._owners[views][order], return_index=True)
        return {
            str(name): CameraFigures(len(own), float(np.median(pixels[own])), float(np.mean(errors[own] < limit)))
            for name, own in zip(self._names[owners], np.split(order, starts[1:]), strict=True)
        }

    def _points_fit(self, fitting: np.ndarray) -> bool:
        """Whether the source's points lie where the `fitting` matches meet, rather than in another frame."""
        matches, given = self._matches[np.flatnonzero(fitting)].sample(5000), self._capture.points
        if min(len(matches), len(given)) < _FEWEST_POINTS:
            return True
        origins, tracks = self._poses[matches.views, :3, 3], np.repeat(np.arange(len(matches)), 2)
        focals = matches.focals.ravel() * _NOISE / self._noise
        found, certain = intersect(origins.reshape(-1, 3), matches.rays(self._poses).reshape(-1, 3), focals, tracks)
        found, origins = found[certain[::2]], origins[certain[::2], 0]
        if len(found) < _FEWEST_POINTS:
            return True
        given, slack = given[:: len(given) // 100_000 + 1], _POINT_SLACK * np.linalg.norm(found - origins, axis=1)
        # Either cloud may be the sparser, or cover only a part of the other.
        covered = KDTree(given).query(found)[0] < slack
        distances, nearest = KDTree(found).query(given)
        return bool(max(covered.mean(), np.mean(distances < slack[nearest])) > _FEWEST_NEAR)
