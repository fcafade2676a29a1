"""Rearranging the table of splats."""

from torch import Tensor

from nvs.kernels.backends import kernels_for
from nvs.kernels.splat_layout import BLOCK


def select_splats(table: Tensor, picks: Tensor) -> Tensor:
    """A new table of the splats numbered `picks`: int64, within the table, and a whole number of blocks long."""
    if len(picks) % BLOCK:
        raise ValueError(f"the number of picks must be a multiple of {BLOCK}")
    return kernels_for(table, "selection").select_splats(table.detach(), picks.contiguous())
