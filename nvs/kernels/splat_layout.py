"""This module has what the splat kernels of all back ends agree on: memory layouts, thresholds and shared types."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from nvs.errors import NvsError

# The table of splats is float32 [blocks, ROWS, BLOCK]: splat i is lane i % BLOCK of block i // BLOCK. A row of a
# block is one vector and one cache line, and a whole block is contiguous, so unseen blocks are skipped at no cost.
BLOCK = 16
POSITION = 0
LOG_SCALE = 3
QUATERNION = 6  # It is (w, x, y, z), of any length.
OPACITY_LOGIT = 10
SH = 11  # Spherical harmonics: term k of channel c is row SH + 3 k + c. The colour is 0.5 plus the sum of the terms.
MAX_SH_TERMS = 16
ROWS = SH + 3 * MAX_SH_TERMS
MOMENT_ROWS = SH + 3  # These rows always have moments. For the higher SH terms, see formulas.adam.sh_step_size.

# A projected splat is a record of RECORD floats, which is one cache line. The fields after the normal are zero.
RECORD = 16
ELLIPSE = 0  # It is (x, y, a, b, c, log_opacity), as formulas.projection defines them.
COLOR = 6
INV_DISTANCE = 9  # This is one over the distance from the camera to the splat's plane (see formulas.depth_normal).
NORMAL = 10  # This is that plane's unit normal, facing the camera, in the camera's axes.
ABS_GRAD_FIELD, WEIGHT_SUM_FIELD = NORMAL + 3, NORMAL + 4  # The statistics travel in a gradient's unused fields.

# The rasterizer's image has three channels of colour over the background, then alpha, and with geometry five more.
ALPHA_CHANNEL = 3
RGBA_CHANNELS = 4
INV_DEPTH_CHANNEL = 4  # It sums weight x the inverse of the depth at which the ray meets the splat.
NORMAL_CHANNEL = 5  # These three sum weight x normal.
MEDIAN_CHANNEL = 8  # It has the inverse depth of the splat that takes the transmittance to one half or less, or else 0.
ALL_CHANNELS = 9

# The rasterizer's backward pass adds to statistics for densification, which are float32 [splats, DENSIFY_STATS].
DENSIFY_STATS = 3
# ABS_GRAD sums |d loss / d ln alpha| (u**2 + v**2) over pixels. It is a variant of absgrad (AbsGS, Ye et al. 2024):
# gradients from opposite sides of a splat do not cancel.
ABS_GRAD = 0
WEIGHT_SUM = 1  # It sums the splat's blending weight over pixels.
VIEW_COUNT = 2  # It counts the images in which the splat had any weight.

LOG_MIN_ALPHA = math.log2(1 / 255)  # A splat ends where its alpha falls below 1/255.
MAX_OPACITY = 0.999  # All opacities are scaled by this, so that 1 - alpha can be divided by.
MIN_TRANSMITTANCE = 1e-3  # A pixel takes no more splats once its transmittance is this low.
PIXEL_VARIANCE = 0.1  # The anti-aliasing filter has this variance, in square pixels. A box filter has 1/12.
MIN_THICKNESS = 0.2  # This share of the filter's variance bounds the depths of a splat that is seen edge on.
LARGE_AREA = 0.02  # The overdraw penalty is linear in a splat's area up to about this share of the image.
SLOPE_MARGIN = 0.15  # The projection's Jacobian is exact this far outside the image, as a share of its size.

# A photo's exposure is three log gains, the vignetting's two coefficients, and the shoulder, curvature and black level.
EXPOSURE_COEFFS = 8

Rgb = tuple[float, float, float]


class Intrinsics(NamedTuple):
    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int
    near: float  # Splats at this depth or less are not drawn.
    filter_variance: float = PIXEL_VARIANCE  # It is less if the pixels are samples of a finer image.


class LearningRates(NamedTuple):
    position: float  # This is a share of the splat's distance from the camera, so it suits any scale and depth.
    log_scale: float
    quaternion: float
    opacity_logit: float
    color: float  # This is for the constant SH term, and the next is for the others.
    harmonics: float


class AdamOptions(NamedTuple):
    beta1: float = 0.9
    beta2: float = 0.99
    own_axes: float = 0.0  # With 1, a position's steps and moments are along the splat's axes, and with 0 the world's.


class NormalConsistency(NamedTuple):
    weight: float
    median_share: float  # The depth map takes this share from the median depth, and the rest from the mean.


@dataclass(frozen=True)
class AdamUpdate:
    exp_avg: Tensor  # Both moments are [blocks, MOMENT_ROWS or ROWS, BLOCK].
    exp_avg_sq: Tensor
    lrs: LearningRates
    area_weight: float = 0.0  # The loss for each pixel that a splat covers; see formulas.projection.area_gradient.
    options: AdamOptions = field(default_factory=AdamOptions)  # These must not change in a replayed step.


@dataclass(frozen=True)
class Projected:
    """These are splats as one camera sees them. Where a box is empty, record, gradient and depth are undefined."""

    records: Tensor  # float32 [splats, RECORD]; differentiable
    boxes: Tensor  # int32 [4, splats]: left, top, right, bottom, in pixels, the last two excluded; all 0 if empty
    depths: Tensor  # float32 [splats], of the centres, to sort by
    lens: Intrinsics
    # If this is above 0, the rasterizer may save time by leaving out the tails of splats where their alpha is less, and
    # all that lies behind a transmittance of half as much. The gradient is that of what it drew.
    tolerance: float = 0.0


@dataclass(frozen=True)
class Tiles:
    """The image is cut into square tiles, in rows, and each lists the splats that may touch it, nearest first.

    A (tile, splat) entry is called a pair. Splats at the same depth come in the order of the table.
    """

    size: int
    starts: Tensor  # int32 [tiles + 1]: tile t has the pairs from starts[t] to starts[t + 1]
    splats: Tensor  # int32 [pairs or more]
    patch_bits: int = field(default=0, kw_only=True)  # So many low bits follow each splat's number; see gpu.binning.


@dataclass(frozen=True)
class BinLimits:
    """With these, a GPU bins into buffers of a fixed size, and the host need not wait to learn what a view needs.

    If the view needs more, every tile's list is empty, so that no splat gets a gradient. The CPU has no such limits.
    """

    splats: int  # in view
    pairs: int
    needed: Tensor  # int64 [2]: binning writes the view's own two counts here


def check_pair_count(pairs: int) -> None:
    if pairs >= 2**31:
        raise NvsError("This view has too many large splats to draw at this size. Choose a smaller picture size.")
