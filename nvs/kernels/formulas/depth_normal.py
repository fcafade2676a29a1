"""The plane in which rays meet a splat, and how well blended planes agree with the depth that they blend to.

A ray meets a Gaussian where it is densest along the ray. For the rays that it covers, those points lie in the plane
through its centre whose normal is its inverse covariance times the direction of view (Zhang et al. 2024, RaDe-GS). For
a flat splat that is its own plane.

Depth is carried as nearness, its reciprocal, which across a plane is linear in the pixel's position:

    nearness = closeness (normal . towards)

where `towards` is the way back along the pixel's ray, in the camera's axes, with a z of 1.
"""

from nvs.kernels.formulas.operations import Lanes, maximum, minimum, sqrt, where
from nvs.kernels.formulas.vectors import (
    Axes,
    Vector,
    along_axes,
    cross,
    dot,
    from_axes,
    mix,
    plus,
    scaled,
    times,
)
from nvs.kernels.splat_layout import MIN_THICKNESS

_SOLID = 0.5  # the alpha from which a pixel has a depth to speak of
_OUTLINE = 0.1**2  # depth that falls away more steeply than this squared cosine is a step, and must stay one


def towards(x: Lanes, y: Lanes, lens: Lanes) -> Vector:
    """`lens` begins with fx, fy, cx and cy."""
    across = (lens[2] - x) / lens[0]
    return across, (y - lens[3]) / lens[1], across * 0.0 + 1.0


def _thinness(scale: Vector, offset: Vector, lens: Lanes) -> Vector:
    """The inverse variance along each axis, as a share of the greatest that is allowed."""
    least = dot(offset, offset) * MIN_THICKNESS / (lens[0] * lens[1])
    squares = times(scale, scale)
    return least / (least + squares[0]), least / (least + squares[1]), least / (least + squares[2])


def meeting_plane(axes: Axes, scale: Vector, offset: Vector, lens: Lanes) -> Lanes:
    """(closeness, normal in the world's axes), for a splat at `offset` from the camera."""
    away = from_axes(axes, times(_thinness(scale, offset, lens), along_axes(axes, offset)))
    length = sqrt(dot(away, away))
    return length / dot(away, offset), scaled(away, -1.0 / length)


def meeting_plane_backward(
    axes: Axes, scale: Vector, offset: Vector, lens: Lanes, d_closeness: Lanes, d_normal: Vector
) -> tuple[Vector, Vector, Vector]:
    """The gradients by the offset, by the logarithms of the scale, and by a small turn of the splat."""
    thinness = _thinness(scale, offset, lens)
    local = along_axes(axes, offset)
    away = from_axes(axes, times(thinness, local))
    closeness, normal = meeting_plane(axes, scale, offset, lens)
    by_product = d_closeness * closeness * closeness  # closeness = -1 / (normal . offset)
    d_unit = plus(d_normal, scaled(offset, by_product))
    inverse = 1.0 / dot(away, normal)
    d_away = mix(d_unit, inverse, normal, -inverse * dot(normal, d_unit))
    d_local = times(along_axes(axes, d_away), thinness)
    d_ln_ratio = times(times(d_local, local), (1.0 - thinness[0], 1.0 - thinness[1], 1.0 - thinness[2]))
    through = from_axes(axes, d_local)
    by_distance = (d_ln_ratio[0] + d_ln_ratio[1] + d_ln_ratio[2]) * 2.0 / dot(offset, offset)
    d_offset = plus(through, mix(normal, by_product, offset, by_distance))
    return d_offset, scaled(d_ln_ratio, -2.0), plus(cross(away, d_away), cross(through, offset))


def blended_inv_depth(pixel: Lanes, median_share: Lanes) -> Lanes:
    """`pixel` is (alpha, the sum of weight x nearness, the median nearness)."""
    return pixel[1] / maximum(pixel[0], _SOLID) * (1.0 - median_share) + pixel[2] * median_share


def inconsistency(
    centre: Lanes, around: Lanes, normal: Vector, eye: Vector, lens: Lanes, median_share: Lanes
) -> tuple[Lanes, Lanes, Vector, Vector]:
    """The sum over a pixel's splats of weight x (1 - their normal . the normal of the depth map).

    `around` has the pixels to the left, right, top and bottom; `eye` is `towards`. Returns the value; its gradient by
    alpha and by `normal`; and by the blended nearness here, of the pixel to the right, and of the one below.
    """
    least_alpha = minimum(minimum(minimum(around[0][0], around[1][0]), minimum(around[2][0], around[3][0])), centre[0])
    x = (blended_inv_depth(around[0], median_share) - blended_inv_depth(around[1], median_share)) * lens[0] * 0.5
    y = (blended_inv_depth(around[3], median_share) - blended_inv_depth(around[2], median_share)) * lens[1] * 0.5
    here = blended_inv_depth(centre, median_share)
    z = here - x * eye[0] - y * eye[1]
    squared = x * x + y * y + z * z
    counts = (least_alpha > _SOLID) & (squared > 0.0) & (here * here > squared * _OUTLINE)
    inverse = where(counts, 1.0 / sqrt(where(counts, squared, 1.0)), 0.0)
    unit = scaled((x, y, z), inverse)
    agreement = dot(unit, normal)
    d_x, d_y, d_z = mix(unit, agreement * inverse, normal, -inverse)
    d_nearness = d_z, (d_z * eye[0] - d_x) * lens[0] * 0.5, (d_y - d_z * eye[1]) * lens[1] * 0.5
    return where(counts, centre[0] - agreement, 0.0), where(counts, 1.0, 0.0), scaled(unit, -1.0), d_nearness


def nearness_backward(pixel: Lanes, d_blended: Lanes, median_share: Lanes) -> Vector:
    """The gradient by `pixel`."""
    inverse = 1.0 / maximum(pixel[0], _SOLID)
    d_sum = d_blended * (1.0 - median_share) * inverse
    return -d_sum * pixel[1] * inverse, d_sum, d_blended * median_share
