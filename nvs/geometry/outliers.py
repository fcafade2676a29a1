"""These tests find cameras whose positions contradict their GPS fixes or their neighbours in time."""

import numpy as np

_GPS_FACTOR, _GPS_FLOOR = 5.0, 5.0  # times the median error, and metres
_JUMP_FACTOR = 6.0


def gps_outliers(errors: np.ndarray) -> np.ndarray:
    """Tell which [N] of the cameras' GPS residuals, `errors` [N] in metres, stand out from the rest."""
    return errors > max(_GPS_FACTOR * float(np.median(errors)), _GPS_FLOOR)


def trajectory_outliers(positions: np.ndarray) -> np.ndarray:
    """Tell which [N] of a sequence of `positions` [N, 3] lie far from two neighbours that are near each other."""
    if len(positions) < 5:
        return np.zeros(len(positions), bool)
    steps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    # An end has one neighbour, so the step after that stands in for the distance between two.
    detours = np.concatenate([steps[:1], np.minimum(steps[:-1], steps[1:]), steps[-1:]])
    bypasses = np.concatenate([steps[1:2], np.linalg.norm(positions[2:] - positions[:-2], axis=1), steps[-2:-1]])
    return detours > _JUMP_FACTOR * np.maximum(bypasses, np.quantile(steps, 0.75, method="lower"))
