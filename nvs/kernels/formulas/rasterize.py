"""These formulas alpha-blend a projected splat and find the pixels that it reaches. `projection` defines u and v."""

from nvs.kernels.formulas.operations import Lanes, exp2, maximum, sqrt, where
from nvs.kernels.formulas.vectors import clamp
from nvs.kernels.splat_layout import LOG_MIN_ALPHA, MIN_TRANSMITTANCE


def alpha_blend(u: Lanes, v: Lanes, log_opacity: Lanes, transmittance: Lanes) -> Lanes:
    """Return a splat's alpha at a pixel, its weight alpha x transmittance, whether it contributes, and u**2 + v**2."""
    power = log_opacity - v * v - u * u
    contributes = (power >= LOG_MIN_ALPHA) & (transmittance > MIN_TRANSMITTANCE)
    alpha = exp2(power)
    return (
        where(contributes, alpha, 0.0),
        where(contributes, alpha * transmittance, 0.0),
        contributes,
        log_opacity - power,
    )


def at_median(value: Lanes, transmittance: Lanes, weight: Lanes) -> Lanes:
    """Return `value` where a splat of this weight takes the transmittance to one half or less, and zero elsewhere."""
    return where((transmittance > 0.5) & (transmittance - weight <= 0.5), value, 0.0)


def x_extent(ellipse: Lanes, top: Lanes, bottom: Lanes) -> Lanes:
    """Return the least and greatest x that the splat reaches between y = `top` and `bottom`, and whether it does."""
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
