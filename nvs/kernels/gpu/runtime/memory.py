"""These functions read and write the table and the records in kernels. Offsets that grow with splats are 64-bit."""

import triton.language as tl

from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.vectors import Vector
from nvs.kernels.gpu.runtime.jit import Pointer
from nvs.kernels.splat_layout import BLOCK, COLOR, ELLIPSE, INV_DISTANCE, NORMAL


def program_items(count: tl.constexpr) -> Lanes:
    """Return the numbers of the `count` items that this program handles, as int64."""
    return tl.program_id(0).to(tl.int64) * count + tl.arange(0, count)


def table_offset(splat: Lanes, rows: Lanes) -> Lanes:
    """Return the offset of each splat's first row, in a table of so many `rows`. The splats are numbered in int64."""
    return splat // BLOCK * (rows * BLOCK) + splat % BLOCK


def load3(at: Pointer, stride: Lanes, mask: Lanes) -> Vector:
    return tl.load(at, mask, 0.0), tl.load(at + stride, mask, 0.0), tl.load(at + 2 * stride, mask, 0.0)


def load_floats(at: Pointer, count: tl.constexpr) -> Lanes:
    values: Lanes = ()
    for index in tl.static_range(count):
        values += (tl.load(at + index),)
    return values


def load_record(record: Pointer, mask: Lanes) -> Lanes:
    """Return (ellipse, colour, inverse distance, normal). The compiler drops the loads of those that are not used.

    Each load takes two fields as one integer, which halves the transactions. `mask` may be None.
    """
    pairs = record.to(tl.pointer_type(tl.int64))
    fields: Lanes = ()
    for index in tl.static_range((NORMAL + 4) // 2):
        bits = tl.load(pairs + index) if mask is None else tl.load(pairs + index, mask, 0)
        low, high = bits.to(tl.int32), (bits >> 32).to(tl.int32)
        fields += low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)
    return (
        _three(fields, ELLIPSE) + _three(fields, ELLIPSE + 3),
        _three(fields, COLOR),
        fields[INV_DISTANCE],
        _three(fields, NORMAL),
    )


def _three(fields: Lanes, first: tl.constexpr) -> Vector:
    return fields[first], fields[first + 1], fields[first + 2]


def stack_columns(columns: Lanes) -> Lanes:
    """Stack sixteen columns [splats] into one block [splats, 16]."""
    # A join adds a last axis, so the outermost one pairs neighbouring columns.
    even = tl.join(_every_fourth(columns, 0), _every_fourth(columns, 2))
    odd = tl.join(_every_fourth(columns, 1), _every_fourth(columns, 3))
    return tl.reshape(tl.join(even, odd), (columns[0].shape[0], 16))


def _every_fourth(columns: Lanes, first: tl.constexpr) -> Lanes:
    return tl.join(tl.join(columns[first], columns[first + 8]), tl.join(columns[first + 4], columns[first + 12]))
