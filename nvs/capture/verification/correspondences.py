"""Correspondences between views are found without their cameras, so that they can test those cameras."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nvs import progress
from nvs.capture.features import Features, match_unguided
from nvs.capture.pairs import choose_pairs
from nvs.geometry.epipolar import epipolar_errors, unit
from nvs.geometry.view_selection import evenly_spaced

_PARTNERS = 3  # retrieved for each view, besides its neighbours by name
_MAX_PER_PAIR, _MAX_TOTAL = 200, 4_000_000  # matches, at 64 bytes each
_BLOCK = 100_000  # matches that are measured at once


@dataclass(frozen=True, eq=False)
class Correspondences:
    """M matches. Lengths are in long sides of the image, so that views of all sizes are comparable."""

    views: np.ndarray  # int [M, 2]
    offsets: np.ndarray  # [M, 2, 2]: in each view, right and up from the principal point, in square pixels
    focals: np.ndarray  # [M, 2]

    def __len__(self) -> int:
        return len(self.views)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Correspondences":
        return Correspondences(self.views[chosen], self.offsets[chosen], self.focals[chosen])

    def __add__(self, other: "Correspondences") -> "Correspondences":
        parts = (self.views, other.views), (self.offsets, other.offsets), (self.focals, other.focals)
        return Correspondences(*map(np.concatenate, parts))

    def sample(self, limit: int) -> "Correspondences":
        return self[np.array(evenly_spaced(len(self), limit), int)]

    def zoomed(self, factor: float) -> "Correspondences":
        return replace(self, focals=self.focals * factor)

    def rays(self, poses: np.ndarray) -> np.ndarray:
        """Return unit directions in the world, [M, 2, 3], under the views' `poses` [N, 4, 4]."""
        local = unit(np.concatenate([self.offsets, -self.focals[..., None]], -1))
        return np.einsum("mkij,mkj->mki", poses[self.views, :3, :3], local)

    def errors(self, poses: np.ndarray) -> np.ndarray:
        """Return each match's epipolar error [M] under the views' `poses` [N, 4, 4]."""
        if len(self) > _BLOCK:
            return np.concatenate([self[start : start + _BLOCK].errors(poses) for start in range(0, len(self), _BLOCK)])
        rays, centres = self.rays(poses), poses[self.views, :3, 3]
        lengths = np.hypot(self.focals, np.linalg.norm(self.offsets, axis=-1)).mean(1)  # the length of a radian there
        return epipolar_errors(rays[:, 0], rays[:, 1], centres[:, 1] - centres[:, 0]) * lengths


def likely_pairs(features: Sequence[Features], shots: np.ndarray) -> list[tuple[int, int]]:
    """Pair views that are similar or consecutive, unless they come from the same one of the `shots` [N]."""
    pairs = choose_pairs(len(features), lambda index: features[index].strongest_descriptors, _PARTNERS)
    return [(first, second) for first, second in pairs if shots[first] != shots[second]]


def find_correspondences(features: Sequence[Features], pairs: Sequence[tuple[int, int]]) -> Correspondences:
    views, offsets, focals = [np.empty((0, 2), int)], [np.empty((0, 2, 2))], [np.empty((0, 2))]
    limit = min(_MAX_PER_PAIR, _MAX_TOTAL // max(len(pairs), 1))
    for pair in progress.track("Checking the cameras", pairs):
        both = [features[index] for index in pair]
        matches = match_unguided(*both)
        matches = matches[np.array(evenly_spaced(len(matches), limit), int)]
        cameras = [each.camera for each in both]
        lengths = np.array([each.fx / max(each.width, each.height) for each in cameras])
        normalized = [
            (each.pixels[own] - (camera.cx, camera.cy)) / (camera.fx, -camera.fy)
            for each, camera, own in zip(both, cameras, matches.T, strict=True)
        ]
        views.append(np.tile(pair, (len(matches), 1)))
        offsets.append(np.stack(normalized, 1) * lengths[:, None])
        focals.append(np.tile(lengths, (len(matches), 1)))
    return Correspondences(np.concatenate(views), np.concatenate(offsets), np.concatenate(focals))
