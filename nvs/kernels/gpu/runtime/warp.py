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


def broadcast_lane(values: Lanes, lane: Lanes) -> Lanes:
    """Given blocks [LANES], return blocks in which every lane has the values of that one."""
    source = tl.zeros((LANES,), tl.int32) + lane
    spread: Lanes = ()
    for index in tl.static_range(len(values)):
        spread += (tl.gather(values[index], source, 0),)
    return spread


def pop_lowest_bit(mask: Lanes) -> Lanes:
    """Return the place of the lowest bit that is set in an int32, and the mask without it.

    Triton has no such instruction, so the place is read from the exponent of that bit as a float.
    """
    lowest = mask & -mask
    exponent = lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23
    return (exponent - 127) & (LANES - 1), mask ^ lowest
