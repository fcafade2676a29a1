"""These formulas give SSIM (Wang et al. 2004) and the loss's gradient at a pixel of a rendering x and a photo y."""

import math

from nvs.kernels.formulas.operations import Lanes, where

WINDOW = 11  # SSIM's Gaussian window, in pixels
_GAUSSIAN = [math.exp(-((tap - WINDOW // 2) ** 2) / (2 * 1.5**2)) for tap in range(WINDOW)]
WINDOW_WEIGHTS = tuple(weight / sum(_GAUSSIAN) for weight in _GAUSSIAN)
_C1 = 0.01**2
_C2 = 0.03**2


def ssim(mean_x: Lanes, mean_y: Lanes, mean_squares: Lanes, mean_product: Lanes) -> Lanes:
    """Return SSIM from the window's means of x, y, x**2 + y**2 and x y, and its derivatives by all but mean_y."""
    product = mean_x * mean_y
    squares = mean_x * mean_x + mean_y * mean_y
    luminance = product * 2.0 + _C1
    structure = (mean_product - product) * 2.0 + _C2
    luminance_norm = squares + _C1
    structure_norm = mean_squares - squares + _C2
    inverse = 1.0 / (luminance_norm * structure_norm)
    value = luminance * structure * inverse
    by_mean = (mean_y * (structure - luminance) - mean_x * value * (structure_norm - luminance_norm)) * inverse * 2.0
    return value, (by_mean, -value * luminance_norm * inverse, luminance * inverse * 2.0)


def loss_grad(x: Lanes, y: Lanes, blurred: Lanes, ssim_weight: Lanes) -> Lanes:
    """Return the summed loss's derivative by x. `blurred` is the window's mean of the derivatives that `ssim` gives."""
    sign = where(x > y, 1.0, where(x < y, -1.0, 0.0))
    return sign * (1.0 - ssim_weight) - (blurred[0] + blurred[1] * x * 2.0 + blurred[2] * y) * ssim_weight
