"""Reading and writing the table and the records, inside kernels. Offsets that grow with the splats are 64-bit."""

import triton.language as tl

from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.vectors import Vector
from nvs.kernels.gpu.runtime.jit import Pointer
from nvs.kernels.splat_layout import BLOCK, ELLIPSE, ROWS


def own_items(count: tl.constexpr) -> Lanes:
    """The numbers of the `count` items that this program handles, as int64."""
    return tl.program_id(0).to(tl.int64) * count + tl.arange(0, count)


def table_offset(splat: Lanes) -> Lanes:
    """Of the first row of splats numbered in int64."""
    return splat // BLOCK * (ROWS * BLOCK) + splat % BLOCK


def load_three(at: Pointer, stride: tl.constexpr, wanted: Lanes) -> Vector:
    """Zero where not `wanted`."""
    return tl.load(at, wanted, 0.0), tl.load(at + stride, wanted, 0.0), tl.load(at + 2 * stride, wanted, 0.0)


def load_ellipse(record: Pointer, wanted: Lanes) -> Lanes:
    x, y, a = load_three(record + ELLIPSE, 1, wanted)
    b, c, log_opacity = load_three(record + (ELLIPSE + 3), 1, wanted)
    return x, y, a, b, c, log_opacity


def side_by_side(columns: Lanes) -> Lanes:
    """Sixteen columns [splats] as one block [splats, 16]."""
    # A join adds a last axis, so the outermost one pairs neighbouring columns.
    even = tl.join(_every_fourth(columns, 0), _every_fourth(columns, 2))
    odd = tl.join(_every_fourth(columns, 1), _every_fourth(columns, 3))
    return tl.reshape(tl.join(even, odd), (columns[0].shape[0], 16))


def _every_fourth(columns: Lanes, first: tl.constexpr) -> Lanes:
    return tl.join(tl.join(columns[first], columns[first + 8]), tl.join(columns[first + 4], columns[first + 12]))
