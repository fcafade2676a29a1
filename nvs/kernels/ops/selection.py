"""This operation gathers splats from one table into a new one."""

from torch import Tensor

from nvs.kernels.backends import backend_for
from nvs.kernels.splat_layout import BLOCK


def select_splats(table: Tensor, picks: Tensor) -> Tensor:
    """Return the splats numbered `picks` of a table, or of its moments.

    The picks are int64, in range, and a whole number of blocks long.
    """
    if len(picks) % BLOCK:
        raise ValueError(f"the number of picks must be a multiple of {BLOCK}")
    return backend_for(table).select_splats(table.detach(), picks.contiguous())
