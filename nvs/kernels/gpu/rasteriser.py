"""The rasteriser's forward pass on the GPU."""

import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.depth_normal import towards
from nvs.kernels.formulas.vectors import dot, plus, scaled
from nvs.kernels.gpu.patch import PATCHES, WARPS, any_lit, load_record, own_pixels, own_splats, splat_alpha
from nvs.kernels.gpu.runtime.jit import Pointer, kernel
from nvs.kernels.splat_layout import (
    ALL_CHANNELS,
    ALPHA_CHANNEL,
    INV_DEPTH_CHANNEL,
    MEDIAN_CHANNEL,
    NORMAL_CHANNEL,
    Projected,
    Tiles,
)


@kernel(warps=WARPS)
def _rasterise(
    records: Pointer,
    starts: Pointer,
    splats: Pointer,
    planes: Pointer,
    width: int,
    height: int,
    fx: float,
    fy: float,
    cx: float,
    cy: float,
    red: float,
    green: float,
    blue: float,
    geometry: tl.constexpr,
) -> None:
    centres, offsets, inside = own_pixels(width, height)
    light = tl.where(inside, 1.0, 0.0)
    zero = tl.zeros_like(light)
    color, normal = (zero, zero, zero), (zero, zero, zero)
    nearness, median = zero, zero
    eye = towards(centres[0], centres[1], (fx, fy, cx, cy))
    queue, waiting, first, following = own_splats(starts, splats)
    record = load_record(records, first, waiting > 0)
    while (waiting > 0) & any_lit(light):
        ellipse, own_colour, closeness, own_normal = record
        record = load_record(records, following, waiting > 1)
        following = tl.load(queue + 2, waiting > 2, 0)
        queue, waiting = queue + 1, waiting - 1

        weight = splat_alpha(ellipse, centres, light)[0] * light
        color = plus(color, scaled(own_colour, weight))
        if geometry:
            own_nearness = dot(eye, own_normal) * closeness
            nearness += own_nearness * weight
            median = tl.where(light > 0.5, own_nearness, median)
            normal = plus(normal, scaled(own_normal, weight))
        light -= weight

    pixels, plane = planes + offsets, tl.cast(width, tl.int64) * height
    color = plus(color, (light * red, light * green, light * blue))
    for channel in tl.static_range(3):
        tl.store(pixels + plane * channel, color[channel], inside)
    tl.store(pixels + plane * ALPHA_CHANNEL, 1.0 - light, inside)
    if geometry:
        tl.store(pixels + plane * INV_DEPTH_CHANNEL, nearness, inside)
        tl.store(pixels + plane * MEDIAN_CHANNEL, tl.where(light > 0.5, 0.0, median), inside)
        for axis in tl.static_range(3):
            tl.store(pixels + plane * (NORMAL_CHANNEL + axis), normal[axis], inside)


def rasterise(
    projected: Projected, tiles: Tiles, background: tuple[float, float, float], plane_count: int
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The planes, and an empty trace: the backward pass needs only the planes."""
    planes = projected.records.new_empty(plane_count, projected.height, projected.width)
    settings = projected.width, projected.height, *projected.lens[:4], *background, plane_count == ALL_CHANNELS
    programs = (len(tiles.starts) - 1) * PATCHES
    _rasterise(projected.records, tiles.starts, tiles.splats, planes, *settings, programs=programs)
    return planes, ()
