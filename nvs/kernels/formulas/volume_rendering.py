"""These formulas give a field's alphas, its colour and depth losses, and their gradients."""

from nvs.kernels.formulas.operations import LN_2, LOG2_E, Lanes, exp2, log2, minimum, sqrt, where
from nvs.kernels.formulas.vectors import clamp

MAX_LOG_DENSITY = 13.0  # opaque within a hundredth of the finest cell
MAX_OPTICAL_DEPTH = 10.0  # of one sample
FAINT_ALPHA = 1e-4  # This is added to a ray's alpha before its composited features are divided by that.
_DEPTH_TOLERANCE = 0.05  # of a sparse point's distance
_DEPTH_OUTLIER_SHARE = 0.05  # bounds what a wrong point can cost


def truncated_exp_alpha(log_density: Lanes, length: Lanes) -> Lanes:
    """Return a sample's alpha, and its derivative by `log_density` as if nothing were clamped."""
    density = exp2(clamp(log_density, -2.0 * MAX_LOG_DENSITY, MAX_LOG_DENSITY) * LOG2_E)
    optical_depth = minimum(density * length, MAX_OPTICAL_DEPTH)
    transmittance = exp2(optical_depth * -LOG2_E)
    # Where a sample is thin, the difference from 1 would be mostly the exponential's error.
    series = optical_depth * (1.0 - optical_depth * (0.5 - optical_depth * (1 / 6)))
    return where(optical_depth < 0.06, series, 1.0 - transmittance), optical_depth * transmittance


def charbonnier(squared: Lanes, eps: Lanes) -> Lanes:
    """Return the Charbonnier loss, scaled to equal the `squared` error well below `eps`, and its derivative by that."""
    root = sqrt(squared + eps * eps)
    return squared * (2.0 * eps) / (root + eps), eps / root


def channel_loss(
    logit: Lanes, alpha: Lanes, gain: Lanes, background: Lanes, target: Lanes, mask: Lanes, eps: Lanes
) -> Lanes:
    """Shade one channel of a ray as its photo would show it, over a `background`, and compare it with the `target`.

    Returns the loss, the squared error, and the loss's gradients by the logit, by alpha and by the gain's logarithm.
    """
    color = 1.0 / (1.0 + exp2(clamp(logit, -80.0, 80.0) * -LOG2_E))
    exposed = color * gain * alpha + logit * 0.0  # The clamps must not hide a NaN.
    error = (minimum(exposed, 1.0) + exposed * 0.0 + (1.0 - alpha) * background - target) * mask
    loss, slope = charbonnier(error * error, eps)
    grad = 2.0 * error * slope
    return loss, error * error, grad * exposed * (1.0 - color), grad * (color * gain - background), grad * exposed


def depth_closeness(distance: Lanes, length: Lanes, target: Lanes) -> Lanes:
    """Return how well a sample agrees with the `target` distance of a sparse point, from 0 to 1."""
    error = (distance - target) / (_DEPTH_TOLERANCE * target + length)
    return exp2(minimum(error * error, 20.0) * -LOG2_E)


def robust_depth_loss(likelihood: Lanes) -> Lanes:
    """Return the negative logarithm of a ray's summed weights times closeness, bounded, and its derivative."""
    robust = likelihood + _DEPTH_OUTLIER_SHARE
    return log2(robust / (1.0 + _DEPTH_OUTLIER_SHARE)) * -LN_2, -1.0 / robust


def importance(d_log_density: Lanes, feature_norm: Lanes) -> Lanes:
    """Return the norm of the gradient by a sample's outputs, which its chance of being picked is proportional to."""
    return sqrt(d_log_density * d_log_density + feature_norm * feature_norm)
