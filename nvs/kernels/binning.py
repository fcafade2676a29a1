"""Binning: which splats may touch each tile of the picture, and in what order."""

from nvs.kernels.backends import kernels_for
from nvs.kernels.splat_layout import Projected, Tiles


def bin_splats(projected: Projected) -> Tiles:
    """Pair each splat with the tiles that its box overlaps.

    The back end chooses the tiles' size, and may drop the pairs in which the splat reaches no pixel.
    """
    return kernels_for(projected.records, "binning").bin_splats(projected)
