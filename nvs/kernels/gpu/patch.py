"""One patch of a tile while it is being rasterised on the GPU, in either pass.

A program is a single warp, with a few pixels in each thread. It needs no barrier or shared memory, and it stops as
soon as its own pixels are opaque. It takes its tile's splats one at a time, as scalars, which needs about half the
instructions of blocks [splats, pixels]. Records are loaded one splat ahead, and the list two, to hide the waits.
"""

import triton.language as tl

from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.gpu.binning import TILE
from nvs.kernels.gpu.runtime.jit import Pointer
from nvs.kernels.gpu.runtime.memory import load_ellipse, load_three
from nvs.kernels.splat_layout import COLOR, INV_DISTANCE, LOG_MIN_ALPHA, MIN_TRANSMITTANCE, NORMAL, RECORD

WARPS = 1
PATCHES = 2  # of a tile, one above the other. More keep a large GPU busy on small pictures; fewer do less work.
PIXELS = TILE * TILE // PATCHES


def own_pixels(width: int, height: int) -> Lanes:
    """Their centres (x, y), their offsets in a plane, and whether they are inside the picture: each [PIXELS]."""
    tile, columns = tl.program_id(0) // PATCHES, tl.cdiv(width, TILE)
    x = tile % columns * TILE + tl.arange(0, PIXELS) % TILE
    y = tile // columns * TILE + tl.program_id(0) % PATCHES * (TILE // PATCHES) + tl.arange(0, PIXELS) // TILE
    return (x.to(tl.float32) + 0.5, y.to(tl.float32) + 0.5), y * width + x, (x < width) & (y < height)


def own_splats(starts: Pointer, splats: Pointer) -> Lanes:
    """Where the tile's list begins, its length, and its first two splats."""
    tile = tl.program_id(0) // PATCHES
    first = tl.load(starts + tile)
    queue, waiting = splats + first, tl.load(starts + tile + 1) - first
    return queue, waiting, tl.load(queue, waiting > 0, 0), tl.load(queue + 1, waiting > 1, 0)


def load_record(records: Pointer, splat: Lanes, wanted: Lanes) -> Lanes:
    """(ellipse, colour, closeness, normal). The compiler drops the loads of those that are not used."""
    record = records + splat.to(tl.int64) * RECORD
    return (
        load_ellipse(record, wanted),
        load_three(record + COLOR, 1, wanted),
        tl.load(record + INV_DISTANCE, wanted, 0.0),
        load_three(record + NORMAL, 1, wanted),
    )


def any_lit(light: Lanes) -> Lanes:
    """Positive floats compare as integers, of which a warp finds the greatest in one instruction."""
    return tl.max(light.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True) > MIN_TRANSMITTANCE


def splat_alpha(ellipse: Lanes, centres: Lanes, light: Lanes) -> Lanes:
    """The alpha of one splat at each pixel, zero where it does not count; and (dx, dy, u, v, u**2 + v**2)."""
    x, y, a, b, c, log_opacity = ellipse
    dx, dy = centres[0] - x, centres[1] - y
    u, v = a * dx + b * dy, c * dy
    power = log_opacity - v * v - u * u
    counts = (power >= LOG_MIN_ALPHA) & (light > MIN_TRANSMITTANCE)
    return tl.where(counts, tl.exp2(power), 0.0), (dx, dy, u, v, log_opacity - power)
