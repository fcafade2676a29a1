"""These formulas are the EWA projection of a 3D Gaussian (Zwicker et al. 2001), and its derivatives.

Anti-aliasing is the 2D filter of Mip-Splatting (Yu et al. 2024). The arguments are these tuples:

    splat    (position, log_scale, quaternion, opacity_logit)
    pose     (right, up, back, position): the columns of the camera-to-world matrix
    lens     (fx, fy, cx, cy, width, height, near, filter_variance)
    ellipse  (x, y, a, b, c, log_opacity): at an offset (dx, dy) from the pixel position (x, y), the splat's alpha is
             2 ** (log_opacity - u**2 - v**2), with u = a dx + b dy and v = c dy.

Unlike the usual conic, this triangular form loses no precision on long thin splats, and costs less for each pixel.
"""

import math

from nvs.kernels.formulas.depth_normal import intersection_plane, intersection_plane_backward
from nvs.kernels.formulas.operations import LOG2_E, Lanes, absolute, exp2, floor, log2, maximum, sqrt, where
from nvs.kernels.formulas.vectors import (
    Vector,
    along_axes,
    clamp,
    cross,
    dot,
    from_axes,
    minus,
    mix,
    plus,
    quaternion_gradient,
    rotated_axes,
    scaled,
    times,
)
from nvs.kernels.splat_layout import LARGE_AREA, LOG_MIN_ALPHA, MAX_OPACITY, SLOPE_MARGIN

_WHITENING = 0.8493218002880191  # sqrt(log2(e) / 2): exp(-s**2 / 2) = 2 ** -(_WHITENING s)**2
_AREA_PER_REACH = math.pi / _WHITENING**2  # The ellipse u**2 + v**2 < reach has this x reach x sqrt(determinant).
_FINITE = 1e30  # NaN and infinity both fail a comparison with this


def _exp(value: Lanes) -> Lanes:
    return exp2(clamp(value * LOG2_E, -100.0, 100.0))


def view_direction(position: Vector, pose: Lanes) -> tuple[Vector, Lanes]:
    """Return the unit vector from the camera to a splat, and one over their distance."""
    offset = minus(position, pose[3])
    inv_norm = 1.0 / sqrt(dot(offset, offset))
    return scaled(offset, inv_norm), inv_norm


def _perspective(position: Vector, pose: Lanes, lens: Lanes) -> Lanes:
    """Return where a point falls on the plane at depth 1 (y down), those slopes clamped, and the Jacobian's rows."""
    right, up, back, eye = pose
    fx, fy, cx, cy, width, height, _near, _filter_variance = lens
    offset = minus(position, eye)
    depth = -dot(back, offset)
    inverse = 1.0 / depth
    x = dot(right, offset) * inverse
    y = -dot(up, offset) * inverse
    # Far outside the image the linear approximation would smear a splat across it, so the Jacobian is clamped.
    slope_x = clamp(x, (width * -SLOPE_MARGIN - cx) / fx, (width + width * SLOPE_MARGIN - cx) / fx)
    slope_y = clamp(y, (height * -SLOPE_MARGIN - cy) / fy, (height + height * SLOPE_MARGIN - cy) / fy)
    row_x = scaled(plus(scaled(back, slope_x), right), fx * inverse)
    row_y = scaled(minus(scaled(back, slope_y), up), fy * inverse)
    return (x, y, depth), (slope_x, slope_y), (row_x, row_y)


def motion_place(position: Vector, pose: Lanes, lens: Lanes) -> Vector:
    """Return the `place` of formulas.motion. It is clamped as the Jacobian is, so no far splat is swept into view."""
    center, slopes, _rows = _perspective(position, pose, lens)
    return slopes[0], -slopes[1], 1.0 / center[2]


def _footprint(splat: Lanes, rows: Lanes) -> Lanes:
    """Return the splat's axes and scales, and how many pixels each scaled axis reaches across and down."""
    log_scale = splat[1]
    axes = rotated_axes(splat[2])
    scale = _exp(log_scale[0]), _exp(log_scale[1]), _exp(log_scale[2])
    return axes, scale, times(scale, along_axes(axes, rows[0])), times(scale, along_axes(axes, rows[1]))


def _covariance(across: Vector, down: Vector, filter_variance: Lanes) -> Lanes:
    """Return the filtered 2D covariance as (a, b, c), and as (yy, its determinant, the unfiltered one)."""
    area = cross(across, down)
    sharp = dot(area, area)  # by Lagrange's identity, which does not cancel as xx yy - xy**2 does
    yy = dot(down, down) + filter_variance
    blurred = sharp + (dot(across, across) + yy) * filter_variance
    a = sqrt(yy / blurred) * _WHITENING
    return (a, -a * dot(across, down) / yy, _WHITENING / sqrt(yy)), (yy, blurred, sharp)


def _filtered_opacity(logit: Lanes, terms: Lanes) -> Lanes:
    """Return the opacity with the anti-aliasing of Mip-Splatting, given the `terms` of `_covariance`.

    The 2D filter spreads a splat over more pixels, so its opacity falls by the root of the ratio of the determinants.
    """
    return sqrt(terms[2] / terms[1]) * MAX_OPACITY / (1.0 + _exp(-logit))


def project(splat: Lanes, pose: Lanes, lens: Lanes) -> Lanes:
    """Return the ellipse, the centre's depth, and the inverse distance and normal of the splat's plane."""
    center, _slopes, rows = _perspective(splat[0], pose, lens)
    axes, scale, across, down = _footprint(splat, rows)
    shape, terms = _covariance(across, down, lens[7])
    opacity = _filtered_opacity(splat[3], terms)
    # The second term is 0, or NaN for a broken splat: the clamps and the logarithm might make a number of that.
    log_opacity = log2(opacity) + (opacity + splat[3] + splat[1][0] + splat[1][1] + splat[1][2]) * 0.0
    ellipse = center[0] * lens[0] + lens[2], center[1] * lens[1] + lens[3], shape[0], shape[1], shape[2], log_opacity
    inv_distance, normal = intersection_plane(axes, scale, minus(splat[0], pose[3]), lens)
    return ellipse, center[2], inv_distance, along_axes((pose[0], pose[1], pose[2]), normal)


def pixel_box(ellipse: Lanes, depth: Lanes, lens: Lanes) -> Lanes:
    """Return the bounding box (left, top, right, bottom), with the last two excluded, and whether it has any pixels.

    The box of a splat that is behind the near plane, off the image or not finite is all zero.
    """
    x, y, a, b, c, log_opacity = ellipse
    reach = log_opacity - LOG_MIN_ALPHA
    half_height = sqrt(maximum(reach, 0.0)) / c
    half_width = half_height * sqrt(b * b + c * c) / a
    left = clamp(-floor(half_width - x + 0.5), 0.0, lens[4])
    top = clamp(-floor(half_height - y + 0.5), 0.0, lens[5])
    right = clamp(floor(x + half_width + 0.5), 0.0, lens[4])
    bottom = clamp(floor(y + half_height + 0.5), 0.0, lens[5])
    sound = is_finite(x + y + half_width + depth)
    seen = sound & (depth > lens[6]) & (reach > 0.0) & (right > left) & (bottom > top)
    return (where(seen, left, 0.0), where(seen, top, 0.0), where(seen, right, 0.0), where(seen, bottom, 0.0)), seen


def is_finite(value: Lanes) -> Lanes:
    return absolute(value) < _FINITE


def _covariance_backward(across: Vector, down: Vector, filter_variance: Lanes, d_ellipse: Lanes) -> Lanes:
    shape, terms = _covariance(across, down, filter_variance)
    a, b, c = shape
    yy, blurred, sharp = terms
    _d_x, _d_y, d_a, d_b, d_c, d_log_opacity = d_ellipse
    d_ln_a = d_a * a + d_b * b
    d_ln_opacity = d_log_opacity * LOG2_E
    d_blurred = (d_ln_a + d_ln_opacity) * -0.5 / blurred
    d_xx = d_blurred * filter_variance
    d_yy = d_xx + ((d_ln_a - d_c * c) * 0.5 - d_b * b) / yy
    d_xy = -d_b * a / yy
    d_area = scaled(cross(across, down), d_blurred * 2.0 + d_ln_opacity / sharp)
    d_across = plus(mix(across, d_xx * 2.0, down, d_xy), cross(down, d_area))
    d_down = plus(mix(down, d_yy * 2.0, across, d_xy), cross(d_area, across))
    return d_across, d_down


def _perspective_backward(position: Vector, pose: Lanes, lens: Lanes, d_center: Lanes, d_rows: Lanes) -> Lanes:
    """Return (d_position, (d_right, d_up, d_back)), from the gradients by (pixel x, pixel y) and by the Jacobian."""
    right, up, back, eye = pose
    center, slopes, rows = _perspective(position, pose, lens)
    x, y, depth = center
    inverse = 1.0 / depth
    d_unscaled_x = scaled(d_rows[0], lens[0] * inverse)
    d_unscaled_y = scaled(d_rows[1], lens[1] * inverse)
    d_x = d_center[0] * lens[0] + where(slopes[0] == x, dot(d_unscaled_x, back), 0.0)
    d_y = d_center[1] * lens[1] + where(slopes[1] == y, dot(d_unscaled_y, back), 0.0)
    d_ln_inverse = dot(d_rows[0], rows[0]) + dot(d_rows[1], rows[1]) + d_x * x + d_y * y
    d_local = d_x * inverse, -d_y * inverse, d_ln_inverse * inverse
    offset = minus(position, eye)
    d_right = plus(scaled(offset, d_local[0]), d_unscaled_x)
    d_up = minus(scaled(offset, d_local[1]), d_unscaled_y)
    d_back = plus(scaled(offset, d_local[2]), mix(d_unscaled_x, slopes[0], d_unscaled_y, slopes[1]))
    return from_axes((right, up, back), d_local), (d_right, d_up, d_back)


def project_backward(splat: Lanes, pose: Lanes, lens: Lanes, d_projected: Lanes, d_direction: Vector) -> Lanes:
    """Return (d_splat, d_pose), from the gradients by (ellipse, inverse distance, normal) and by the view direction."""
    d_ellipse, d_inv_distance, d_normal = d_projected
    _center, _slopes, rows = _perspective(splat[0], pose, lens)
    axes, scale, across, down = _footprint(splat, rows)
    d_across, d_down = _covariance_backward(across, down, lens[7], d_ellipse)
    d_log_scale = plus(times(d_across, across), times(d_down, down))
    d_rows = from_axes(axes, times(d_across, scale)), from_axes(axes, times(d_down, scale))

    offset = minus(splat[0], pose[3])
    d_turned = from_axes((pose[0], pose[1], pose[2]), d_normal)
    by_plane = intersection_plane_backward(axes, scale, offset, lens, d_inv_distance, d_turned)
    torque = plus(plus(cross(d_rows[0], rows[0]), cross(d_rows[1], rows[1])), by_plane[2])
    d_opacity_logit = d_ellipse[5] * LOG2_E / (1.0 + _exp(splat[3]))

    d_position, d_turn = _perspective_backward(splat[0], pose, lens, (d_ellipse[0], d_ellipse[1]), d_rows)
    direction, inv_norm = view_direction(splat[0], pose)
    d_position = plus(d_position, mix(d_direction, inv_norm, direction, -inv_norm * dot(direction, d_direction)))
    d_position = plus(d_position, by_plane[0])
    d_splat = d_position, plus(d_log_scale, by_plane[1]), quaternion_gradient(splat[2], torque), d_opacity_logit
    normal = intersection_plane(axes, scale, offset, lens)[1]
    return d_splat, (
        plus(d_turn[0], scaled(normal, d_normal[0])),
        plus(d_turn[1], scaled(normal, d_normal[1])),
        plus(d_turn[2], scaled(normal, d_normal[2])),
        scaled(d_position, -1.0),
    )


def area_gradient(splat: Lanes, pose: Lanes, lens: Lanes) -> tuple[Vector, Vector]:
    """Return the gradient of the number of pixels that a splat covers, by its position and by its log scales.

    Summed over splats, that area is the rasterizer's overdraw. Penalizing it makes splats small and opaque where faint,
    overlapping ones would fit as well. Opacity is held constant, or the penalty would fade splats instead. Of the
    position only the distance counts: without that term, splats would win their size back by floating to the cameras.
    Beyond LARGE_AREA the penalty grows only as the logarithm, which spares the large splats of smooth backgrounds.
    """
    _center, _slopes, rows = _perspective(splat[0], pose, lens)
    _axes, _scale, across, down = _footprint(splat, rows)
    _shape, terms = _covariance(across, down, lens[7])
    reach = maximum(log2(_filtered_opacity(splat[3], terms)) - LOG_MIN_ALPHA, 0.0)
    area = reach * sqrt(terms[1]) * _AREA_PER_REACH
    area = area / (1.0 + area / (lens[4] * lens[5] * LARGE_AREA))
    # The determinant is the sum of three squares, each of which has two of the scales as factors.
    parts = cross(across, down)
    squares = times(parts, parts)
    lengths = scaled(plus(times(across, across), times(down, down)), lens[7])
    others = squares[1] + squares[2], squares[0] + squares[2], squares[0] + squares[1]
    d_log_scale = scaled(plus(others, lengths), area / terms[1])
    direction, inv_distance = view_direction(splat[0], pose)  # Twice as large and twice as far looks the same.
    return scaled(direction, -inv_distance * (d_log_scale[0] + d_log_scale[1] + d_log_scale[2])), d_log_scale
