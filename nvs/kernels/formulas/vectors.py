"""These formulas work on three-vectors and quaternions (w, x, y, z), which are tuples of lanes."""

from nvs.kernels.formulas.operations import Lanes, maximum, minimum

Vector = tuple[Lanes, Lanes, Lanes]
Axes = tuple[Vector, Vector, Vector]
Quaternion = tuple[Lanes, Lanes, Lanes, Lanes]


def clamp(value: Lanes, low: Lanes, high: Lanes) -> Lanes:
    return minimum(maximum(value, low), high)


def dot(a: Vector, b: Vector) -> Lanes:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


def plus(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


def minus(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


def times(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


def scaled(a: Vector, factor: Lanes) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


def mix(a: Vector, a_weight: Lanes, b: Vector, b_weight: Lanes) -> Vector:
    return plus(scaled(a, a_weight), scaled(b, b_weight))


def along_axes(axes: Axes, a: Vector) -> Vector:
    """Return the components of `a` along three orthonormal axes."""
    return dot(axes[0], a), dot(axes[1], a), dot(axes[2], a)


def from_axes(axes: Axes, components: Vector) -> Vector:
    return plus(mix(axes[0], components[0], axes[1], components[1]), scaled(axes[2], components[2]))


def rotated_axes(quaternion: Quaternion) -> Axes:
    """Return the columns of the rotation matrix. The quaternion need not have unit length."""
    w, x, y, z = quaternion
    two = 2.0 / (w * w + x * x + y * y + z * z)
    return (
        (1.0 - two * (y * y + z * z), two * (x * y + w * z), two * (x * z - w * y)),
        (two * (x * y - w * z), 1.0 - two * (x * x + z * z), two * (y * z + w * x)),
        (two * (x * z + w * y), two * (y * z - w * x), 1.0 - two * (x * x + y * y)),
    )


def quaternion_gradient(quaternion: Quaternion, torque: Vector) -> Quaternion:
    """Return the gradient by a quaternion. `torque` is the gradient by a small rotation about the world's axes."""
    w, x, y, z = quaternion
    two = 2.0 / (w * w + x * x + y * y + z * z)
    imaginary = mix(torque, w * two, cross(torque, (x, y, z)), two)
    return -two * dot(torque, (x, y, z)), imaginary[0], imaginary[1], imaginary[2]
