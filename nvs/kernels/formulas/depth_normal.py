"""These formulas give a splat's depth and normal, and the depth-normal consistency loss.

A ray meets a Gaussian where it is densest along the ray. For the rays that it covers, those points lie in the plane
through its centre whose normal is its inverse covariance times the direction of view (Zhang et al. 2024, RaDe-GS). For
a flat splat that is its own plane.

Depth is carried as its inverse, which across a plane is linear in the pixel's position:

    inv_depth = inv_distance (normal . view_ray)

where `view_ray` is the way back along the pixel's ray, in the camera's axes, with a z of 1.
"""

from nvs.kernels.formulas.operations import Lanes, maximum, minimum, sqrt, where
from nvs.kernels.formulas.vectors import Axes, Vector, along_axes, cross, dot, from_axes, mix, plus, scaled, times
from nvs.kernels.splat_layout import MIN_THICKNESS

_MIN_ALPHA = 0.5  # A pixel with less alpha has no reliable depth.
MIN_FACING_COSINE = 0.1  # Depth that falls away more steeply is an occlusion boundary, which must not be smoothed.
_MIN_FACING_SQUARED = MIN_FACING_COSINE**2


def view_ray(x: Lanes, y: Lanes, lens: Lanes) -> Vector:
    """Return the direction from a pixel back to the camera, with a z of 1. `lens` begins with fx, fy, cx and cy."""
    across = (lens[2] - x) / lens[0]
    return across, (y - lens[3]) / lens[1], across * 0.0 + 1.0


def _precision(scale: Vector, offset: Vector, lens: Lanes) -> Vector:
    """Return the inverse variance along each axis, as a share of the greatest that is allowed."""
    least = dot(offset, offset) * (MIN_THICKNESS * lens[7]) / (lens[0] * lens[1])
    squares = times(scale, scale)
    return least / (least + squares[0]), least / (least + squares[1]), least / (least + squares[2])


def intersection_plane(axes: Axes, scale: Vector, offset: Vector, lens: Lanes) -> Lanes:
    """Return the plane's inverse distance and world-space normal, for a splat at `offset` from the camera."""
    away = from_axes(axes, times(_precision(scale, offset, lens), along_axes(axes, offset)))
    length = sqrt(dot(away, away))
    return length / dot(away, offset), scaled(away, -1.0 / length)


def intersection_plane_backward(
    axes: Axes, scale: Vector, offset: Vector, lens: Lanes, d_inv_distance: Lanes, d_normal: Vector
) -> tuple[Vector, Vector, Vector]:
    """Return the gradients by the offset, by the logarithms of the scale, and by a small rotation of the splat."""
    precision = _precision(scale, offset, lens)
    local = along_axes(axes, offset)
    away = from_axes(axes, times(precision, local))
    inv_distance, normal = intersection_plane(axes, scale, offset, lens)
    by_product = d_inv_distance * inv_distance * inv_distance  # inv_distance = -1 / (normal . offset)
    d_unit = plus(d_normal, scaled(offset, by_product))
    inverse = 1.0 / dot(away, normal)
    d_away = mix(d_unit, inverse, normal, -inverse * dot(normal, d_unit))
    d_local = times(along_axes(axes, d_away), precision)
    d_ln_ratio = times(times(d_local, local), (1.0 - precision[0], 1.0 - precision[1], 1.0 - precision[2]))
    through = from_axes(axes, d_local)
    by_distance = (d_ln_ratio[0] + d_ln_ratio[1] + d_ln_ratio[2]) * 2.0 / dot(offset, offset)
    d_offset = plus(through, mix(normal, by_product, offset, by_distance))
    return d_offset, scaled(d_ln_ratio, -2.0), plus(cross(away, d_away), cross(through, offset))


def blended_inv_depth(pixel: Lanes, median_share: Lanes) -> Lanes:
    """Mix the mean and the median. `pixel` is (alpha, the sum of weight x inverse depth, the median inverse depth)."""
    return pixel[1] / maximum(pixel[0], _MIN_ALPHA) * (1.0 - median_share) + pixel[2] * median_share


def normal_error(
    center: Lanes, around: Lanes, normal: Vector, ray: Vector, lens: Lanes, median_share: Lanes
) -> tuple[Lanes, Lanes, Vector, Vector]:
    """Sum weight x (1 - the splat's normal . the depth map's normal) over a pixel's splats.

    `around` has the pixels to the left, right, top and bottom, and `ray` is `view_ray`. Returns the value; its
    gradients by alpha and by `normal`; and those by the blended inverse depth here, to the right and below.
    """
    min_alpha = minimum(minimum(minimum(around[0][0], around[1][0]), minimum(around[2][0], around[3][0])), center[0])
    x = (blended_inv_depth(around[0], median_share) - blended_inv_depth(around[1], median_share)) * lens[0] * 0.5
    y = (blended_inv_depth(around[3], median_share) - blended_inv_depth(around[2], median_share)) * lens[1] * 0.5
    here = blended_inv_depth(center, median_share)
    z = here - x * ray[0] - y * ray[1]
    squared = x * x + y * y + z * z
    valid = (min_alpha > _MIN_ALPHA) & (squared > 0.0) & (here * here > squared * _MIN_FACING_SQUARED)
    inverse = where(valid, 1.0 / sqrt(where(valid, squared, 1.0)), 0.0)
    unit = scaled((x, y, z), inverse)
    agreement = dot(unit, normal)
    d_x, d_y, d_z = mix(unit, agreement * inverse, normal, -inverse)
    d_inv_depth = d_z, (d_z * ray[0] - d_x) * lens[0] * 0.5, (d_y - d_z * ray[1]) * lens[1] * 0.5
    return where(valid, center[0] - agreement, 0.0), where(valid, 1.0, 0.0), scaled(unit, -1.0), d_inv_depth


def inv_depth_backward(pixel: Lanes, d_blended: Lanes, median_share: Lanes) -> Vector:
    """Return the gradient of `blended_inv_depth` by `pixel`."""
    inverse = 1.0 / maximum(pixel[0], _MIN_ALPHA)
    d_sum = d_blended * (1.0 - median_share) * inverse
    return -d_sum * pixel[1] * inverse, d_sum, d_blended * median_share
