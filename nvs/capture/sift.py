"""SIFT features (Lowe 2004) are detected by OpenCV, and matched as RootSIFT (Arandjelovic and Zisserman 2012)."""

import cv2
import numpy as np

_RATIO = 0.75  # for Lowe's ratio test


def detect_sift(
    gray: np.ndarray,
    mask: np.ndarray,
    max_features: int,
    contrast: float = 0.04,
    *,
    sort: bool = True,
    by_scale: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Return pixels [K, 2] and uint8 descriptors [K, 128] inside the uint8 `mask`. OpenCV doubles the image first.

    The strongest are kept, and come first if sorted. With `by_scale` the largest do, which survive a change of view
    better than the strong features of a fine pattern.
    """
    # Without the precise upscale, every feature lies a quarter of a pixel off.
    sift = cv2.SIFT.create(0 if by_scale else max_features, contrastThreshold=contrast, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(gray, mask)
    if not keypoints:
        return np.empty((0, 2)), np.empty((0, 128), np.uint8)
    ranked = np.argsort([-(each.size if by_scale else each.response) for each in keypoints], kind="stable")
    order = ranked[:max_features] if by_scale else ranked if sort else slice(None)
    return np.array([each.pt for each in keypoints])[order] + 0.5, descriptors[order].astype(np.uint8)


def match_descriptors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the indices [M, 2] of the matches between SIFT descriptors [A, 128] and [B, 128]."""
    if not (len(first) and len(second)):
        return np.empty((0, 2), int)
    return np.column_stack(mutual_matches(root_sift(first) @ root_sift(second).T))


def root_sift(descriptors: np.ndarray) -> np.ndarray:
    """Return unit vectors [K, 128] whose dot product is the Hellinger kernel of the SIFT histograms."""
    histograms = descriptors.astype(np.float32)
    return np.sqrt(histograms / np.maximum(histograms.sum(1, keepdims=True), 1))


def mutual_matches(similarity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the mutual nearest neighbours that pass the ratio test.

    `similarity` [A, B] holds dot products of unit vectors, and is overwritten.
    """
    rows, columns = np.arange(len(similarity)), similarity.argmax(1)
    best = similarity[rows, columns]
    mutual = best == similarity.max(0)[columns]
    similarity[rows, columns] = -1
    distinct = mutual & (np.maximum(1 - best, 1e-5) < _RATIO**2 * (1 - similarity.max(1)))
    return rows[distinct], columns[distinct]


def fundamental_inliers(
    pixels: np.ndarray, other_pixels: np.ndarray, tolerance: float, min_inliers: int, iterations: int = 1000
) -> np.ndarray:
    """Tell which [M] matches fit one fundamental matrix, by RANSAC. None do, unless half and `min_inliers` do."""
    if len(pixels) >= min_inliers:
        matrix, inliers = cv2.findFundamentalMat(pixels, other_pixels, cv2.FM_RANSAC, tolerance, 0.99, iterations)
        if matrix is not None and inliers.sum() >= max(min_inliers, len(pixels) / 2):
            return inliers.ravel() > 0
    return np.zeros(len(pixels), bool)
