"""These formulas turn a channel of the scene's colour into a photo's: exposure, vignetting, response and tone curve.

The response is Reinhard's curve, x / (1 + shoulder x). Undoing it, multiplying by a factor and applying it again gives
factor s / (1 + shoulder (factor - 1) s), which leaves the scene's colour s as it is at the mean exposure. A photo's own
tone curve adds a `curvature` to that denominator, and a `black` level to the result.
"""

from nvs.kernels.formulas.operations import Lanes, addcmul, exp_of_sum, maximum, minimum

_MIN_DENOMINATOR = 0.2  # Only colours far beyond white come near it.


def gain(log_gain: Lanes, k1: Lanes, k2: Lanes, squared_radius: Lanes) -> Lanes:
    """`k1` and `k2` are the coefficients of the vignetting's radial polynomial."""
    return exp_of_sum(log_gain, addcmul(k1, k2, squared_radius) * squared_radius)


def _compression(scene: Lanes, factor: Lanes, curve: Lanes) -> Lanes:
    return 1.0 / maximum(1.0 + (curve[0] * (factor - 1.0) + curve[1]) * scene, _MIN_DENOMINATOR)


def respond(color: Lanes, behind: Lanes, alpha: Lanes, factor: Lanes, curve: Lanes) -> Lanes:
    """`behind` is the background's part of `color`, which is kept. `curve` is (shoulder, curvature, black)."""
    scene = color - behind
    return minimum(behind + scene * factor * _compression(scene, factor, curve) + curve[2] * alpha, 1.0)


def respond_backward(color: Lanes, behind: Lanes, factor: Lanes, curve: Lanes, grad: Lanes) -> Lanes:
    """Return the gradients by `color`, `behind`, the factor's logarithm, the shoulder and the curvature.

    They pass straight through the clipping, so what is too bright can still come down.
    """
    scene = color - behind
    compression = _compression(scene, factor, curve)
    d_color = grad * factor * compression * compression
    d_curvature = 0.0 - d_color * scene * scene
    d_log_factor = (grad * scene * compression + d_curvature * curve[0]) * factor
    return d_color, grad - d_color, d_log_factor, d_curvature * (factor - 1.0), d_curvature


def undo_response(photo: Lanes, factor: Lanes, curve: Lanes) -> Lanes:
    """Return the colour of an opaque scene for which `respond` gives `photo`."""
    level = maximum(photo - curve[2], 0.0)
    return level / (factor * maximum(1.0 - (curve[0] * (factor - 1.0) + curve[1]) * level / factor, _MIN_DENOMINATOR))
