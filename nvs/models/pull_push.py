"""This module fills the gaps in an image from their surroundings."""

import cv2
import numpy as np


def pull_push(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Fill the pixels of `values` [H, W] that are not `known`, and hold 0, by pull-push (Gortler et al. 1996)."""
    values, weights = values.astype(np.float32), known.astype(np.float32)
    if known.all() or not known.any():
        return values
    half = tuple(-(-side // 2) for side in values.shape[::-1])
    sums, counts = (cv2.resize(each, half, interpolation=cv2.INTER_AREA) for each in (values, weights))
    coarse = pull_push(sums / counts.clip(1e-9), counts > 0)
    return np.where(known, values, cv2.resize(coarse, values.shape[::-1], interpolation=cv2.INTER_LINEAR))
