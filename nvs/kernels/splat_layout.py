"""What the splat kernels of every back end agree on: layouts in memory, thresholds, and the values between stages."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from nvs.errors import NvsError

# The table of splats is float32 [blocks, ROWS, BLOCK]: splat i is lane i % BLOCK of block i // BLOCK. A row of a
# block is one vector and one cache line, and a whole block is contiguous, so unseen blocks are skipped at no cost.
BLOCK = 16
POSITION = 0
LOG_SCALE = 3
QUATERNION = 6  # w, x, y, z, of any length
OPACITY_LOGIT = 10
SH = 11  # term k of channel c is row HARMONICS + 3 k + c; colour = 0.5 + the sum of the terms
MAX_SH_TERMS = 16
ROWS = SH + 3 * MAX_SH_TERMS

# A projected splat is a record of RECORD floats, one cache line. The rest after the normal is zero.
RECORD = 16
ELLIPSE = 0  # x, y, a, b, c, log_opacity: see formulas.projection
COLOR = 6
# Each ray meets a splat where it is densest along the ray, and those points lie in a plane: see formulas.planes.
INV_DISTANCE = 9  # one over that plane's distance from the camera
NORMAL = 10  # its unit normal, facing the camera, in the camera's axes

# The rasteriser's planes: 3 of colour over the background, then alpha. With geometry, also these.
ALPHA_CHANNEL = 3
RGBA_CHANNELS = 4
INV_DEPTH_CHANNEL = 4  # the sum of weight x nearness, which is one over the depth at which the ray meets the splat
NORMAL_CHANNEL = 5  # 3 planes: the sum of weight x normal
MEDIAN_CHANNEL = 8  # the nearness of the splat that takes transmittance to one half or less; 0 if none does
ALL_CHANNELS = 9

# How the pictures use each splat: float32 [splats, USAGE], to which the rasteriser's backward pass adds.
DENSIFY_STATS = 3
ABS_GRAD = 0  # the sum over pixels of |d loss / d ln alpha| (u**2 + v**2): how hard they pull at its flanks, either way
WEIGHT_SUM = 1  # the sum over pixels of its blending weight
VIEW_COUNT = 2  # the number of pictures in which it had any weight

LOG_MIN_ALPHA = math.log2(1 / 255)  # a splat ends where its alpha falls below this
MAX_OPACITY = 0.999  # a factor on all opacities, so that 1 - alpha can be divided by
MIN_TRANSMITTANCE = 1e-3  # a pixel takes no more splats once this little light gets through
PIXEL_VARIANCE = 0.1  # the pixel's own blur, in square pixels; a box filter has 1/12
MIN_THICKNESS = 0.02  # a variance in square pixels, which bounds the depths of a splat that is seen edge on
SLOPE_MARGIN = 0.15  # how far outside the picture, as a share of its size, the projection's Jacobian is exact


class Intrinsics(NamedTuple):
    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int
    near: float  # splats at this depth or less are not drawn


class LearningRates(NamedTuple):
    """Adam's step size for each kind of row."""

    position: float  # as a share of the splat's distance from the camera, so that it suits any scale and depth
    log_scale: float
    quaternion: float
    opacity_logit: float
    color: float  # the constant harmonic term
    harmonics: float


class NormalConsistency(NamedTuple):
    """The settings of the consistency loss."""

    normals: float  # the weight of the splats' disagreement with the depth map's normal
    median_share: float  # of the depth map, whose rest is the mean


@dataclass(frozen=True)
class AdamUpdate:
    first: Tensor  # the moments, shaped like the table
    second: Tensor
    rates: LearningRates


@dataclass(frozen=True)
class Projected:
    """Splats as one camera sees them. Where a box is empty, the record, its gradient and the depth are undefined."""

    records: Tensor  # float32 [splats, RECORD]; differentiable
    boxes: Tensor  # int32 [4, splats]: left, top, right, bottom, in pixels, the last two excluded; all 0 if empty
    depths: Tensor  # float32 [splats], of the centres, to sort by
    lens: Intrinsics

    @property
    def width(self) -> int:
        return self.lens.width

    @property
    def height(self) -> int:
        return self.lens.height


@dataclass(frozen=True)
class Tiles:
    """The picture cut into square tiles, in rows, each with the splats that may touch it, nearest first.

    A (tile, splat) entry is a pair. Splats at the same depth come in the order of the table.
    """

    size: int
    starts: Tensor  # int32 [tiles + 1]: tile t has the pairs from starts[t] to starts[t + 1]
    splats: Tensor  # int32 [pairs or more]


def check_pair_count(pairs: int) -> None:
    if pairs >= 2**31:
        raise NvsError("This view has too many large splats to draw at this size. Choose a smaller picture size.")
