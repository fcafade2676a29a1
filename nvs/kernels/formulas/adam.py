"""These formulas take one step of Adam (Kingma and Ba 2015)."""

from nvs.kernels.formulas.operations import LOG2_E, Lanes, absolute, exp2, sqrt, where
from nvs.kernels.formulas.vectors import Vector, along_axes, clamp, from_axes, plus, rotated_axes

# With these decays the first step already has the right size, so there is no bias to correct, and no count of steps
# to keep for parameters that are updated at different times.
BETA1 = 0.9
BETA2 = 0.99
EPSILON = 1e-15
_STRETCH_POWER, _MAX_STRETCH = 0.7, 1.5  # The second is in octaves.
_FLOOR = 1e-32  # keeps idle moments from decaying into denormal numbers, which some CPUs handle very slowly


def adam_step(value: Lanes, exp_avg: Lanes, exp_avg_sq: Lanes, gradient: Lanes, lr: Lanes, betas: Lanes) -> Lanes:
    """Return the new value and its new first and second moments."""
    exp_avg = exp_avg * betas[0] + (gradient * (1.0 - betas[0]) + _FLOOR)
    exp_avg_sq = exp_avg_sq * betas[1] + (gradient * gradient * (1.0 - betas[1]) + _FLOOR)
    return value - lr * exp_avg / (sqrt(exp_avg_sq) + EPSILON), exp_avg, exp_avg_sq


def _stretch(log_scales: Vector, log_scale: Lanes, own_axes: Lanes) -> Lanes:
    excess = log_scale - (log_scales[0] + log_scales[1] + log_scales[2]) * (1.0 / 3.0)
    return exp2(clamp(excess * (_STRETCH_POWER * LOG2_E), -_MAX_STRETCH, _MAX_STRETCH) * own_axes)


def position_step(splat: Lanes, first: Vector, second: Vector, gradient: Vector, lr: Lanes, options: Lanes) -> Lanes:
    """Return a splat's new position and its new moments. The `options` are those of `splat_layout.AdamOptions`.

    The loss is most curved across a splat's thin side, so Adam's diagonal preconditioner suits the splat's own axes.
    Steps are also longer along its long sides, so that it slides over a surface and does not jitter out of it.
    """
    w, i, j, k = splat[2]
    logs, own, zero = splat[1], options[2], lr * 0.0
    axes = rotated_axes((w * own + (1.0 - own), i * own, j * own, k * own))
    local = along_axes(axes, gradient)
    x = adam_step(zero, first[0], second[0], local[0], lr * _stretch(logs, logs[0], own), options)
    y = adam_step(zero, first[1], second[1], local[1], lr * _stretch(logs, logs[1], own), options)
    z = adam_step(zero, first[2], second[2], local[2], lr * _stretch(logs, logs[2], own), options)
    return plus(splat[0], from_axes(axes, (x[0], y[0], z[0]))), (x[1], y[1], z[1]), (x[2], y[2], z[2])


def sh_step_size(d_color: Lanes, dc_exp_avg_sq: Lanes, lr: Lanes) -> Lanes:
    """Return what a channel's higher SH coefficients fall by, for each unit of their basis functions.

    This spares them moments of their own, which would be most of the optimizer's memory and time. The SH basis is
    orthonormal, so over all directions every term's gradient has the same mean square, and the new second moment of the
    constant term serves them all. It is RMSProp with a shared second moment.
    The factor of 2 lets about the same learning rate suit this and plain Adam.
    """
    return 2.0 * lr * d_color / (sqrt(dc_exp_avg_sq) + EPSILON)


def sparse_step(value: Lanes, exp_avg: Lanes, exp_avg_sq: Lanes, gradient: Lanes, lr: Lanes, decay: Lanes) -> Lanes:
    """Take a step with weight decay, but change nothing where the gradient is zero or not finite."""
    moves = (absolute(gradient) > 0.0) & (absolute(gradient) < 1e18)
    decayed = value - value * lr * decay
    new_value, new_avg, new_avg_sq = adam_step(decayed, exp_avg, exp_avg_sq, gradient, lr, (BETA1, BETA2))
    return where(moves, new_value, value), where(moves, new_avg, exp_avg), where(moves, new_avg_sq, exp_avg_sq)
