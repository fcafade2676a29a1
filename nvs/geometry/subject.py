"""What a capture is of: the point that its cameras turn towards, if there is one."""

from dataclasses import dataclass

import numpy as np

_AIMED = np.radians(22)  # a camera that points this near to the subject is looking at it
_LEAST_SHARE = 0.5
_LEAST_SPREAD = np.radians(9)  # the RMS angle between viewing directions and their mean; less is forward-facing


@dataclass(frozen=True)
class Subject:
    point: np.ndarray  # [3]
    watchers: np.ndarray  # bool [N]: the cameras that look at it


def find_subject(poses: np.ndarray) -> Subject | None:
    """Where most optical axes of poses [N, 4, 4] meet, in front of their cameras. None if they do not."""
    centre = poses[:, :3, 3].mean(0)
    positions, forwards = poses[:, :3, 3] - centre, -poses[:, :3, 2]
    across = np.eye(3) - forwards[:, :, None] * forwards[:, None, :]  # projects onto the plane across each axis
    weights = np.ones(len(poses))
    for _ in range(10):
        weighted = across * weights[:, None, None]
        point = np.linalg.lstsq(weighted.sum(0), np.einsum("nij,nj->i", weighted, positions))[0]
        offsets = point - positions
        misses = np.arctan2(np.linalg.norm(np.cross(forwards, offsets), axis=1), (forwards * offsets).sum(1))
        weights = 1 / (1 + (2 * misses / _AIMED) ** 2)
    # Cameras on a tripod meet at the tripod, where the angle to the point is all rounding.
    watchers = (misses < _AIMED) & (np.linalg.norm(offsets, axis=1) > 1e-9 * np.abs(poses[:, :3, 3]).max())
    if watchers.mean() < _LEAST_SHARE or np.sqrt(forwards[watchers].var(0).sum()) < _LEAST_SPREAD:
        return None
    return Subject(point + centre, watchers)
