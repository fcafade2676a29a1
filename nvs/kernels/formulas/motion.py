"""These formulas add rolling shutter and motion blur to a projected splat, in screen space (Seiskari et al. 2024).

A splat's centre moves across the image at a constant velocity, its optical flow. Rolling shutter shifts it by that
flow times the time of its row. The exposure smears it along the flow: its 2D covariance gains the variance of that
smear, and its opacity falls so that it covers as much as before. The arguments are these tuples:

    place    (x, y, inverse depth) of the centre, on the plane at depth 1, with y up
    motion   the numbers of a camera's motion, in the order of nvs.geometry.shutter
    ellipse, lens   as in formulas.projection

The place only says how fast a splat moves, and is held constant in the derivatives.
"""

from nvs.kernels.formulas.operations import LOG2_E, Lanes, log2, sqrt
from nvs.kernels.formulas.vectors import Vector, cross, plus, scaled


def _flows(place: Vector, motion: Lanes, lens: Lanes) -> Lanes:
    """Return the pixel velocity, the shift that the pose's offset causes, and the time at which the place is read."""
    velocity = _flow(place, (motion[0], motion[1], motion[2]), (motion[3], motion[4], motion[5]), lens)
    shift = _flow(place, (motion[6], motion[7], motion[8]), (motion[9], motion[10], motion[11]), lens)
    return velocity, shift, motion[12] * place[0] - motion[13] * place[1]


def _flow(place: Vector, rotation: Vector, translation: Vector, lens: Lanes) -> Lanes:
    """Return how many pixels right and down a small twist of the camera moves the place."""
    x, y, inv_depth = place
    moved = plus(cross(rotation, (x, y, -1.0)), scaled(translation, inv_depth))
    return -(moved[0] + x * moved[2]) * lens[0], (moved[1] + y * moved[2]) * lens[1]


def _flow_backward(place: Vector, lens: Lanes, d_right: Lanes, d_down: Lanes) -> Lanes:
    x, y, inv_depth = place
    d_x, d_y = -d_right * lens[0], d_down * lens[1]
    d_moved = d_x, d_y, d_x * x + d_y * y
    return cross((x, y, -1.0), d_moved) + scaled(d_moved, inv_depth)


def _smear(ellipse: Lanes, velocity: Lanes, variance: Lanes) -> Lanes:
    """Return the whitened velocity (u, v), and the factors by which the smear enlarges yy and the determinant."""
    u, v = ellipse[2] * velocity[0] + ellipse[3] * velocity[1], ellipse[4] * velocity[1]
    taller = 1.0 + variance * v * v
    return u, v, taller, taller + variance * u * u


def _whitened_variance(motion: Lanes) -> Lanes:
    """The ellipse's whitening is to base 2, which puts this factor on the variance of the exposure's instants."""
    return motion[14] * (2.0 / LOG2_E)


def apply_motion(ellipse: Lanes, place: Vector, motion: Lanes, lens: Lanes) -> Lanes:
    """The rank-one update of the covariance is done on its triangular form, by the Sherman-Morrison formula."""
    x, y, a, b, c, log_opacity = ellipse
    velocity, shift, time = _flows(place, motion, lens)
    variance = _whitened_variance(motion)
    u, v, taller, larger = _smear(ellipse, velocity, variance)
    norm = 1.0 / sqrt(taller * larger)
    return (
        x + shift[0] + velocity[0] * time,
        y + shift[1] + velocity[1] * time,
        a * taller * norm,
        (b * taller - variance * u * v * c) * norm,
        c / sqrt(taller),
        log_opacity - log2(larger) * 0.5,
    )


def apply_motion_backward(ellipse: Lanes, place: Vector, motion: Lanes, lens: Lanes, d_moved: Lanes) -> Lanes:
    """Return (d_ellipse, d_motion), from the gradient by the result of `apply_motion`."""
    _x, _y, a, b, c, _log_opacity = ellipse
    d_x, d_y, d_a, d_b, d_c, d_log_opacity = d_moved
    velocity, _shift, time = _flows(place, motion, lens)
    variance = _whitened_variance(motion)
    u, v, taller, larger = _smear(ellipse, velocity, variance)
    norm, d_height = 1.0 / sqrt(taller * larger), d_c / sqrt(taller)
    narrower, skew = taller * norm, -variance * u * v * norm
    d_ln_narrower, d_ln_skew = (d_a * a + d_b * b) * narrower, d_b * c * skew
    d_larger = (d_ln_narrower + d_ln_skew + d_log_opacity * LOG2_E) * -0.5 / larger
    d_taller = (d_ln_narrower - d_ln_skew - d_height * c) * 0.5 / taller + d_larger
    d_product = -d_b * c * norm
    d_u, d_v = (d_larger * u * 2.0 + d_product * v) * variance, (d_taller * v * 2.0 + d_product * u) * variance
    d_variance = (d_larger * u * u + d_taller * v * v + d_product * u * v) * (2.0 / LOG2_E)
    d_time = d_x * velocity[0] + d_y * velocity[1]
    d_velocity = _flow_backward(place, lens, d_u * a + d_x * time, d_u * b + d_v * c + d_y * time)
    d_ellipse = (
        d_x,
        d_y,
        d_a * narrower + d_u * velocity[0],
        d_b * narrower + d_u * velocity[1],
        d_height + d_b * skew + d_v * velocity[1],
        d_log_opacity,
    )
    d_shutter = d_time * place[0], -d_time * place[1], d_variance
    return d_ellipse, d_velocity + _flow_backward(place, lens, d_x, d_y) + d_shutter
