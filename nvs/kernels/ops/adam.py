"""Adam for the parameters of fields, most of which get no gradient in any one step."""

import torch
from torch import Tensor

from nvs.kernels.backends import kernels_for


def sparse_adam_step(
    values: Tensor, gradient: Tensor, first: Tensor, second: Tensor, rate: float, decay: float
) -> None:
    """Update, in place, the values and moments whose gradient is finite and not zero. Then clear the gradient.

    Those values also lose `rate` x `decay` of themselves.
    """
    parts = values, gradient, first, second
    if any(part.shape != values.shape or part.dtype != torch.float32 or not part.is_contiguous() for part in parts):
        raise ValueError("the values, their gradient and their moments must be contiguous float32 of one shape")
    kernels_for(values, "adam").sparse_adam_step(*(part.detach() for part in parts), float(rate), float(decay))
    torch.autograd.graph.increment_version(values)
