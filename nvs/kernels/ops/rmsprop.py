"""This is sparse RMSProp for a hash table, with one second moment for each entry. See `formulas.rmsprop`."""

import torch
from torch import Tensor

from nvs.kernels.backends import backend_for
from nvs.kernels.field_layout import FEATURES


def sparse_rmsprop_step(table: Tensor, grad: Tensor, exp_avg_sq: Tensor, lr: float, decay: float) -> None:
    """Update, in place, the entries whose gradient is finite and not zero, and their moments. Then clear the gradient.

    Weight decay takes `lr` x `decay` of those entries.
    """
    if not (table.shape == grad.shape == (len(exp_avg_sq), FEATURES) and exp_avg_sq.dim() == 1):
        raise ValueError(f"the table and its gradient must be [entries, {FEATURES}], and the moments [entries]")
    if any(part.dtype != torch.float32 or not part.is_contiguous() for part in (table, grad, exp_avg_sq)):
        raise ValueError("the table, its gradient and its moments must be contiguous float32")
    backend_for(table).sparse_rmsprop_step(table.detach(), grad, exp_avg_sq, float(lr), float(decay))
    torch.autograd.graph.increment_version(table)
