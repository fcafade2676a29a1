"""One step of Adam."""

from nvs.kernels.formulas.operations import Lanes, absolute, sqrt, where

# With these decays the first step already has the right size, so there is no bias to correct, and no count of steps
# to keep for parameters that are updated at different times.
FIRST_DECAY = 0.9
SECOND_DECAY = 0.99
EPSILON = 1e-15
_FLOOR = 1e-32  # keeps idle moments from decaying into denormal numbers, which some CPUs handle very slowly


def adam_step(value: Lanes, first: Lanes, second: Lanes, gradient: Lanes, rate: Lanes) -> Lanes:
    """The new value and its new first and second moments."""
    first = first * FIRST_DECAY + (gradient * (1.0 - FIRST_DECAY) + _FLOOR)
    second = second * SECOND_DECAY + (gradient * gradient * (1.0 - SECOND_DECAY) + _FLOOR)
    return value - rate * first / (sqrt(second) + EPSILON), first, second


def sparse_step(value: Lanes, first: Lanes, second: Lanes, gradient: Lanes, rate: Lanes, decay: Lanes) -> Lanes:
    """The same with weight decay, but nothing changes where the gradient is zero or not finite."""
    moves = (absolute(gradient) > 0.0) & (absolute(gradient) < 1e18)
    new_value, new_first, new_second = adam_step(value - value * rate * decay, first, second, gradient, rate)
    return where(moves, new_value, value), where(moves, new_first, first), where(moves, new_second, second)
