"""This module computes PSNR and SSIM (Wang et al. 2004) under a mask.

Images are float64 [H, W, 3] in [0, 1]. `mask` is bool [H, W], and is true for at least one pixel.
"""

import cv2
import numpy as np

_SIGMA, _RADIUS = 1.5, 5  # of SSIM's Gaussian window
_C1, _C2 = 0.01**2, 0.03**2


def on_white(image: np.ndarray) -> np.ndarray:
    """Convert uint8 RGB to [0, 1], or composite RGBA with straight alpha over white."""
    values = image / 255
    return values if image.shape[2] == 3 else values[..., :3] * values[..., 3:] + 1 - values[..., 3:]


def psnr(a: np.ndarray, b: np.ndarray, mask: np.ndarray) -> float:
    """Return decibels, and 100 for equal images."""
    return float(-10 * np.log10(max(np.mean((a - b)[mask] ** 2), 1e-10)))


def ssim(a: np.ndarray, b: np.ndarray, mask: np.ndarray) -> float:
    """Return the mean over the channels, and over the pixels whose window lies inside the image.

    Masked pixels are left out of every window. Blanking them in both images would count as agreement.
    """
    scored = np.zeros_like(mask)
    scored[_RADIUS:-_RADIUS, _RADIUS:-_RADIUS] = True
    scored = scored & mask if (scored & mask).any() else mask
    weight = mask.astype(np.float64)

    def blur(values: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(values, (2 * _RADIUS + 1,) * 2, _SIGMA, borderType=cv2.BORDER_CONSTANT)[scored]

    total = blur(weight)
    means = []
    for x, y in zip(a.transpose(2, 0, 1), b.transpose(2, 0, 1), strict=True):
        mean_x, mean_y, squares, product = (blur(term * weight) / total for term in (x, y, x * x + y * y, x * y))
        luminance = (2 * mean_x * mean_y + _C1) / (mean_x**2 + mean_y**2 + _C1)
        structure = (2 * (product - mean_x * mean_y) + _C2) / (squares - mean_x**2 - mean_y**2 + _C2)
        means.append(np.mean(luminance * structure))
    return float(np.mean(means))
