"""Adam for a module. Parameters with "encoding" in their path are large tables, of which a step touches little."""

import torch
from torch import Tensor, nn

from nvs.distributed import Communicator
from nvs.kernels.ops.adam import sparse_adam_step


class Optimizer:
    """Gradients live as long as the parameters: backward passes add to them, and a step clears them."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._parameters = module, dict[str, Tensor]()
        self.moments: dict[str, Tensor] = {}  # [2, ...]: the first and the second
        self.adopt()

    def adopt(self) -> None:
        """Start afresh on the parameters that are new, or have been replaced."""
        for name, values in self._module.named_parameters():
            if self._parameters.get(name) is not values:
                values.grad = torch.zeros_like(values)
                self.moments[name], self._parameters[name] = values.new_zeros(2, *values.shape), values

    def all_reduce_grads(self, comm: Communicator, steps: int) -> None:
        """Make the gradients the mean over a batch of `steps`. Only the entries that some rank touched travel."""
        heads = [_gradient(values) for name, values in self._parameters.items() if not _is_encoding(name)]
        tables = [_gradient(values) for name, values in self._parameters.items() if _is_encoding(name)]
        comm.all_reduce(heads, tables)
        for gradient in heads + tables if steps > 1 else ():
            gradient.div_(steps)

    def step(self, encoding_rate: float, head_rate: float, encoding_decay: float) -> None:
        for name, values in self._parameters.items():
            rate, decay = (encoding_rate, encoding_decay) if _is_encoding(name) else (head_rate, 0.0)
            first, second = self.moments[name]
            sparse_adam_step(values, _gradient(values), first, second, rate, decay)

    def zero_grad(self) -> None:
        """Clear the gradients of a step that was not finished."""
        for values in self._parameters.values():
            _gradient(values).zero_()


def _is_encoding(name: str) -> bool:
    return "encoding" in name.split(".")


def _gradient(values: Tensor) -> Tensor:
    assert values.grad is not None
    return values.grad
