"""These formulas take one step of Adam (Kingma and Ba 2015)."""

from nvs.kernels.formulas.operations import Lanes, absolute, sqrt, where

# With these decays the first step already has the right size, so there is no bias to correct, and no count of steps
# to keep for parameters that are updated at different times.
BETA1 = 0.9
BETA2 = 0.99
EPSILON = 1e-15
_FLOOR = 1e-32  # keeps idle moments from decaying into denormal numbers, which some CPUs handle very slowly


def adam_step(value: Lanes, exp_avg: Lanes, exp_avg_sq: Lanes, gradient: Lanes, lr: Lanes) -> Lanes:
    """Return the new value and its new first and second moments."""
    exp_avg = exp_avg * BETA1 + (gradient * (1.0 - BETA1) + _FLOOR)
    exp_avg_sq = exp_avg_sq * BETA2 + (gradient * gradient * (1.0 - BETA2) + _FLOOR)
    return value - lr * exp_avg / (sqrt(exp_avg_sq) + EPSILON), exp_avg, exp_avg_sq


def sh_step_size(d_color: Lanes, dc_exp_avg_sq: Lanes, lr: Lanes) -> Lanes:
    """Return what a channel's higher SH coefficients fall by, for each unit of their basis functions.

    This spares them moments of their own, which would be most of the optimizer's memory and time. The SH basis is
    orthonormal, so over all directions every term's gradient has the same mean square, and the new second moment of the
    constant term serves them all. It is RMSProp with a shared second moment.
    The factor of 2 lets the same learning rate suit this and plain Adam.
    """
    return 2.0 * lr * d_color / (sqrt(dc_exp_avg_sq) + EPSILON)


def sparse_step(value: Lanes, exp_avg: Lanes, exp_avg_sq: Lanes, gradient: Lanes, lr: Lanes, decay: Lanes) -> Lanes:
    """Take the same step with weight decay, but change nothing where the gradient is zero or not finite."""
    moves = (absolute(gradient) > 0.0) & (absolute(gradient) < 1e18)
    new_value, new_avg, new_avg_sq = adam_step(value - value * lr * decay, exp_avg, exp_avg_sq, gradient, lr)
    return where(moves, new_value, value), where(moves, new_avg, exp_avg), where(moves, new_avg_sq, exp_avg_sq)
