"""Real spherical harmonics (SH) up to degree 3, with the order and signs of 3DGS (Kerbl et al. 2023).

The SH evaluation is plain arithmetic on a unit direction (x, y, z), so it runs unchanged on floats, arrays and tensors,
and inside the kernels (see nvs.kernels.formulas).
"""

from typing import Any

SH_C0 = 0.28209479177387814  # the constant (DC) basis function
_LINEAR = 0.4886025119029199
_PRODUCT = 1.0925484305920792
_ZONAL_2 = 0.31539156525252005
_SECTORAL_2 = 0.5462742152960396
_SECTORAL_3 = 0.5900435899266435
_TRIPLE = 2.890611442640554
_TESSERAL_1 = 0.4570457994644658
_ZONAL_3 = 0.3731763325901154
_TESSERAL_2 = 1.445305721320277


def sh_basis(direction: Any) -> Any:
    """Evaluate the 16 SH basis functions."""
    x, y, z = direction
    xx, yy, zz = x * x, y * y, z * z
    return (
        x * 0.0 + SH_C0,
        y * -_LINEAR,
        z * _LINEAR,
        x * -_LINEAR,
        x * y * _PRODUCT,
        y * z * -_PRODUCT,
        (zz * 3.0 - 1.0) * _ZONAL_2,
        x * z * -_PRODUCT,
        (xx - yy) * _SECTORAL_2,
        y * (yy - xx * 3.0) * _SECTORAL_3,
        x * y * z * _TRIPLE,
        y * (1.0 - zz * 5.0) * _TESSERAL_1,
        z * (zz * 5.0 - 3.0) * _ZONAL_3,
        x * (1.0 - zz * 5.0) * _TESSERAL_1,
        z * (xx - yy) * _TESSERAL_2,
        x * (yy * 3.0 - xx) * _SECTORAL_3,
    )


def sh_basis_gradients(direction: Any) -> Any:
    """Return the derivatives of each of the 16 basis polynomials by x, y and z."""
    x, y, z = direction
    zero = x * 0.0
    xy, xz, yz = x * y, x * z, y * z
    sectoral = (y * y - x * x) * 3.0 * _SECTORAL_3
    tesseral = (1.0 - z * z * 5.0) * _TESSERAL_1
    return (
        (zero, zero, zero),
        (zero, zero - _LINEAR, zero),
        (zero, zero, zero + _LINEAR),
        (zero - _LINEAR, zero, zero),
        (y * _PRODUCT, x * _PRODUCT, zero),
        (zero, z * -_PRODUCT, y * -_PRODUCT),
        (zero, zero, z * 6.0 * _ZONAL_2),
        (z * -_PRODUCT, zero, x * -_PRODUCT),
        (x * 2.0 * _SECTORAL_2, y * -2.0 * _SECTORAL_2, zero),
        (xy * -6.0 * _SECTORAL_3, sectoral, zero),
        (yz * _TRIPLE, xz * _TRIPLE, xy * _TRIPLE),
        (zero, tesseral, yz * -10.0 * _TESSERAL_1),
        (zero, zero, (z * z * 15.0 - 3.0) * _ZONAL_3),
        (tesseral, zero, xz * -10.0 * _TESSERAL_1),
        (xz * 2.0 * _TESSERAL_2, yz * -2.0 * _TESSERAL_2, (x * x - y * y) * _TESSERAL_2),
        (sectoral, xy * 6.0 * _SECTORAL_3, zero),
    )
