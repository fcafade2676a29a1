"""Which photos to compare with one, to tell depth."""

from collections.abc import Sequence

import numpy as np

from nvs.geometry.camera import Camera

_BEST_PARALLAX = np.radians(10)


class Partners:
    def __init__(self, cameras: Sequence[Camera], depths: np.ndarray) -> None:
        """`depths` [cameras] say about how far the scene is from each."""
        self._positions = np.array([camera.position for camera in cameras])
        self._forwards = np.array([camera.forward for camera in cameras])
        self._depths = depths

    def of(self, view: int, count: int) -> np.ndarray:
        """Up to `count` others, best first: they look at the same place from far enough aside, and no further."""
        sights = self._positions[view] + self._depths[view] * self._forwards[view] - self._positions
        ranges = np.linalg.norm(sights, axis=1).clip(1e-12)
        parallax, aside = (
            np.arccos(((sights * way).sum(1) / ranges).clip(-1, 1)) for way in (self._forwards[view], self._forwards)
        )
        flaws = np.abs(np.log(parallax.clip(1e-6) / _BEST_PARALLAX)) + np.abs(np.log(ranges / self._depths[view]))
        order = np.argsort(flaws + 2 * aside, kind="stable")
        return order[order != view][:count]
