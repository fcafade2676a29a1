"""Which pixels a projected splat reaches. `projection` defines the ellipse."""

from nvs.kernels.formulas.operations import Lanes, maximum, sqrt
from nvs.kernels.formulas.vectors import clamp
from nvs.kernels.splat_layout import LOG_MIN_ALPHA


def span(ellipse: Lanes, top: Lanes, bottom: Lanes) -> Lanes:
    """The least and greatest x at which alpha reaches its minimum for some y from `top` to `bottom`, and whether it
    does at all."""
    x, y, a, b, c, log_opacity = ellipse
    reach = log_opacity - LOG_MIN_ALPHA
    leftmost = b * sqrt(reach / (b * b + c * c))  # v at the whole ellipse's leftmost point
    v_left = clamp(leftmost, (top - y) * c, (bottom - y) * c)
    v_right = clamp(-leftmost, (top - y) * c, (bottom - y) * c)
    room_left = reach - v_left * v_left
    room_right = reach - v_right * v_right
    shear = b / c
    width = 1.0 / a
    left = x - (sqrt(maximum(room_left, 0.0)) + shear * v_left) * width
    right = x + (sqrt(maximum(room_right, 0.0)) - shear * v_right) * width
    return left, right, maximum(room_left, room_right) >= 0.0
