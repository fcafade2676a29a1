"""These functions pass values between the lanes of a warp. A gather along an axis of LANES compiles to a shuffle."""

import triton.language as tl

from nvs.kernels.formulas.operations import Lanes

_LANE_BITS = 5
LANES = 1 << _LANE_BITS


def sum_each(values: Lanes) -> Lanes:
    """Given up to LANES blocks [LANES], return a block whose lane i has the sum of the i-th.

    This is a reduce-scatter by recursive halving. It takes about one shuffle for each block, where a sum takes five.
    """
    for level in tl.static_range(_LANE_BITS):
        values = _halve(values, 1 << level)
    return values[0]


def _halve(values: Lanes, bit: tl.constexpr) -> Lanes:
    """Of two lanes that differ in `bit`, the first goes on with the even blocks, and the second with the odd ones."""
    lane = tl.arange(0, LANES)
    is_second = (lane & bit) != 0
    halved: Lanes = ()
    for index in tl.static_range(len(values) // 2):
        even, odd = values[2 * index], values[2 * index + 1]
        halved += (tl.where(is_second, odd, even) + tl.gather(tl.where(is_second, even, odd), lane ^ bit, 0),)
    if len(values) % 2:
        halved += (values[len(values) - 1] + tl.gather(values[len(values) - 1], lane ^ bit, 0),)
    return halved


def shift_lanes(values: Lanes, by: tl.constexpr) -> Lanes:
    """Return a block [warps, LANES] in which lane i has the value of lane (i + by) % LANES."""
    source = (tl.arange(0, LANES)[None, :] + by) % LANES
    return values if by == 0 else tl.gather(values, tl.broadcast_to(source, values.shape), 1)
