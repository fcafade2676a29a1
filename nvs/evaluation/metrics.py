"""This module computes PSNR and SSIM (Wang et al. 2004) under a mask.

Images are float64 [H, W, 3] in [0, 1]. `mask` is bool [H, W], and is true for at least one pixel.
"""

import cv2
import numpy as np

_SIGMA, _RADIUS = 1.5, 5  # of SSIM's Gaussian window
_C1, _C2 = 0.01**2, 0.03**2
_BAND = 48  # rows at a time, so that the temporary arrays stay in the cache


def on_white(image: np.ndarray) -> np.ndarray:
    """Convert uint8 RGB to [0, 1], or composite RGBA with straight alpha over white."""
    values = image / 255
    return values if image.shape[2] == 3 else values[..., :3] * values[..., 3:] + 1 - values[..., 3:]


def psnr(a: np.ndarray, b: np.ndarray, mask: np.ndarray) -> float:
    """Return decibels, and 100 for equal images."""
    squared_error = cv2.norm(a, b, cv2.NORM_L2SQR, mask.view(np.uint8)) / (3 * np.count_nonzero(mask))
    return float(-10 * np.log10(max(squared_error, 1e-10)))


def ssim(a: np.ndarray, b: np.ndarray, mask: np.ndarray) -> float:
    """Return the mean over the channels, and over the pixels whose window lies inside the image.

    Masked pixels are left out of every window. Blanking them in both images would count as agreement.
    """
    scored = np.zeros_like(mask)
    scored[_RADIUS:-_RADIUS, _RADIUS:-_RADIUS] = True
    scored = scored & mask if (scored & mask).any() else mask
    total = 0.0
    for top in range(0, len(mask), _BAND):
        rows = slice(max(top - _RADIUS, 0), top + _BAND + _RADIUS)
        values = _ssim_map(a[rows], b[rows], mask[rows])[top - rows.start :][:_BAND]
        total += values[scored[top : top + _BAND]].sum()
    return float(total / np.count_nonzero(scored))


def _ssim_map(a: np.ndarray, b: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return each pixel's SSIM [H, W], averaged over the channels."""

    def blur(values: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(values, (2 * _RADIUS + 1,) * 2, _SIGMA, borderType=cv2.BORDER_CONSTANT)

    weight = mask.astype(np.float64)
    normalizer, total = 1 / np.maximum(blur(weight), 1e-30), np.zeros_like(weight)
    for x, y in zip(cv2.split(a), cv2.split(b), strict=True):
        x, y = x * weight, y * weight
        mean_x, mean_y, squares, product = (blur(term) * normalizer for term in (x, y, x * x + y * y, x * y))
        mean_squares, mean_product = mean_x * mean_x + mean_y * mean_y, mean_x * mean_y
        numerator = (2 * mean_product + _C1) * (2 * (product - mean_product) + _C2)
        total += numerator / ((mean_squares + _C1) * (squares - mean_squares + _C2))
    return total / 3
