"""This module computes PSNR and SSIM (Wang et al. 2004) under a mask.

Images are float64 [H, W, 3] in [0, 1]. `mask` is bool [H, W], and is true for at least one pixel.
"""

import cv2
import numpy as np

_SIGMA, _RADIUS = 1.5, 5  # of SSIM's Gaussian window
_C1, _C2 = 0.01**2, 0.03**2
_BAND = 64  # rows at a time, so that the temporary arrays stay in the cache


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
        total += values[scored[top : top + _BAND]].sum(dtype=np.float64)
    return float(total / np.count_nonzero(scored))


def _ssim_map(a: np.ndarray, b: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return each pixel's SSIM [H, W], averaged over the channels."""

    def blur(values: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(values, (2 * _RADIUS + 1,) * 2, _SIGMA, borderType=cv2.BORDER_CONSTANT)

    weight = mask.astype(np.float32)
    normalizer, total = 1 / np.maximum(blur(weight), 1e-10), np.zeros_like(weight)
    # SSIM is written in sums and differences, as 1 minus small ratios, which float32 holds without cancelling.
    sums, differences = (cv2.split(values.astype(np.float32)) for values in (a + b, a - b))
    for s, d in zip(sums, differences, strict=True):
        center = np.float32(cv2.mean(s)[0])
        s, d = (s - center) * weight, d * weight
        mean_s, mean_d, mean_ss, mean_dd = (blur(term) * normalizer for term in (s, d, s * s, d * d))
        squared_mean_d = mean_d * mean_d
        variance_s, variance_d = mean_ss - mean_s * mean_s, mean_dd - squared_mean_d
        luminance = 1 - 2 * squared_mean_d / ((mean_s + center) ** 2 + squared_mean_d + 2 * _C1)
        total += luminance * (1 - 2 * variance_d / (variance_s + variance_d + 2 * _C2))
    return total / 3
