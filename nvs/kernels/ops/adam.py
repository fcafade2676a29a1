"""This is sparse Adam (Kingma and Ba 2015) for a field's parameters, most of which get no gradient in any one step."""

import torch
from torch import Tensor

from nvs.kernels.backends import backend_for


def sparse_adam_step(
    values: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, lr: float, decay: float
) -> None:
    """Update, in place, the values and moments whose gradient is finite and not zero. Then clear the gradient.

    Weight decay takes `lr` x `decay` of those values.
    """
    parts = values, grad, exp_avg, exp_avg_sq
    if any(part.shape != values.shape or part.dtype != torch.float32 or not part.is_contiguous() for part in parts):
        raise ValueError("the values, their gradient and their moments must be contiguous float32 of one shape")
    detached, grad, exp_avg, exp_avg_sq = (part.detach() for part in parts)
    backend_for(values).sparse_adam_step(detached, grad, exp_avg, exp_avg_sq, float(lr), float(decay))
    torch.autograd.graph.increment_version(values)
