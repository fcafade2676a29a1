"""Adam for the parameters of a field."""

import torch
from torch import Tensor, nn

from nvs.kernels.adam import sparse_adam_step


class Optimiser:
    """Gradients live as long as the parameters: backward passes add to them, and a step clears them."""

    def __init__(self, module: nn.Module) -> None:
        self._parameters = dict(module.named_parameters())
        self.moments: dict[str, Tensor] = {}  # [2, ...]: the first and the second
        for name, values in self._parameters.items():
            values.grad = torch.zeros_like(values)
            self.moments[name] = values.new_zeros(2, *values.shape)

    def step(self, encoding_rate: float, head_rate: float, encoding_decay: float) -> None:
        for name, values in self._parameters.items():
            assert values.grad is not None
            rate, decay = (encoding_rate, encoding_decay) if "encoding" in name.split(".") else (head_rate, 0.0)
            first, second = self.moments[name]
            sparse_adam_step(values, values.grad, first, second, rate, decay)
