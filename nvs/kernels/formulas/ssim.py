"""The photometric loss at one pixel: x is the rendering, and y the photo."""

import math

from nvs.kernels.formulas.operations import Lanes, where

WINDOW = 11  # SSIM's Gaussian window, in pixels
_BELL = [math.exp(-((tap - WINDOW // 2) ** 2) / (2 * 1.5**2)) for tap in range(WINDOW)]
WINDOW_WEIGHTS = tuple(weight / sum(_BELL) for weight in _BELL)
_C1 = 0.01**2
_C2 = 0.03**2


def ssim(mean_x: Lanes, mean_y: Lanes, mean_squares: Lanes, mean_product: Lanes) -> Lanes:
    """SSIM from the window's means of x, y, x**2 + y**2 and x y, and its derivatives by all of them but mean_y."""
    product = mean_x * mean_y
    squares = mean_x * mean_x + mean_y * mean_y
    brightness = product * 2.0 + _C1
    structure = (mean_product - product) * 2.0 + _C2
    brightness_norm = squares + _C1
    structure_norm = mean_squares - squares + _C2
    inverse = 1.0 / (brightness_norm * structure_norm)
    value = brightness * structure * inverse
    by_mean = (mean_y * (structure - brightness) - mean_x * value * (structure_norm - brightness_norm)) * inverse * 2.0
    return value, (by_mean, -value * brightness_norm * inverse, brightness * inverse * 2.0)


def loss_slope(x: Lanes, y: Lanes, blurred: Lanes, ssim_weight: Lanes) -> Lanes:
    """The derivative by x of the summed loss. `blurred` is the window's mean of the derivatives that `ssim` gives."""
    sign = where(x > y, 1.0, where(x < y, -1.0, 0.0))
    return sign * (1.0 - ssim_weight) - (blurred[0] + blurred[1] * x * 2.0 + blurred[2] * y) * ssim_weight
