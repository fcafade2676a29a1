"""These formulas apply exposure and vignetting to a pixel's channel. `behind` is the background's part of `color`."""

from nvs.kernels.formulas.operations import Lanes, addcmul, exp_of_sum, minimum


def gain(log_gain: Lanes, k1: Lanes, k2: Lanes, squared_radius: Lanes) -> Lanes:
    """`k1` and `k2` are the coefficients of the vignetting's radial polynomial."""
    return exp_of_sum(log_gain, addcmul(k1, k2, squared_radius) * squared_radius)


def apply_gain(color: Lanes, behind: Lanes, factor: Lanes) -> Lanes:
    return minimum(behind + (color - behind) * factor, 1.0)


def apply_gain_backward(color: Lanes, behind: Lanes, factor: Lanes, grad: Lanes) -> Lanes:
    """Return the gradients by the colour, by `behind` and by the factor's logarithm, as if nothing were clipped."""
    return grad * factor, grad * (1.0 - factor), grad * factor * (color - behind)
