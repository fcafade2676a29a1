"""From the scene's colour to a photo's, for one channel of one pixel. `behind` is the background's part of `colour`."""

from nvs.kernels.formulas.operations import Lanes, exp2, minimum

_LOG2_E = 1.4426950408889634


def gain(log_gain: Lanes, first: Lanes, second: Lanes, squared_radius: Lanes) -> Lanes:
    """`first` and `second` are the vignetting's terms."""
    return exp2((log_gain + (first + second * squared_radius) * squared_radius) * _LOG2_E)


def exposed(color: Lanes, behind: Lanes, factor: Lanes) -> Lanes:
    return minimum(behind + (color - behind) * factor, 1.0)


def expose_slopes(color: Lanes, behind: Lanes, factor: Lanes, slope: Lanes) -> Lanes:
    """By the colour, by `behind` and by the factor's logarithm, as if nothing were cut off at white."""
    return slope * factor, slope * (1.0 - factor), slope * factor * (color - behind)
