"""Muon (Jordan et al. 2024) steps along the orthogonalized momentum of a layer's matrix.

torch.optim.Muon takes no convolutions, always multiplies in bfloat16, and keeps its state apart from a checkpoint's.
"""

import torch
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.7750, 2.0315  # It is steep at 0, and leaves singular values between about 0.7 and 1.2.
_ITERATIONS = 5
_ADAM_RMS = 0.2  # Steps are scaled to that of Adam's, so that both take one learning rate (Liu et al. 2025).
_MIN_SIDE = 16


def is_hidden_matrix(values: Tensor) -> bool:
    """Biases, gains and the narrow layers at a network's ends are better left to Adam."""
    return min(len(values), values[0].numel()) >= _MIN_SIDE if values.dim() > 1 else False


@torch.no_grad()
def muon_step(values: Tensor, grad: Tensor, momentum: Tensor, lr: float, decay: float) -> None:
    """Update `values` [outputs, ...] and their Nesterov `momentum` in place, and clear the gradient.

    A gradient that is not finite changes nothing, and a GPU need not be waited for to know that.
    """
    finite = grad.sum().isfinite().to(grad.dtype)
    momentum.lerp_(grad.nan_to_num_(0, 0, 0), (1 - _MOMENTUM) * finite)
    update = orthogonalize(grad.lerp_(momentum, _MOMENTUM).flatten(1))
    step = torch.add(decay * values, update.reshape(values.shape), alpha=_ADAM_RMS * max(update.shape) ** 0.5)
    values.addcmul_(step, finite, value=-lr)
    grad.zero_()


def orthogonalize(matrix: Tensor) -> Tensor:
    """Bring the singular values near 1 by Newton-Schulz iterations, which bfloat16 is precise enough for."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    a, b, c = _QUINTIC
    matrix = matrix / matrix.norm().clamp(min=1e-20)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
