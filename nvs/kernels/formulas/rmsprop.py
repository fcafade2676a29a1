"""These formulas take one step of RMSProp (Tieleman and Hinton 2012) for the entries of a hash table.

A step touches few entries, so momentum would deliver most of a gradient many steps late. Doing without it, and sharing
one second moment among an entry's features, also nearly halves the memory that the step passes over.
"""

from nvs.kernels.formulas.adam import BETA2
from nvs.kernels.formulas.operations import Lanes, maximum, sqrt, where

MAX_STEP = 3.0  # in learning rates: this bounds an entry's first steps, while its second moment is still too small
_MIN_SQUARE, _MAX_SQUARE = 1e-34, 1e36  # Less would decay into denormal numbers, and more is not a finite gradient.


def step_factor(exp_avg_sq: Lanes, mean_square: Lanes, lr: Lanes) -> Lanes:
    """Return the factor on an entry's gradient, and its new moment. An entry that is not to move has a factor of 0."""
    moves = (mean_square > _MIN_SQUARE) & (mean_square < _MAX_SQUARE)
    new_avg_sq = exp_avg_sq * BETA2 + mean_square * (1.0 - BETA2)
    factor = lr / sqrt(maximum(new_avg_sq, mean_square * (1.0 / (MAX_STEP * MAX_STEP))))
    return where(moves, factor, 0.0), where(moves, new_avg_sq, exp_avg_sq)


def stepped(value: Lanes, gradient: Lanes, factor: Lanes, shrinkage: Lanes) -> Lanes:
    """Return a feature's new value. `shrinkage` is the share that weight decay takes."""
    return where(factor > 0.0, value - value * shrinkage - gradient * factor, value)
