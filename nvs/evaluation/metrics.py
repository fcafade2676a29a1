"""PSNR and SSIM. Pictures are float64 [H, W, 3] in [0, 1]; `mask` is bool [H, W], true for at least one pixel."""

import cv2
import numpy as np

_SIGMA, _RADIUS = 1.5, 5  # the window of Wang et al. 2004
_C1, _C2 = 0.01**2, 0.03**2


def on_white(picture: np.ndarray) -> np.ndarray:
    """From uint8 RGB, or RGBA with straight alpha."""
    values = picture / 255
    return values if picture.shape[2] == 3 else values[..., :3] * values[..., 3:] + 1 - values[..., 3:]


def psnr(a: np.ndarray, b: np.ndarray, mask: np.ndarray) -> float:
    """In dB, and 100 for equal pictures."""
    return float(-10 * np.log10(max(np.mean((a - b)[mask] ** 2), 1e-10)))


def ssim(a: np.ndarray, b: np.ndarray, mask: np.ndarray) -> float:
    """The mean over channels and over pixels whose window lies inside the picture.

    Masked pixels are left out of every window. Blanking them in both pictures would count as agreement.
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
        brightness = (2 * mean_x * mean_y + _C1) / (mean_x**2 + mean_y**2 + _C1)
        structure = (2 * (product - mean_x * mean_y) + _C2) / (squares - mean_x**2 - mean_y**2 + _C2)
        means.append(np.mean(brightness * structure))
    return float(np.mean(means))
