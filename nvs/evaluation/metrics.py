"""This module computes PSNR and SSIM (Wang et al. 2004) under a mask.

Images are float64 [H, W, 3] in [0, 1]. `mask` is bool [H, W], and is true for at least one pixel.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d

Array = TypeVar("Array", np.ndarray, Tensor)

_SIGMA, _RADIUS = 1.5, 5  # of SSIM's Gaussian window
_C1, _C2 = 0.01**2, 0.03**2
_BAND = 48  # rows at a time, so that the temporary arrays stay in the cache


def on_white(image: Array) -> Array:
    """Convert 8-bit RGB to [0, 1], or composite RGBA with straight alpha over white."""
    values = image / 255
    return values if image.shape[2] == 3 else values[..., :3] * values[..., 3:] + 1 - values[..., 3:]


def psnr(a: np.ndarray, b: np.ndarray, mask: np.ndarray) -> float:
    """Return decibels, and 100 for equal images."""
    return _decibels(cv2.norm(a, b, cv2.NORM_L2SQR, mask.view(np.uint8)) / (3 * np.count_nonzero(mask)))


def ssim(a: np.ndarray, b: np.ndarray, mask: np.ndarray) -> float:
    """Return the mean over the channels, and over the pixels whose window lies inside the image.

    Masked pixels are left out of every window. Blanking them in both images would count as agreement.
    """

    def blur(values: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(values, (2 * _RADIUS + 1,) * 2, _SIGMA, borderType=cv2.BORDER_CONSTANT)

    scored, total = _scored_by_ssim(mask), 0.0
    for top in range(0, len(mask), _BAND):
        rows = slice(max(top - _RADIUS, 0), top + _BAND + _RADIUS)
        values = _ssim_map(cv2.split(a[rows]), cv2.split(b[rows]), mask[rows].astype(np.float64), blur)
        total += values[top - rows.start :][:_BAND][scored[top : top + _BAND]].sum()
    return float(total / np.count_nonzero(scored))


def scores_on_device(a: Tensor, b: Tensor, mask: np.ndarray) -> tuple[float, float]:
    """Return `psnr` and `ssim` for images on a GPU. OpenCV is the faster on a CPU."""
    weight, scored = (torch.from_numpy(each).to(a.device).double() for each in (mask, _scored_by_ssim(mask)))
    window = a.new_tensor(cv2.getGaussianKernel(2 * _RADIUS + 1, _SIGMA))[None, None]  # [1, 1, taps, 1]

    def blur(values: Tensor) -> Tensor:
        return conv2d(conv2d(values[None], window, padding=(_RADIUS, 0)), window.mT, padding=(0, _RADIUS))[0]

    squared_error = ((a - b).square().mean(2) * weight).sum() / weight.sum()
    similarity = (_ssim_map(a.unbind(2), b.unbind(2), weight, blur) * scored).sum() / scored.sum()
    return _decibels(float(squared_error)), float(similarity)


def _decibels(squared_error: float) -> float:
    return float(-10 * np.log10(max(squared_error, 1e-10)))


def _scored_by_ssim(mask: np.ndarray) -> np.ndarray:
    inner = np.zeros_like(mask)
    inner[_RADIUS:-_RADIUS, _RADIUS:-_RADIUS] = True
    return inner & mask if (inner & mask).any() else mask


def _ssim_map(a: Iterable[Array], b: Iterable[Array], weight: Array, blur: Callable[[Array], Array]) -> Array:
    """Return each pixel's SSIM [H, W], averaged over the three channels. `weight` is the mask, as numbers."""
    normalizer, total = 1 / blur(weight).clip(min=1e-30), 0 * weight
    for x, y in zip(a, b, strict=True):
        x, y = x * weight, y * weight
        mean_x, mean_y, squares, product = (blur(term) * normalizer for term in (x, y, x * x + y * y, x * y))
        mean_squares, mean_product = mean_x * mean_x + mean_y * mean_y, mean_x * mean_y
        numerator = (2 * mean_product + _C1) * (2 * (product - mean_product) + _C2)
        total += numerator / ((mean_squares + _C1) * (squares - mean_squares + _C2))
    return total / 3
