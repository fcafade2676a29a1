"""Camera paths through given poses, and what all paths share. Z is up."""

import numpy as np

UP = np.array([0.0, 0.0, 1.0])


def look_at(position: np.ndarray, target: np.ndarray, up: np.ndarray = UP) -> np.ndarray:
    """The pose [4, 4] at `position` that faces `target`, with its picture's top as near to `up` as can be."""
    back = (position - target) / np.linalg.norm(position - target)
    right = np.cross(up, back)
    if np.linalg.norm(right) < 1e-9:
        right = np.cross(np.eye(3)[np.abs(back).argmin()], back)
    right /= np.linalg.norm(right)
    pose = np.eye(4)
    pose[:3] = np.column_stack([right, np.cross(back, right), back, position])
    return pose
