"""Space warps: from points [3, ...] of the stage to the unit cube.

Each also gives its stretch: how long a unit of the stage becomes there, across the line from the centre.
"""

from collections.abc import Callable

from torch import Tensor

Warp = Callable[[Tensor], tuple[Tensor, Tensor | float]]


def cube(points: Tensor) -> tuple[Tensor, float]:
    """For a bounded stage."""
    return points * 0.5 + 0.5, 0.5


def contraction(points: Tensor) -> tuple[Tensor, Tensor]:
    """The stage fills the middle half of the cube, and all beyond it the rest, evenly in inverse distance.

    After Barron et al. 2022, but with the largest coordinate as the distance, so that the cube's corners are used.
    """
    nearness = points.abs().amax(0).clamp(min=1).reciprocal()
    stretch = nearness * (0.5 - 0.25 * nearness)
    return (points * stretch).add_(0.5), stretch.detach()
